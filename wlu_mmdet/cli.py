"""The ``wlu`` command. Training and testing go through ``mim``."""

import argparse
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from mmengine.config import Config, DictAction

from .report.ablation import accuracy_table
from .workflows.ablate import ablate
from .workflows.common.configs import load_config
from .workflows.demo import demo
from .workflows.import_darknet import import_darknet


def _demo(args: argparse.Namespace) -> None:
    print(demo(args.out))


def _import_darknet(args: argparse.Namespace) -> None:
    import_darknet(args.cfg, args.weights, args.names, args.out, args.overwrite)
    print(f"Wrote config.py and model.pth into {args.out}")


def _ablate(args: argparse.Namespace) -> None:
    results = ablate(_config(args), args.out, args.checkpoint, args.seeds)
    print(f"{accuracy_table(results).markdown()}\nReport: {args.out / 'report.html'}")


def _config(args: argparse.Namespace) -> Config:
    return load_config(args.config, args.cfg_options)


def _add_config(verb: argparse.ArgumentParser, nargs: str | None = None) -> None:
    verb.add_argument("config", nargs=nargs, help="a config file, or the name of a shipped one")
    verb.add_argument(
        "--cfg-options", nargs="+", action=DictAction, metavar="KEY=VALUE", help="as in mim"
    )


def _add_out(verb: argparse.ArgumentParser, metavar: str = "DIR") -> None:
    verb.add_argument("--out", type=Path, required=True, metavar=metavar, help="where to write")
    verb.add_argument("--overwrite", action="store_true", help="replace what is there")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wlu", description="YOLO-wLU for MMDetection.")
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def add_verb(run: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        verb = verbs.add_parser(run.__name__[1:].replace("_", "-"), help=text, description=text)
        verb.set_defaults(run=run)
        return verb

    verb = add_verb(_demo, "train on generated scenes and draw the uncertainty")
    verb.add_argument("--out", type=Path, default=Path("work_dirs/demo"), metavar="DIR")

    verb = add_verb(_import_darknet, "convert a Darknet model of the YOLOv3 family")
    verb.add_argument("cfg", type=Path)
    verb.add_argument("weights", type=Path)
    verb.add_argument("--names", type=Path, required=True, metavar="FILE", help="a class a line")
    _add_out(verb)

    verb = add_verb(_ablate, "measure what each part of the method is worth")
    _add_config(verb)
    verb.add_argument("checkpoint", type=Path, nargs="?", help="compare post-processing alone")
    verb.add_argument("--out", type=Path, required=True, metavar="DIR", help="reuse it to resume")
    verb.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        sys.exit(f"wlu: {error}")
