"""A config's labelled images, loaded as they are at test time."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.dataset import BaseDataset, pseudo_collate
from torch.utils.data import DataLoader
from tqdm import tqdm

from ...data.pipelines import inference_loader, innermost
from .training import quietly


def labelled_images(cfg: Config, split: str) -> BaseDataset:
    """Build the dataset of ``cfg.<split>_dataloader``, with the test pipeline."""
    if not (loader := cfg.get(f"{split}_dataloader")):
        raise ValueError(f"The config has no {split}_dataloader.")
    if "datasets" in loader.dataset.get("dataset", loader.dataset):
        raise ValueError(f"{split}_dataloader joins several datasets. Name one of them here.")
    settings = copy.deepcopy(innermost(loader))
    settings.pipeline = innermost(inference_loader(cfg)).pipeline
    try:
        with quietly():
            dataset = DATASETS.build(settings)
    except FileNotFoundError as error:
        hint = f"Point {split}_dataloader.dataset at your data, in the config or by --cfg-options."
        raise FileNotFoundError(f"{error}. {hint}") from error
    if not len(dataset):
        raise ValueError(f"{dataset.ann_file} has no usable images.")
    return dataset


def require_unseen(cfg: Config, images: BaseDataset) -> None:
    """Raise ``ValueError`` if the config trains on any of these images."""

    def paths(dataset: BaseDataset) -> set[Path]:
        return {Path(dataset.get_data_info(i)["img_path"]).resolve() for i in range(len(dataset))}

    try:
        trained_on = paths(labelled_images(cfg, "train"))
    except (OSError, ValueError):  # calibrating needs no training data
        return
    if seen := sorted(paths(images) & trained_on):
        raise ValueError(
            f"{len(seen)} calibration images, such as {seen[0]}, are training images too. "
            "Intervals from those would be too narrow."
        )


def split_off(count: int, *shares: float, at_most: int | None = None) -> list[list[int]]:
    """Deal ``range(count)`` into seeded parts with these shares, and a last part with the rest."""
    rows = np.random.default_rng(0).permutation(count)[:at_most]
    cuts = np.cumsum([max(round(share * len(rows)), 1) for share in shares], dtype=int)
    if cuts.max(initial=0) >= len(rows):
        raise ValueError(f"{len(rows)} images are too few to split into {len(shares) + 1} parts.")
    return [sorted(part.tolist()) for part in np.split(rows, cuts)]


def batches(cfg: Config, dataset: BaseDataset, rows: Sequence[int], title: str) -> Iterator[dict]:
    """Load some images in order, with a progress bar.

    Batches are those of the config's test loader, because padding changes a network's outputs.
    """
    settings = inference_loader(cfg)
    loader = DataLoader(
        dataset,
        settings.get("batch_size", 1),
        sampler=rows,
        num_workers=settings.get("num_workers", 0),
        collate_fn=pseudo_collate,
    )
    return iter(tqdm(loader, title, mininterval=1, leave=False))
