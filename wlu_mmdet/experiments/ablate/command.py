"""The steps of ``wlu ablate``, in order."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.device import get_device
from mmengine.structures import InstanceData
from PIL import Image

from ...apis.loading import load_detector, plugin_config
from ...core.calibration.fit import fit_calibration, fit_ranker
from ...core.files import digest, require_free, write_text
from ...datasets.images import read_image
from ...engine.configs.files import copy_config
from ...engine.data import labelled_images
from ...engine.running import run_model
from ...engine.timing import hardware
from ...postprocess import PostProcessor
from ...postprocess.pipeline import fusing, with_keys
from ...report.ablation import html_page, markdown
from ...report.drawing import draw_detections
from . import measure
from .measure import FIXED_SCORE, Variant
from .rows import BASELINE, PAPER, POST_PROCESSING_ROWS, TRAINED_ROWS, TUNED_BASELINE
from .trials import Trial, Trials


def ablate(
    cfg: Config,
    out: Path,
    checkpoint: Path | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    overwrite: bool = False,
    rivals: bool = True,
) -> dict[str, Any]:
    """Write ``results.json``, ``results.md`` and ``report.html`` into ``out``; return the first.

    All rows are measured on ``test_dataloader``. With a ``checkpoint``, nothing is trained.
    Only a run that repeats or extends the earlier one replaces its report unasked.
    """
    images = labelled_images(cfg, "test")
    source = dict(
        config=hashlib.sha256(repr(cfg.to_dict()).encode()).hexdigest(),
        checkpoint=checkpoint and digest(checkpoint),
        labels=digest(file) if Path(file := images.ann_file).is_file() else None,
    )
    stored = out / "results.json"
    earlier = json.loads(stored.read_bytes()) if stored.exists() else {}
    resumes = earlier.get("source") == source and set(earlier["seeds"]) <= set(seeds)
    resumes &= rivals >= earlier.get("rivals", False)
    require_free(stored, out / "results.md", out / "report.html", overwrite=overwrite or resumes)
    out.mkdir(parents=True, exist_ok=True)
    if checkpoint:
        variants = _post_processing_variants(cfg, checkpoint, images)
        references, shown = [variants[0].name], variants[-1]
    else:
        variants = _trained_variants(cfg, out / "models", sorted(set(seeds)), rivals)
        references = [BASELINE, TUNED_BASELINE, PAPER]
        shown = next(variant for variant in variants if variant.name == PAPER)

    columns = zip(
        variants,
        measure.accuracy(variants, references),
        measure.false_positives(variants),
        measure.costs(variants, images),
        strict=True,
    )
    results = dict(
        source=source,
        rivals=rivals and not checkpoint,
        intervals=_interval_quality(shown),
        data=Path(images.ann_file).name,
        images=len(images),
        seeds=[] if checkpoint else sorted(set(seeds)),
        hardware=hardware(torch.device(get_device())),
        fixed_score=FIXED_SCORE,
        rows=[
            dict(name=v.name, test_cfg=v.test_cfg, **v.notes, **a, **f, **c)
            for v, a, f, c in columns
        ],
        shown=shown.name,
        uncertainty=measure.uncertainty(shown),
        delta_sweep=measure.delta_sweep(shown)
        if shown.trials[0].test.candidates.variances is not None
        else [],
    )
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN
    write_text(stored, json.dumps(results, indent=1))
    write_text(out / "results.md", markdown(results))
    write_text(out / "report.html", html_page(results, _example(shown, images)))
    return results


def _trained_variants(
    cfg: Config, folder: Path, seeds: Sequence[int], rivals: bool
) -> list[Variant]:
    if cfg.model.get("bbox_head", {}).get("type") not in ("YOLOV3Head", "GaussianYOLOV3Head"):
        raise ValueError("Only a YOLOv3 config can be trained here. For others, give a checkpoint.")
    trials, variants = Trials(cfg, folder), []
    for row in (row for row in TRAINED_ROWS if rivals or not row.rival):
        tried = trials.tune_weight(row.head) if row.tuned else {}
        weight = max(tried, key=tried.__getitem__, default=row.head["loss_wh"]["loss_weight"])
        notes = dict(weight=weight, tuning_mAP_by_weight={w: 100 * ap for w, ap in tried.items()})
        models = [trials.get(row.head, weight, seed) for seed in seeds]
        variants.append(Variant(row.name, models, row.test_cfg(cfg.model.test_cfg), notes))
    return variants


def _post_processing_variants(cfg: Config, checkpoint: Path, images: BaseDataset) -> list[Variant]:
    cfg = plugin_config(cfg)
    outputs = run_model(load_detector(cfg, checkpoint), cfg, images, "Test data")
    trial, own = Trial(copy_config(cfg), checkpoint, None, outputs), cfg.model.test_cfg
    rows = [Variant(row.name, [trial], row.test_cfg(own)) for row in POST_PROCESSING_ROWS]
    rows.append(Variant("As configured", [trial], own.to_dict()))
    if "nms" in outputs.skip:  # we see only this detector's final boxes
        return rows[-1:]
    columns = outputs.candidates.columns().keys()
    return [row for row in rows if PostProcessor(row.test_cfg).needs <= columns]


def _interval_quality(variant: Variant) -> dict[str, Any] | None:
    """Check a checkpoint's own intervals, or ones from the first model's tuning split."""
    trial = variant.trials[0]
    calibration: Any
    if trial.tuning is None:
        calibration = trial.model().wlu_plan().steps.calibration
    else:
        try:
            ranking = fit_ranker(trial.tuning.examples(variant.test_cfg))
            calibration, _ = fit_calibration(ranking, PostProcessor(variant.test_cfg).coverage)
        except ValueError:  # too few images or boxes
            return None
    quality = calibration and trial.test.interval_quality(variant.test_cfg, calibration)
    return quality if quality and quality["methods"] else None


def _example(variant: Variant, images: BaseDataset) -> dict[str, Image.Image]:
    """Draw one image's confident boxes before suppression, after NMS and after M-NMS."""
    outputs = variant.trials[0].test
    counts = np.bincount(outputs.objects["images"], minlength=len(outputs))
    row = int(np.abs(counts - 4).argmin())  # few enough objects to see each box
    image = Image.fromarray(
        read_image(images.get_data_info(row)["img_path"])[..., ::-1].astype("uint8")
    )
    threshold = fusing(variant.test_cfg, "nms")
    pictures = {}
    for title, nms in (
        ("Candidates", None),
        ("NMS", threshold),
        ("M-NMS", dict(threshold, type="MNMS")),
    ):
        detections = outputs.detect(with_keys(variant.test_cfg, nms=nms, max_per_img=-1))
        shown = (detections["images"] == row) & (
            detections["scores"] >= (FIXED_SCORE if nms else 0.05)
        )
        fields = ("bboxes", "labels", "scores") if nms else ("bboxes", "labels")
        boxes = InstanceData(**{name: torch.from_numpy(detections[name][shown]) for name in fields})
        pictures[title] = draw_detections(
            image, boxes, images.metainfo["classes"], 640 / max(image.size)
        )
    return pictures
