"""The steps of ``wlu ablate``, in order."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.device import get_device
from PIL import Image

from ...apis.loading import load
from ...core.calibration.calibrator import Calibrator
from ...core.calibration.examples import Examples
from ...core.calibration.ranking import fit_ranker
from ...core.coverage import Coverage
from ...core.files import digest, require_free, write_json, write_text
from ...core.quality import interval_quality
from ...core.scenes import MIN_SCENES, find_scenes
from ...datasets.images import read_image
from ...engine.data import labelled_images, names_and_appearance
from ...engine.running import earliest_source, first_batches, network_for, run_on_dataset
from ...engine.timing import hardware
from ...models.plan import Plan
from ...models.upgrades import baseline_plan
from ...postprocess import PostProcessor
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
    engine: str = "auto",
    scenes: str | None = None,
) -> dict[str, Any]:
    """Compare the methods on ``test_dataloader``, and write the results and a report.

    Args:
        cfg: A YOLOv3 config to train or, with ``checkpoint``, any detector's config.
        out: The folder for ``results.json``, ``results.md``, ``report.html`` and trained models.
        checkpoint: If given, nothing is trained, and only post-processing methods are compared.
        seeds: Every model is trained once with each seed.
        overwrite: Replace an earlier report. Not needed to repeat or extend the same ablation.
        rivals: Also train Gaussian YOLOv3 and Softer-NMS.
        engine: The inference engine, as in ``Predictor``.
        scenes: The pattern that names scenes, as in ``calibrate``.

    Returns:
        The content of ``results.json``.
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
    named = scenes and find_scenes(*names_and_appearance(images), scenes)
    out.mkdir(parents=True, exist_ok=True)
    if checkpoint:
        variants = _post_processing_variants(cfg, checkpoint, images, engine)
        references, shown = [variants[0].name], variants[-1]
    else:
        variants = _trained_variants(cfg, out / "models", sorted(set(seeds)), rivals, engine)
        references = [BASELINE, TUNED_BASELINE, PAPER]
        shown = next(variant for variant in variants if variant.name == PAPER)
    for trial in (trial for variant in variants for trial in variant.trials):
        trial.test.scenes = named or trial.test.scenes

    measurements = zip(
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
        scenes=str(shown.trials[0].test.scenes),
        seeds=[] if checkpoint else sorted(set(seeds)),
        hardware=hardware(torch.device(get_device())),
        fixed_score=FIXED_SCORE,
        rows=[
            dict(
                name=variant.name,
                test_cfg=variant.plan.post.changes_from(PostProcessor()),
                **variant.notes,
                **accuracy,
                **false_positives,
                **costs,
            )
            for variant, accuracy, false_positives, costs in measurements
        ],
        shown=shown.name,
        uncertainty=measure.uncertainty(shown),
        delta_sweep=measure.delta_sweep(shown)
        if shown.trials[0].test.boxes.variances is not None
        else [],
    )
    results = write_json(stored, results)
    write_text(out / "results.md", markdown(results))
    write_text(out / "report.html", html_page(results, _example(shown, images)))
    return results


def _trained_variants(
    cfg: Config, folder: Path, seeds: Sequence[int], rivals: bool, engine: str
) -> list[Variant]:
    if cfg.model.get("bbox_head", {}).get("type") not in ("YOLOV3Head", "GaussianYOLOV3Head"):
        raise ValueError("Only a YOLOv3 config can be trained here. For others, give a checkpoint.")
    trials, variants = Trials(cfg, folder, engine), []
    for row in (row for row in TRAINED_ROWS if rivals or not row.rival):
        tried = trials.tune_weight(row.head) if row.tuned else {}
        weight = max(tried, key=tried.__getitem__, default=row.head["loss_wh"]["loss_weight"])
        notes = dict(weight=weight, tuning_mAP_by_weight={w: 100 * ap for w, ap in tried.items()})
        models = [trials.get(row.head, weight, seed) for seed in seeds]
        plan = Plan.of(models[0].model(), row.post(PostProcessor.parse(cfg.model.test_cfg)))
        variants.append(Variant(row.name, models, plan, notes))
    return variants


def _post_processing_variants(
    cfg: Config, checkpoint: Path, images: BaseDataset, engine: str
) -> list[Variant]:
    model = load(checkpoint, cfg)
    network, plan = network_for(model, engine, images, len(images)), model.wlu_plan()
    if not plan.calibrator:
        source = earliest_source(model, plan, first_batches(network, images))
        plan = Plan.of(model, plan.post, source)
    trial = Trial(
        model.cfg, checkpoint, None, run_on_dataset(network, images, "Test data", plan=plan)
    )
    rows = () if "nms" in plan.source.skip else POST_PROCESSING_ROWS  # final boxes cannot be fused
    posts = {row.name: row.post(baseline_plan(model).post) for row in rows}
    posts = {
        name: post
        for name, post in posts.items()
        if post.needs <= trial.test.boxes.columns().keys()
    }
    variants = [
        Variant(name, [trial], Plan.of(model, post, plan.source)) for name, post in posts.items()
    ]
    return [*variants, Variant("As configured", [trial], plan)]


def _interval_quality(variant: Variant) -> dict[str, Any] | None:
    """Measure the checkpoint's intervals, or intervals fitted on the first seed's tuning split."""
    plan, trial = variant.plan, variant.trials[0]
    if trial.tuning is not None:
        tuning = plan.finish(trial.tuning)
        found = tuning.match([0.5]).pairs()[0].images
        scene_count = np.count_nonzero(tuning.scenes.sizes(found))
        if len(found) >= Coverage().boxes_needed and scene_count >= MIN_SCENES:
            examples = Examples.of(tuning)
            plan = replace(plan, calibrator=Calibrator().fit_ranking(fit_ranker(examples)))
    if not plan.calibrator:
        return None
    quality = interval_quality(plan.finish(trial.test).match([0.5]), plan.calibrator.describe())
    return quality if quality["methods"] else None


def _example(variant: Variant, images: BaseDataset) -> dict[str, Image.Image]:
    """Draw one image's confident boxes before suppression, after NMS and after M-NMS."""
    candidates, post = variant.trials[0].test, variant.plan.post
    counts = np.bincount(candidates.objects.images, minlength=len(candidates))
    row = int(np.abs(counts - 4).argmin())  # few enough objects to see each box
    image = Image.fromarray(
        read_image(images.get_data_info(row)["img_path"])[..., ::-1].astype("uint8")
    )
    one, pictures = candidates.subset([row]), {}
    for title, kind in {"Candidates": None, "NMS": "nms", "M-NMS": "MNMS"}.items():
        boxes = post.with_nms(kind or "nms").replace(max_per_img=-1)(
            one.boxes, one.sizes, bool(kind)
        )
        boxes = boxes[boxes.scores >= (FIXED_SCORE if kind else 0.05)]
        boxes = boxes if kind else boxes.replace(scores=None)  # so that they get no captions
        classes, zoom = images.metainfo["classes"], 640 / max(image.size)
        pictures[title] = draw_detections(image, boxes.replace(edge_stds=None), classes, zoom)
    return pictures
