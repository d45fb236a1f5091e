"""Keep the stack's log out of our commands' output."""

import contextlib
import io
import logging
from collections.abc import Iterator

from mmengine.logging import MMLogger


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide what MMEngine and pycocotools print, but for warnings. Log files get everything."""
    console = MMLogger.get_current_instance().handlers[0]  # which holds the real stdout
    level = console.level
    console.setLevel(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        console.setLevel(level)
