"""Build a detector of each family in MMDetection's model index, and see what we can add to it.

The weights are random and the calibration takes their boxes for objects, so this shows that the
path from an image to intervals works, not how well. It prints a Markdown table.
"""

import argparse
import functools
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mmdet
import numpy as np
import torch
import yaml
from mmdet.apis import inference_detector
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm

from wlu_mmdet.apis.loading import plugin_config
from wlu_mmdet.core.calibration.calibrator import Calibrator
from wlu_mmdet.core.calibration.examples import Examples
from wlu_mmdet.core.calibration.ranking import fit_ranker
from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.core.table import BoxTable, ImageSizes
from wlu_mmdet.datasets.pipelines import inference_loader, innermost
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.logs import quietly
from wlu_mmdet.engine.running import earliest_source
from wlu_mmdet.models.plan import Plan
from wlu_mmdet.models.sources import Batch

SHIPPED = Path(mmdet.__file__).parent / ".mim"
_DOWNLOADS = ("pretrained", "teacher_ckpt")


def families() -> Iterator[tuple[str, list[Path]]]:
    """Yield the configs of each folder that report box AP."""
    for name in yaml.safe_load((SHIPPED / "model-index.yml").read_bytes())["Import"]:
        index = yaml.safe_load((SHIPPED / name).read_bytes()) if (SHIPPED / name).exists() else {}
        models = [m for m in index.get("Models", []) if "Object Detection" in str(m.get("Results"))]
        if paths := [path for m in models if (path := SHIPPED / m["Config"]).exists()]:
            yield Path(name).parent.name, paths


def _offline(settings: Any) -> Any:
    """Drop what would download weights, and the thresholds that random ones would not pass."""
    if isinstance(settings, dict):
        kept = {k: v for k, v in settings.items() if "Pretrained" not in str(v) or k != "init_cfg"}
        kept = {key: _offline(value) for key, value in kept.items() if key not in _DOWNLOADS}
        return kept | {key: 0.0 for key in ("score_thr", "conf_thr") if key in kept}
    return type(settings)(map(_offline, settings)) if type(settings) in (list, tuple) else settings


def small_config(path: Path) -> Config:
    cfg = plugin_config(load_config(path))
    cfg.model = _offline(cfg.model.to_dict())
    for step in innermost(inference_loader(cfg)).pipeline:
        if step.get("keep_ratio") and not any("size" in each for each in step):
            step.scale = (320, 320)
    section = cfg.model.test_cfg
    if section.get("rpn"):
        section.rpn.update(nms_pre=100, max_per_img=30)
    return cfg


@torch.no_grad()
def abilities(path: Path) -> list[str]:
    """Return what the detector gets. Any failure of the intervals is raised."""
    cfg = small_config(path)
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    if hasattr(getattr(model, "rpn_head", None), "init_proposal_bboxes"):
        model.rpn_head.init_weights()  # learnt proposals must start as boxes
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # so that no activation dies, and no box is empty
            weight.abs_()
    image = np.random.default_rng(0).integers(255, size=(288, 320, 3), dtype=np.uint8)
    model.eval()
    model.cfg, batches = cfg, []
    hook = model.data_preprocessor.register_forward_hook(lambda *args: batches.append(args[2]))
    inference_detector(model, image)
    hook.remove()
    for layer in model.modules():  # with real statistics, no output overflows
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.eps:
            layer.train().momentum = 1
    model.extract_feat(batches[0]["inputs"].repeat(2, 1, 1, 1))
    model.eval()
    plan, batch = model.wlu_plan(), Batch.of(**batches[0])
    source = earliest_source(model, plan, [batch])
    fuses = "nms" not in source.skip
    plan = Plan.of(model, plan.post.with_nms("MNMS") if fuses else plan.post, source).clipped()
    detections = plan.detect(model, batch)
    if not len(detections):
        raise ValueError("With random weights it gives no box to try")
    # Its own boxes stand for the objects, in three copies of the image.
    copies = BoxTable.cat([detections.replace(images=detections.images + i) for i in range(3)])
    sizes, own = ImageSizes(*(each.repeat(3, 1) for each in batch.sizes)), copies.numpy()
    objects = own.replace(bboxes=own.bboxes + 0.01, crowd=own.labels < 0, areas=own.scores)
    examples = Examples.of(LabelledBoxes(copies, sizes, objects))
    plan = replace(plan, calibrator=Calibrator(level=0.5).fit_ranking(fit_ranker(examples)))
    if not plan.predict(model, batch)[0].pred_instances.edge_intervals.isfinite().all():
        raise ValueError("Its intervals are not finite")
    return ["intervals", *["fusion"] * fuses, *["decoder"] * bool(model.head_decoder)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the families to try; by default, all")
    os.chdir(SHIPPED)  # where a config finds its teacher's
    only, show = parser.parse_args().only, functools.partial(print, flush=True)
    show("| Family | Config | Gets |\n|---|---|---|")
    for family, paths in families():
        if only and family not in only:
            continue
        for path in dict.fromkeys([paths[0], paths[len(paths) // 2], paths[-1]]):
            try:
                with quietly(), warnings.catch_warnings(record=True):
                    verdict = ", ".join(abilities(path))
                break
            except Exception as error:  # each family has its own way to lack a package
                verdict = f"No: {type(error).__name__}: {' '.join(str(error).split())[:120]}"
        show(f"| {family} | {path.stem} | {verdict} |")


if __name__ == "__main__":
    main()
