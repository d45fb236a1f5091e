"""Measure how fast a config trains on this machine."""

import itertools

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper

from ...datasets.augmentation import fuse_augmentation
from ...datasets.labels import instances_of, match_classes
from ...engine.layout import to_channels_last
from ...engine.timing import median_seconds
from .splits import Part

_FORWARD_SHARE = 0.4  # the time to validate an image, relative to training on it


def seconds_per_step(cfg: Config, train: Part, device: torch.device) -> float:
    """Return the median time of a training step on random weights, including image loading."""
    loader = cfg.train_dataloader
    pipeline = Compose(fuse_augmentation(Compose(loader.dataset.pipeline).transforms))
    images = itertools.cycle(train.images)
    left_out = (loader.dataset.get(key, ()) for key in ("ignore_classes", "omit_classes"))
    class_map = match_classes(train.labels, cfg.classes, *left_out)
    model = revert_sync_batchnorm(MODELS.build(cfg.model)).to(device)
    if cfg.get("channels_last"):
        to_channels_last(model)
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    batch: list[dict] = []

    def load() -> None:
        samples = (
            pipeline(
                dict(img_path=str(train.folder / i.name), instances=instances_of(i, class_map))
            )
            for i in images
        )
        batch[:] = itertools.islice(filter(None, samples), loader.batch_size)

    def step() -> None:
        model.train_step(pseudo_collate(batch), optimizer)

    loading, stepping = median_seconds([load, step], device, rounds=5)
    workers = loader.num_workers
    return max(loading / workers, stepping) if workers else loading + stepping


def validation_steps(images: int, batch_size: int) -> float:
    """Return the cost of a run's two validations on this many images, in training steps."""
    return 2 * _FORWARD_SHARE * images / batch_size
