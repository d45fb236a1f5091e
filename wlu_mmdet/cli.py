"""The ``wlu`` command. Training and testing go through ``mim``."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .workflows.demo import demo


def _demo(args: argparse.Namespace) -> None:
    result = demo(args.out)
    print(
        f"mAP on unseen scenes: {result.mean_ap:.3f}\n"
        f"Median predicted std: {result.sharp_std:.1f} px on sharp edges, "
        f"{result.blurred_std:.1f} px on blurred ones\n"
        f"A blurred edge is less certain than a sharp one in {result.ranked_right:.1%} of pairs\n"
        f"Picture: {result.picture}"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wlu", description="YOLO-wLU for MMDetection.")
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    verb = verbs.add_parser("demo", help="train on generated scenes and draw the uncertainty")
    verb.add_argument("--out", type=Path, default=Path("work_dirs/demo"), metavar="DIR")
    verb.set_defaults(run=_demo)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except OSError as error:
        sys.exit(f"wlu: {error}")
