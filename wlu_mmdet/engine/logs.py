"""Keep the logs of MMEngine and pycocotools out of the commands' output."""

import contextlib
import io
import logging
from collections.abc import Iterator

from mmengine.logging import MMLogger


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide what MMEngine and pycocotools print, except warnings. Log files are not affected."""
    console = MMLogger.get_current_instance().handlers[0]  # not affected by redirect_stdout
    level = console.level
    console.setLevel(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        console.setLevel(level)
