"""The ``wlu`` command: arguments and printing. Training and testing go through ``mim``."""

import pickle
import sys
from collections.abc import Sequence

from .arguments import build_parser

# The errors that bad input or a bad install can cause. Any other error is a bug.
_EXPECTED = (
    ImportError,
    OSError,
    ValueError,
    RuntimeError,
    FloatingPointError,
    pickle.UnpicklingError,
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run one verb. Help and usage errors import nothing heavy."""
    options = vars(build_parser().parse_args(argv))
    show_traceback = options.pop("traceback")
    try:
        from .commands import run

        run(**options)
    except _EXPECTED as error:
        if show_traceback:
            raise
        sys.exit(f"wlu: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt as stop:
        print(f"wlu: interrupted. {stop}".strip(), file=sys.stderr)
        sys.exit(130)
