"""The arguments of the ``wlu`` command. Training and testing go through ``mim``.

This stands outside the package, whose import takes seconds and needs mmcv. Help and usage errors
need neither.
"""

import argparse
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

_MODEL = "a checkpoint, or detr-resnet-50"
_PARTS = ("training", "postprocessing", "model", "onnx", "growth")
_EXPECTED = (OSError, ValueError, RuntimeError, FloatingPointError, pickle.UnpicklingError)


def _add_config(verb: argparse.ArgumentParser, nargs: str | None = None) -> None:
    verb.add_argument("config", nargs=nargs, help="a config file, or the name of a shipped one")
    _add_options(verb)


def _add_options(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="as in mim")


def _add_labels(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--images", type=Path, metavar="DIR", help="if the labels' are not found")
    verb.add_argument("--split", choices=["train", "val", "test"], help="by default, val or test")
    verb.add_argument("--config", help="for a MODEL that carries none")


def _add_out(
    verb: argparse.ArgumentParser, metavar: str = "DIR", default: Path | None = None
) -> None:
    text = f"where to write; by default, {default}" if default else "where to write"
    verb.add_argument(
        "--out", type=Path, required=not default, default=default, metavar=metavar, help=text
    )
    verb.add_argument("--overwrite", action="store_true", help="replace what is there")


def _add_coverage(verb: argparse.ArgumentParser, level: float | None, joint: bool | None) -> None:
    verb.add_argument("--level", type=float, default=level, help="the intervals' coverage, as 0.9")
    verb.add_argument(
        "--joint",
        action=argparse.BooleanOptionalAction,
        default=joint,
        help="ask the level of all four edges together",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wlu", description="YOLO-wLU for MMDetection.")
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def add_verb(name: str, text: str) -> argparse.ArgumentParser:
        verb = verbs.add_parser(name, help=text, description=text)
        verb.set_defaults(verb=name, device=None)
        if name not in ("init", "import-darknet"):
            verb.add_argument("--device", help="by default, a GPU if there is one")
        return verb

    verb = add_verb("demo", "train on generated scenes and draw the uncertainty")
    verb.add_argument("--out", type=Path, default=Path("work_dirs/demo"), metavar="DIR")
    verb.add_argument("--overwrite", action="store_true", help="replace what a demo did not write")

    verb = add_verb("init", "write a config for your own COCO, Pascal VOC or YOLO labels")
    labels = verb.add_mutually_exclusive_group(required=True)
    labels.add_argument("dataset", type=Path, nargs="?", help="a folder to find the splits in")
    labels.add_argument("--train", type=Path, metavar="LABELS")
    verb.add_argument("--val", type=Path, metavar="LABELS", help="by default, cut from --train")
    verb.add_argument("--images", type=Path, metavar="DIR", help="if they are not found")
    names: dict = dict(nargs="+", action="extend", default=[], metavar="NAME")
    verb.add_argument("--classes", **names, help="learn only these classes, in this order")
    verb.add_argument("--ignore", **names, help="classes whose boxes count neither way")
    verb.add_argument("--from", dest="weights", metavar="CHECKPOINT", help="a model to fine-tune")
    verb.add_argument("--config", help="for a checkpoint that carries none")
    verb.add_argument("--minutes", type=float, help="how long the training should take")
    verb.add_argument(
        "--device", dest="training_device", metavar="DEVICE", help="the one that will train"
    )
    _add_out(verb, "CONFIG")

    verb = add_verb("import-darknet", "convert a Darknet model of the YOLOv3 or YOLOv4 family")
    verb.add_argument("cfg", type=Path)
    verb.add_argument("weights", type=Path)
    verb.add_argument("--names", type=Path, required=True, metavar="FILE", help="a class a line")
    _add_out(verb)

    for name, text in (
        ("calibrate", "fit intervals with a stated coverage"),
        ("upgrade", "give a trained detector tighter boxes and intervals"),
    ):
        verb = add_verb(name, text)
        verb.usage = f"wlu {name} (CONFIG CHECKPOINT | MODEL LABELS) --out DIR [options]"
        verb.add_argument("first", metavar="CONFIG | MODEL", help=f"a config file; or {_MODEL}")
        verb.add_argument("second", metavar="CHECKPOINT | LABELS", help="labels as for `wlu init`")
        _add_labels(verb)
        _add_options(verb)
        _add_out(verb)
        _add_coverage(verb, level=0.9, joint=False)
    verb.add_argument("--max-images", type=int, default=3000, help="of each split")
    verb.add_argument("--flip", action="store_true", help="also detect in the mirror image")

    verb = add_verb("predict", "detect objects in images, folders and video")
    verb.add_argument("checkpoint", metavar="model", help=_MODEL)
    verb.add_argument("inputs", type=Path, nargs="+", metavar="input")
    _add_out(verb, default=Path("predictions"))
    _add_coverage(verb, level=None, joint=None)
    verb.add_argument(
        "--score-thr", type=float, help="the lowest score; 0.3, or 0.9 for detr-resnet-50"
    )
    verb.add_argument("--candidates", action="store_true", help="also draw the boxes before NMS")
    verb.add_argument("--config", help="for a checkpoint that carries none")
    verb.add_argument("--batch-size", type=int, default=8)
    verb.add_argument("--engine", choices=["auto", "torch", "bfloat16"], help="as in Predictor")
    formats = ["json", "coco", "yolo", "csv"]
    verb.add_argument("--format", choices=formats, default="json", help="to write beside the JSON")
    verb.add_argument("--no-pictures", dest="pictures", action="store_false")

    verb = add_verb("evaluate", "check a model on labelled images, and look for wrong labels")
    verb.add_argument("checkpoint", metavar="model", help=_MODEL)
    verb.add_argument("labels", type=Path, help="as for `wlu init`")
    _add_labels(verb)
    _add_out(verb)
    verb.add_argument("--bfloat16", action="store_true", help="see what that engine costs")
    verb.add_argument(
        "--group-by",
        metavar="PATTERN",
        help="`folder`, or a regular expression to find in each image's name, such as 'day|night'",
    )

    verb = add_verb("ablate", "measure what each part of the method is worth")
    _add_config(verb)
    verb.add_argument("checkpoint", type=Path, nargs="?", help="compare post-processing alone")
    _add_out(verb)
    verb.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    verb.add_argument(
        "--no-rivals",
        dest="rivals",
        action="store_false",
        help="do not train Gaussian YOLOv3 and Softer-NMS",
    )

    verb = add_verb("export", "write one ONNX graph from images to detections")
    verb.add_argument("checkpoint")
    _add_out(verb, "FILE")
    _add_coverage(verb, level=None, joint=None)
    verb.add_argument("--config", help="for a checkpoint that carries none")

    verb = add_verb("benchmark", "time this plugin against stock MMDetection")
    _add_config(verb, nargs="?")
    verb.add_argument("checkpoint", nargs="?", help="without one, the demo's model is trained")
    verb.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    verb.add_argument("--overwrite", action="store_true", help="replace that file")
    verb.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        from .commands import run

        run(args)
    except (ImportError, *_EXPECTED) as error:
        sys.exit(f"wlu: {error}")
    except KeyboardInterrupt as stop:
        print(f"wlu: interrupted. {stop}".strip(), file=sys.stderr)
        sys.exit(130)
