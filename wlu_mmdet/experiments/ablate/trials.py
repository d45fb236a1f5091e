"""Train each distinct model of an ablation once, and cache its outputs."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from ...apis.loading import load
from ...core.files import replacing
from ...core.labelled import LabelledBoxes
from ...core.scenes import Scenes
from ...datasets.pipelines import innermost
from ...engine.checkpoints import latest_checkpoint
from ...engine.configs.files import copy_config
from ...engine.data import labelled_images
from ...engine.progress import train
from ...engine.running import network_for, run_on_dataset
from ...engine.safe_loading import load_file
from ...models import WLUDetector
from ...postprocess import BoxTable, ImageSizes
from ...postprocess.pipeline import PostProcessor

TUNING_SHARE = 0.15
_WEIGHT_STEP, _MAX_STEPS = 4, 3
_CACHE_KEYS = (
    *("model", "train_dataloader", "test_dataloader", "train_cfg", "optim_wrapper"),
    *("param_scheduler", "auto_scale_lr", "custom_hooks", "randomness", "load_from", "total_batch"),
)


@dataclass
class Trial:
    """A trained model, and its outputs on the tuning split and on the test data."""

    cfg: Config
    checkpoint: Path
    tuning: LabelledBoxes | None  # both hold the candidates before NMS
    test: LabelledBoxes

    def model(self) -> WLUDetector:
        """Load and return the trained model."""
        return load(self.checkpoint, self.cfg)


class Trials:
    """Trains the models of one config. A model's folder name has a hash of its settings."""

    def __init__(self, cfg: Config, folder: Path, engine: str = "auto") -> None:
        self.cfg, self.folder, self.engine = copy_config(cfg), folder, engine
        self.train_images = labelled_images(cfg, "train")
        self.test_images = labelled_images(cfg, "test")
        if (count := len(self.train_images)) < 2:
            raise ValueError("One training image is too few to cut a tuning split from.")
        rows, cut = np.random.default_rng(0).permutation(count), max(round(TUNING_SHARE * count), 1)
        self.tuning_rows, fit_rows = sorted(rows[:cut].tolist()), sorted(rows[cut:].tolist())

        # `indices` counts in the whole file, so map our rows through the config's `indices`.
        dataset = innermost(self.cfg.train_dataloader)
        chosen = dataset.get("indices")
        if isinstance(chosen, int):
            chosen = range(chosen) if chosen >= 0 else range(-len(self.train_images), 0)
        dataset.indices = [chosen[row] for row in fit_rows] if chosen else fit_rows
        self.cfg.val_cfg = self.cfg.val_dataloader = self.cfg.val_evaluator = None
        self.cfg.default_hooks.checkpoint.pop("save_best", None)
        self.cfg.model.type = "WLUDetector"
        self.cfg.model.pop("variance_branch", None)
        self.cfg.model.test_cfg.pop("correct_edges", None)
        self.cfg.model.test_cfg.rescore = None
        self.cfg.model.test_cfg.nms = dict(iou_threshold=cfg.model.test_cfg.nms.iou_threshold)
        self.cfg.pop("work_dir", None)

    def get(self, head: Mapping[str, Any], weight: float, seed: int) -> Trial:
        """Return the trial for these ``bbox_head`` settings and loss weight. Train it if needed."""
        cfg = copy_config(self.cfg)
        for option in ("weigh_by_size", "scale_gradient"):
            cfg.model.bbox_head.pop(option, None)
        for key, value in head.items():
            is_loss = key.startswith("loss_")
            cfg.model.bbox_head[key] = {**value, "loss_weight": float(weight)} if is_loss else value
        cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
        name = f"{cfg.model.bbox_head.loss_wh.type}-weight{weight:g}-seed{seed}"
        folder = self.folder / f"{name}-{self._digest(cfg)}"

        checkpoint, stored = folder / "model.pth", folder / "candidates.pth"
        if not checkpoint.exists():
            _train(cfg, checkpoint, name)
        if not stored.exists():
            images = len(self.tuning_rows) + len(self.test_images)
            network = network_for(load(checkpoint, cfg), self.engine, self.test_images, images)
            runs = [
                run_on_dataset(network, self.train_images, "Tuning split", self.tuning_rows),
                run_on_dataset(network, self.test_images, "Test data"),
            ]
            with replacing(stored) as scratch:
                torch.save(list(map(_as_plain_data, runs)), scratch)
        tuning, test = (_from_plain_data(*each) for each in load_file(stored))
        return Trial(cfg, checkpoint, tuning, test)

    def tune_weight(self, head: Mapping[str, Any]) -> dict[float, float]:
        """Hill-climb from the default loss weight. Return the tuning mAP of each weight tried."""
        tried: dict[float, float] = {}
        post = PostProcessor.parse(self.cfg.model.test_cfg)

        def score(weight: float) -> float:
            if weight not in tried:
                tuning = self.get(head, weight, seed=0).tuning
                assert tuning is not None
                tried[weight] = tuning.with_boxes(post(tuning.boxes, tuning.sizes)).mean_ap()
            return tried[weight]

        weight = head["loss_wh"]["loss_weight"]
        for factor in (_WEIGHT_STEP, 1 / _WEIGHT_STEP):  # try larger weights, then smaller ones
            for _ in range(_MAX_STEPS):
                if score(weight) >= score(weight * factor):
                    break
                weight *= factor
        return dict(sorted(tried.items()))

    def _digest(self, cfg: Config) -> str:
        settings = {key: value for key, value in cfg.to_dict().items() if key in _CACHE_KEYS}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for file in (self.train_images.ann_file, self.test_images.ann_file, cfg.get("load_from")):
            if file and Path(file).is_file():
                digest.update(Path(file).read_bytes())
        return digest.hexdigest()[:8]


def _as_plain_data(run: LabelledBoxes) -> tuple:
    return run.boxes.columns(), tuple(run.sizes), run.objects.columns(), tuple(run.scenes)


def _from_plain_data(boxes: dict, sizes: tuple, objects: dict, scenes: tuple) -> LabelledBoxes:
    tables = BoxTable(**boxes), ImageSizes(*sizes), BoxTable(scores=None, **objects)
    return LabelledBoxes(*tables, scenes=Scenes(*scenes))


def _train(cfg: Config, checkpoint: Path, title: str) -> None:
    cfg = copy_config(cfg)
    work_dir = checkpoint.parent / "training"
    cfg.work_dir = str(work_dir)
    if latest_checkpoint(work_dir):
        cfg.resume, cfg.load_from = True, None
    model = train(cfg, title).model
    with replacing(checkpoint) as scratch:
        torch.save(dict(state_dict=model.state_dict()), scratch)
    for file in [work_dir / "last_checkpoint", *work_dir.glob("*.pth")]:
        file.unlink(missing_ok=True)
