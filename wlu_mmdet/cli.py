"""The ``wlu`` command. Training and testing go through ``mim``."""

import argparse
import json
import pickle
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from mmengine.config import Config, DictAction

from .compat.devices import select_device
from .export import export
from .files import require_free, write_text
from .fitting.calibrate import MAX_IMAGES, calibrate
from .postprocess.coverage import Coverage
from .predictor import Predictor
from .report.ablation import accuracy_table
from .report.benchmark import markdown
from .settings.files import load_config
from .workflows.ablate import ablate
from .workflows.benchmark import PARTS, benchmark
from .workflows.demo import demo
from .workflows.import_darknet import import_darknet
from .workflows.init import init, open_start
from .workflows.predict import predict
from .workflows.upgrade import upgrade


def _demo(args: argparse.Namespace) -> None:
    print(demo(args.out, args.overwrite))


def _init(args: argparse.Namespace) -> None:
    if args.config and not args.weights:
        raise ValueError("--config describes the checkpoint of --from. Give both.")
    start = args.weights and open_start(args.weights, args.config)
    data = (args.train or args.dataset, args.out, args.val, args.images)
    options = (args.training_device, args.overwrite, start, args.minutes)
    print(init(*data, *options, args.classes, args.ignore))
    print(f"Wrote {args.out}. Next: mim train wlu_mmdet {shlex.quote(str(args.out))}")


def _import_darknet(args: argparse.Namespace) -> None:
    import_darknet(args.cfg, args.weights, args.names, args.out, args.overwrite)
    print(f"Wrote config.py and model.pth into {args.out}")


def _ablate(args: argparse.Namespace) -> None:
    options = (args.seeds, args.overwrite, args.rivals)
    results = ablate(_config(args), args.out, args.checkpoint, *options)
    print(f"{accuracy_table(results).markdown()}\nReport: {args.out / 'report.html'}")


def _calibrate(args: argparse.Namespace) -> None:
    coverage = Coverage(args.level, args.joint)
    print(calibrate(_config(args), args.checkpoint, args.out, coverage, args.overwrite))
    print(f"Wrote config.py and model.pth into {args.out}")


def _upgrade(args: argparse.Namespace) -> None:
    options = (Coverage(args.level, args.joint), args.max_images, args.overwrite, args.flip)
    print(upgrade(_config(args), args.checkpoint, args.out, *options))
    print(f"Wrote config.py and model.pth into {args.out}")


def _predict(args: argparse.Namespace) -> None:
    settings = (args.config, args.device, args.level, args.joint, args.batch_size)
    options = (args.score_thr, args.candidates, args.overwrite)
    results = predict(Predictor(args.checkpoint, *settings), args.inputs, args.out, *options)
    print(f"Wrote {len(results['images'])} results and their pictures into {args.out}")
    if results["failed"]:
        sys.exit("\n".join(f"wlu: {failure['error']}" for failure in results["failed"]))


def _export(args: argparse.Namespace) -> None:
    # The graph runs anywhere. Its check against ONNX Runtime is tightest on the CPU.
    predictor = Predictor(
        args.checkpoint, args.config, args.device or "cpu", args.level, args.joint
    )
    compared = export(predictor, args.out, args.overwrite)
    print(f"Wrote {args.out}. ONNX Runtime agrees with PyTorch on {compared} test detections.")


def _benchmark(args: argparse.Namespace) -> None:
    if args.config and not args.checkpoint:
        raise ValueError("Give a checkpoint with the config: random weights would mislead.")
    require_free(*filter(None, [args.json]), overwrite=args.overwrite)
    with tempfile.TemporaryDirectory() as folder:
        if not args.checkpoint:
            demo(Path(folder))
            args.config, args.checkpoint = f"{folder}/config.py", f"{folder}/model.pth"
        results = benchmark(_config(args), args.checkpoint, args.device, args.parts)
    print(markdown(results))
    if args.json:
        write_text(args.json, json.dumps(results, indent=1))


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

    def add_verb(run: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        verb = verbs.add_parser(run.__name__[1:].replace("_", "-"), help=text, description=text)
        verb.set_defaults(run=run, device=None)
        if run not in (_init, _import_darknet):
            verb.add_argument("--device", help="by default, a GPU if there is one")
        return verb

    verb = add_verb(_demo, "train on generated scenes and draw the uncertainty")
    verb.add_argument("--out", type=Path, default=Path("work_dirs/demo"), metavar="DIR")
    verb.add_argument("--overwrite", action="store_true", help="replace what a demo did not write")

    verb = add_verb(_init, "write a config for your own COCO, Pascal VOC or YOLO labels")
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

    verb = add_verb(_import_darknet, "convert a Darknet model of the YOLOv3 or YOLOv4 family")
    verb.add_argument("cfg", type=Path)
    verb.add_argument("weights", type=Path)
    verb.add_argument("--names", type=Path, required=True, metavar="FILE", help="a class a line")
    _add_out(verb)

    for run, text in (
        (_calibrate, "fit intervals with a stated coverage"),
        (_upgrade, "give a trained detector tighter boxes and intervals"),
    ):
        verb = add_verb(run, text)
        _add_config(verb)
        verb.add_argument("checkpoint")
        _add_out(verb)
        _add_coverage(verb, level=0.9, joint=False)
    verb.add_argument("--max-images", type=int, default=MAX_IMAGES, help="of each split")
    verb.add_argument("--flip", action="store_true", help="also detect in the mirror image")

    verb = add_verb(_predict, "detect objects in images, folders and video")
    verb.add_argument("checkpoint")
    verb.add_argument("inputs", type=Path, nargs="+", metavar="input")
    _add_out(verb)
    _add_coverage(verb, level=None, joint=None)
    verb.add_argument("--score-thr", type=float, default=0.3, help="the lowest score to report")
    verb.add_argument("--candidates", action="store_true", help="also draw the boxes before NMS")
    verb.add_argument("--config", help="for a checkpoint that carries none")
    verb.add_argument("--batch-size", type=int, default=8)

    verb = add_verb(_ablate, "measure what each part of the method is worth")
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

    verb = add_verb(_export, "write one ONNX graph from images to detections")
    verb.add_argument("checkpoint")
    _add_out(verb, "FILE")
    _add_coverage(verb, level=None, joint=None)
    verb.add_argument("--config", help="for a checkpoint that carries none")

    verb = add_verb(_benchmark, "time this plugin against stock MMDetection")
    _add_config(verb, nargs="?")
    verb.add_argument("checkpoint", nargs="?", help="without one, the demo's model is trained")
    verb.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    verb.add_argument("--overwrite", action="store_true", help="replace that file")
    verb.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        if args.device:
            select_device(args.device)
        args.run(args)
    except (OSError, ValueError, RuntimeError, FloatingPointError, pickle.UnpicklingError) as error:
        sys.exit(f"wlu: {error}")
    except KeyboardInterrupt as stop:
        print(f"wlu: interrupted. {stop}".strip(), file=sys.stderr)
        sys.exit(130)
