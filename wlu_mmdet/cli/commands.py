"""What each verb calls and prints. Imports are local, so that a verb loads only what it needs."""

import argparse
import json
import shlex
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from ..apis.inputs import is_results_file, refuse_options
from ..apis.plugin import register

_DETR = "detr-resnet-50"


def run(verb: str, **given: Any) -> None:
    """Run a verb with the arguments that were given. The others keep their functions' defaults."""
    warnings.filterwarnings("ignore", ".*torch.(meshgrid|cuda.amp)")  # MMDetection's own calls
    options = {name: value for name, value in given.items() if value is not None}
    if pairs := options.get("rename"):
        if not all("=" in pair for pair in pairs):
            raise ValueError("--map takes LABEL=CLASS, as in --map aeroplane=airplane.")
        options["rename"] = dict(pair.rsplit("=", 1) for pair in pairs)
    needs_model = verb not in ("calibrate", "upgrade", "evaluate", "predict")
    if needs_model or "device" in options or "cfg_options" in options:
        register()
        from mmengine.config import DictAction

        from ..engine.devices import select_device

        if "device" in options:
            select_device(options["device"])
        if "cfg_options" in options:
            parsed = argparse.Namespace()
            DictAction([], "cfg_options")(argparse.ArgumentParser(), parsed, options["cfg_options"])
            options |= vars(parsed)
    globals()[f"_{verb.replace('-', '_')}"](**options)


def _demo(out: Path, overwrite: bool, device: str | None = None) -> None:
    from mmengine.device import get_device

    from ..engine.devices import select_device
    from ..experiments.demo import demo

    select_device(device or get_device())  # it is small enough for a CPU, even beside a GPU
    print(demo(out, overwrite))


def _init(
    out: Path,
    dataset: Path | None = None,
    train: Path | None = None,
    weights: str | None = None,
    config: str | None = None,
    training_device: str | None = None,
    **options: Any,
) -> None:
    from ..apis.init import init, open_start

    if not (labels := dataset or train) or (dataset and train):
        raise ValueError("Give either a dataset's folder or --train LABELS.")
    if config and not weights:
        raise ValueError("--config describes the checkpoint of --from. Give both.")
    start = open_start(weights, config) if weights else None
    print(init(labels, out, device=training_device, start=start, **options))
    print(f"Wrote {out}. Next: mim train wlu_mmdet {shlex.quote(str(out))}")


def _import_darknet(cfg: Path, weights: Path, names: Path, out: Path, overwrite: bool) -> None:
    from ..apis.import_darknet import import_darknet

    import_darknet(cfg, weights, names, out, overwrite)
    print(f"Wrote config.py and model.pth into {out}")


def _calibrate(**options: Any) -> None:
    from ..apis.fitting import calibrate

    print(calibrate(**_model_and_data(**options)))


def _upgrade(**options: Any) -> None:
    from ..apis.fitting import upgrade

    print(upgrade(**_model_and_data(**options)))


def _model_and_data(first: str, second: str, **options: Any) -> dict[str, Any]:
    """Read ``MODEL LABELS`` or ``CONFIG CHECKPOINT``, whichever was given."""
    is_config = first != _DETR and Path(first).suffix in ("", ".py", ".yaml", ".yml")
    if is_config or (is_results_file(first) and Path(second).suffix in (".pth", ".pt", ".ckpt")):
        refuse_options("CONFIG CHECKPOINT", config=options.get("config"))
        return dict(options, config=first, model=second)
    return dict(options, model=first, labels=second)


def _predict(model: str, inputs: list[Path], out: Path, **options: Any) -> None:
    from ..apis.predict.command import Output, predict_files, predict_results_file

    targets = [options.pop(name, None) for name in ("score_thr", "recall", "precision")]
    if model == _DETR and targets == [None] * 3:
        targets[0] = 0.9  # two thirds of DETR's detections over 0.3 match nothing
    output = Output(out, *targets, *map(options.pop, ("formats", "pictures", "overwrite")))
    calibration, images = options.pop("calibration", None), options.pop("images", None)
    if is_results_file(model):
        coverage = {name: options.pop(name, None) for name in ("level", "joint")}
        refuse_options("a results file", **options | dict(engine=options["engine"] != "auto"))
        if not calibration or len(inputs) > 1:
            raise ValueError("Give RESULTS.json, one IMAGES.json, and --calibration FILE.")
        predict_results_file(Path(model), inputs[0], calibration, output, images, **coverage)
    else:
        refuse_options("a checkpoint", calibration=calibration, images=images)
        register()
        from ..apis.predictor import Predictor

        candidates = options.pop("candidates")
        refuse_options("--no-pictures", candidates=candidates and not output.pictures)

        def make_predictor(images: int) -> Predictor:
            return Predictor(model, job_size=images, **options)

        predict_files(make_predictor, inputs, output, candidates)
    print(*output.notes, sep="\n")
    if model == _DETR:
        print(f"Its intervals are for photos like COCO's. For yours: wlu calibrate {_DETR} LABELS")
    if output.failures:
        sys.exit("\n".join(f"wlu: {failure}" for failure in output.failures))


def _evaluate(out: Path, **options: Any) -> None:
    from ..apis.evaluate import evaluate
    from ..report.verdict import verdict

    results = evaluate(out=out, **options)
    print(*results["notes"], *verdict(results), f"Report: {out / 'report.html'}", sep="\n")


def _ablate(config: str, out: Path, cfg_options: dict | None = None, **options: Any) -> None:
    from ..engine.configs.files import load_config
    from ..experiments.ablate import ablate
    from ..report.ablation import accuracy_table

    options.pop("device", None)  # `run` has selected it
    if "checkpoint" in options:
        trainings = dict(seeds=options.get("seeds"), no_rivals=not options["rivals"])
        refuse_options("a checkpoint, with which nothing is trained", **trainings)
    results = ablate(load_config(config, cfg_options), out, **options)
    print(f"{accuracy_table(results).markdown()}\nReport: {out / 'report.html'}")


def _export(out: Path, **options: Any) -> None:
    from ..apis.export import export

    compared = export(out=out, **options)
    print(f"Wrote {out}. ONNX Runtime agrees with PyTorch on {compared} test detections.")


def _benchmark(
    parts: list[str],
    overwrite: bool,
    config: str | None = None,
    checkpoint: str | None = None,
    json_file: Path | None = None,
    cfg_options: dict | None = None,
    device: str | None = None,
) -> None:
    from ..core.files import require_free, write_text
    from ..engine.configs.files import load_config
    from ..experiments.benchmark import benchmark
    from ..experiments.demo import demo
    from ..report.benchmark import markdown

    if config and not checkpoint:
        raise ValueError("Give a checkpoint with the config: random weights would mislead.")
    require_free(*filter(None, [json_file]), overwrite=overwrite)
    with tempfile.TemporaryDirectory() as folder:
        if not (config and checkpoint):
            demo(Path(folder))
            config, checkpoint = f"{folder}/config.py", f"{folder}/model.pth"
        results = benchmark(load_config(config, cfg_options), checkpoint, device, parts)
    print(markdown(results))
    if json_file:
        write_text(json_file, json.dumps(results, indent=1))
