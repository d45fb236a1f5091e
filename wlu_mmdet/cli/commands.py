"""What each verb of ``wlu`` does with its arguments."""

import argparse
import json
import shlex
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.device import get_device

from ..apis.eval_config import config_for
from ..apis.evaluate import evaluate
from ..apis.export import export
from ..apis.fitting.calibrate import calibrate
from ..apis.fitting.upgrade import upgrade
from ..apis.import_darknet import import_darknet
from ..apis.init import init, open_start
from ..apis.predict import predict
from ..apis.predictor import Predictor
from ..apis.pretrained import DETR
from ..core.coverage import Coverage
from ..core.files import require_free, write_text
from ..engine.configs.files import load_config
from ..engine.devices import select_device
from ..experiments.ablate import ablate
from ..experiments.benchmark import benchmark
from ..experiments.demo import demo
from ..report.ablation import accuracy_table
from ..report.benchmark import markdown
from ..report.evaluation import verdict


def _demo(args: argparse.Namespace) -> None:
    select_device(args.device or get_device())  # it is small enough for a CPU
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
    print(calibrate(*_config_and_checkpoint(args), args.out, coverage, args.overwrite))
    print(f"Wrote config.py and model.pth into {args.out}")


def _upgrade(args: argparse.Namespace) -> None:
    cfg, checkpoint = _config_and_checkpoint(args)
    options = (Coverage(args.level, args.joint), args.max_images, args.overwrite, args.flip)
    print(upgrade(cfg, checkpoint, args.out, *options))
    print(f"Wrote config.py and model.pth into {args.out}")


def _predict(args: argparse.Namespace) -> None:
    engine = args.engine or "torch"
    settings = (args.config, args.device, args.level, args.joint, args.batch_size, engine)
    usual = 0.9 if args.checkpoint == DETR else 0.3  # two thirds of DETR's over 0.3 match nothing
    score_thr = usual if args.score_thr is None else args.score_thr
    options = (score_thr, args.candidates, args.overwrite, args.format, args.pictures)
    predictor = Predictor(args.checkpoint, *settings)
    results = predict(predictor, args.inputs, args.out, *options, choose_engine=not args.engine)
    print(f"Wrote {len(results['images'])} results into {args.out}")
    if args.checkpoint == DETR:
        print(f"Its intervals are for photos like COCO's. For yours: wlu calibrate {DETR} LABELS")
    if results["failed"]:
        sys.exit("\n".join(f"wlu: {failure['error']}" for failure in results["failed"]))


def _evaluate(args: argparse.Namespace) -> None:
    mend = ["wlu", "calibrate", args.checkpoint, str(args.labels)]
    for name in ("images", "split", "config"):
        mend += [f"--{name}", str(value)] if (value := getattr(args, name)) else []
    cfg = _config_for(args.checkpoint, args.labels, args)
    options = (args.group_by, [*mend, "--out", str(args.out / "calibrated")], args.overwrite)
    results = evaluate(cfg, args.checkpoint, args.out, *options, args.bfloat16)
    print(*verdict(results), f"Report: {args.out / 'report.html'}", sep="\n")


def _export(args: argparse.Namespace) -> None:
    # The graph runs anywhere. Its check against ONNX Runtime is tightest on the CPU.
    settings = (args.config, args.device or "cpu", args.level, args.joint)
    predictor = Predictor(args.checkpoint, *settings, engine="torch")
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
    return load_config(args.config, _options(args))


def _options(args: argparse.Namespace) -> dict[str, Any]:
    DictAction([], "options")(argparse.ArgumentParser(), args, args.cfg_options)
    return args.options


def _config_and_checkpoint(args: argparse.Namespace) -> tuple[Config, str]:
    """Read ``CONFIG CHECKPOINT`` or ``MODEL LABELS``, whichever was given."""
    if args.first != DETR and Path(args.first).suffix in ("", ".py", ".json", ".yaml", ".yml"):
        return load_config(args.first, _options(args)), args.second
    cfg = _config_for(args.first, Path(args.second), args)
    cfg.merge_from_dict(_options(args))
    return cfg, args.first


def _config_for(checkpoint: str, labels: Path, args: argparse.Namespace) -> Config:
    cfg, notes = config_for(checkpoint, labels, args.images, args.split, args.config)
    print(*notes, sep="\n", end="\n" * bool(notes))
    return cfg


def run(args: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", ".*torch.(meshgrid|cuda.amp)")  # MMDetection's own calls
    if args.device:
        select_device(args.device)
    globals()[f"_{args.verb.replace('-', '_')}"](args)
