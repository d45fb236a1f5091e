"""The verbs of ``wlu``, and their arguments."""

import argparse
from pathlib import Path
from typing import Any

_MODEL = "a checkpoint, detr-resnet-50, or a COCO results file"
_LABELS = "COCO, Pascal VOC or YOLO labels, or a dataset's folder; for a results file, COCO labels"
_PARTS = ("training", "postprocessing", "model", "onnx", "growth")
_FLAG: dict[str, Any] = dict(action="store_true")
_NAMES: dict[str, Any] = dict(nargs="+", action="extend", default=[], metavar="NAME")

# The options that several verbs share.
_SHARED: dict[str, dict[str, Any]] = {
    "--calibration": dict(
        type=Path, metavar="FILE", help="the calibration.safetensors for a results file"
    ),
    "--cfg-options": dict(
        nargs="+", action="extend", metavar="KEY=VALUE", help="change the config, as in mim"
    ),
    "--config": dict(help="the model's config, if its checkpoint carries none"),
    "--device": dict(help="such as cpu or cuda:0; by default, a GPU if there is one"),
    "--engine": dict(
        choices=["auto", "torch", "onnxruntime", "bfloat16", "int8"],
        default="auto",
        help="what runs the network; auto takes ONNX Runtime on a CPU, for 100 images or a video",
    ),
    "--images": dict(
        type=Path, metavar="DIR", help="the folder of the images, if they are not found"
    ),
    "--joint": dict(
        action=argparse.BooleanOptionalAction,
        help="make the level hold for all four edges of a box at once",
    ),
    "--level": dict(
        type=float, help="the coverage of the intervals; by default 0.9, or as calibrated"
    ),
    "--map": dict(
        _NAMES, dest="rename", metavar="LABEL=CLASS", help="the model's name for a labelled class"
    ),
    "--overwrite": dict(_FLAG, help="replace earlier results"),
    "--precision": dict(type=float, help="choose each class's threshold to give this precision"),
    "--recall": dict(type=float, help="choose each class's threshold to give this recall"),
    "--scenes": dict(
        metavar="PATTERN",
        help="`folder`, or a regular expression whose match in a path names the video or camera",
    ),
    "--split": dict(
        choices=["train", "val", "test"], help="the split to use; by default val, or else test"
    ),
    "--tile": dict(
        type=int, metavar="SIZE", help="detect in tiles of this many pixels; 0 for whole images"
    ),
    "--traceback": dict(_FLAG, help="show the traceback of an error"),
}


class _StoreOnce(argparse.Action):
    """Store an option's value. argparse's own action would silently keep the last of several."""

    is_given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        values, earlier = self.const or values, getattr(namespace, self.dest)
        if earlier != values and (self.is_given or earlier != parser.get_default(self.dest)):
            parser.error(f"{option} takes one value, but is given twice")
        self.is_given = True
        setattr(namespace, self.dest, values)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. The name of each argument is that of a parameter in ``commands``."""
    description = "Tighter boxes and calibrated error bars for object detectors."
    parser = argparse.ArgumentParser(prog="wlu", description=description)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def add_verb(name: str, text: str, shared: str, out: str | None = "DIR", **options: Any) -> Any:
        """Add a verb with some shared options, and return its ``add_argument``."""
        verb = verbs.add_parser(name, help=text, description=text, usage=options.pop("usage", None))
        verb.register("action", None, _StoreOnce)
        if out:
            kind = "the folder" if out == "DIR" else "the file"
            text = f"{kind} to write" + "; by default, %(default)s" * bool(options)
            verb.add_argument(
                "--out", type=Path, metavar=out, required=not options, help=text, **options
            )
        for option in [*shared.split(), "--overwrite", "--traceback"]:
            verb.add_argument(option, **_SHARED[option])
        return verb.add_argument

    text = "train on generated scenes, and draw the error bars"
    add_verb("demo", text, "--device", default=Path("work_dirs/demo"))

    text = "write a training config for your COCO, Pascal VOC or YOLO labels"
    add = add_verb("init", text, "--scenes --images --config", out="CONFIG")
    add("dataset", type=Path, nargs="?", help="a folder in which the splits are found")
    add(
        "--train",
        type=Path,
        metavar="LABELS",
        help="the training labels, in the place of a dataset",
    )
    add(
        "--val",
        type=Path,
        metavar="LABELS",
        help="the validation labels; by default, cut from training",
    )
    add("--classes", **_NAMES, help="learn only these classes, in this order")
    add("--ignore", **_NAMES, help="classes whose boxes are neither objects nor background")
    add("--from", dest="weights", metavar="CHECKPOINT", help="a trained detector to fine-tune")
    add("--minutes", type=float, help="how long the training should take")
    add("--device", dest="training_device", metavar="DEVICE", help="the device that will train")

    add = add_verb("import-darknet", "convert a Darknet model of the YOLOv3 or YOLOv4 family", "")
    add("cfg", type=Path, help="the network's .cfg file")
    add("weights", type=Path, help="its .weights file")
    add(
        "--names",
        type=Path,
        required=True,
        metavar="FILE",
        help="the class names, one on each line",
    )

    data = "--images --split --map --scenes --tile --config --device --engine"
    shared = f"--level --joint {data} --cfg-options"
    for name, text in (
        ("calibrate", "fit probabilities, and intervals with a stated coverage"),
        ("upgrade", "raise a trained detector's mAP, and calibrate it"),
    ):
        usage = f"wlu {name} (MODEL LABELS | CONFIG CHECKPOINT) --out DIR [options]"
        add = add_verb(name, text, shared, usage=usage)
        add("first", metavar="MODEL | CONFIG", help=f"{_MODEL}; or a config that names the data")
        add("second", metavar="LABELS | CHECKPOINT", help=f"{_LABELS}; or the config's checkpoint")
        add(
            "--max-images",
            type=int,
            metavar="N",
            help="the most images to fit on; by default, 3000",
        )
    add("--flip", **_FLAG, help="also detect in the mirror image, and fuse the boxes of both")

    text = "detect objects in images, folders and videos, or add intervals to a results file"
    shared = "--level --joint --recall --precision --calibration --images --config --tile"
    shared += " --device --engine"
    add = add_verb("predict", text, shared, default=Path("predictions"))
    add("model", help=_MODEL)
    text = "images, folders or videos; for a results file, a COCO file that lists its images"
    add("inputs", type=Path, nargs="+", metavar="input", help=text)
    add(
        "--score-thr", type=float, help="the lowest score to report; 0.3, or 0.9 for detr-resnet-50"
    )
    add("--candidates", **_FLAG, help="also draw the boxes before NMS")
    add("--batch-size", type=int, help="the most images in one pass of the network; by default, 8")
    formats = ["json", "coco", "yolo", "csv"]
    add(
        "--format",
        dest="formats",
        action="append",
        choices=formats,
        default=[],
        help="a format to write beside predictions.json; may be repeated",
    )
    add("--no-pictures", dest="pictures", action="store_false", help="draw nothing")

    text = "measure accuracy and coverage on labelled images, and look for wrong labels"
    add = add_verb("evaluate", text, f"--calibration --recall --precision {data}")
    add("model", help=_MODEL)
    add("labels", type=Path, help=_LABELS)
    add(
        "--bfloat16",
        dest="engine",
        nargs=0,
        const="bfloat16",
        help="--engine bfloat16",
    )
    text = (
        "also report by `folder`, or by a regular expression's match in each path, as 'day|night'"
    )
    add("--group-by", metavar="PATTERN", help=text)
    add("--against", metavar="MODEL", help="another checkpoint or results file to compare with")
    add("--no-suspects", dest="suspects", action="store_false", help="do not look for wrong labels")

    text = "measure what each part of YOLO-wLU adds"
    add = add_verb("ablate", text, "--scenes --cfg-options --device --engine")
    add("config", help="a config file, or the name of a shipped one")
    add(
        "checkpoint",
        type=Path,
        nargs="?",
        help="compare post-processing on this model; train nothing",
    )
    add(
        "--seeds",
        type=int,
        nargs="+",
        metavar="SEED",
        help="train once with each; by default, 0 1 2",
    )
    add(
        "--no-rivals",
        dest="rivals",
        action="store_false",
        help="skip Gaussian YOLOv3 and Softer-NMS",
    )

    text = "write one ONNX graph from images to detections"
    add = add_verb(
        "export", text, "--level --joint --recall --precision --config --device", out="FILE"
    )
    add("model", help="a checkpoint")

    text = "time the plugin beside stock MMDetection"
    add = add_verb("benchmark", text, "--cfg-options --device", out=None)
    add("config", nargs="?", help="a config file, or the name of a shipped one")
    add("checkpoint", nargs="?", help="its checkpoint; without both, the demo's model is trained")
    add("--json", dest="json_file", type=Path, metavar="FILE", help="also write the results here")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="what to time; by default, all")
    return parser
