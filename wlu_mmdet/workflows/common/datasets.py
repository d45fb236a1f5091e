"""A config's labelled images, loaded as they are at test time."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config, ConfigDict
from mmengine.dataset import BaseDataset, pseudo_collate
from torch.utils.data import DataLoader
from tqdm import tqdm

from .training import quietly


def innermost(dataloader: ConfigDict) -> ConfigDict:
    """Find the dataset inside wrappers that repeat or mix it."""
    dataset = dataloader.dataset
    while "dataset" in dataset:
        dataset = dataset.dataset
    if "datasets" in dataset:
        raise ValueError(f"{dataset.type} is not supported here. Name one of its datasets.")
    return dataset


def labelled_images(cfg: Config, split: str) -> BaseDataset:
    """Build the dataset of ``cfg.<split>_dataloader``, with the test pipeline."""
    if not cfg.get(f"{split}_dataloader"):
        raise ValueError(f"The config has no {split}_dataloader.")
    settings = copy.deepcopy(innermost(cfg[f"{split}_dataloader"]))
    settings.pipeline = innermost(cfg.get("test_dataloader") or cfg.val_dataloader).pipeline
    with quietly():
        dataset = DATASETS.build(settings)
    if not len(dataset):
        raise ValueError(f"{dataset.ann_file} has no usable images.")
    return dataset


def split_off(count: int, *shares: float) -> list[list[int]]:
    """Deal ``range(count)`` into seeded parts with these shares, and a last part with the rest."""
    cuts = np.cumsum([max(round(share * count), 1) for share in shares])
    if cuts[-1] >= count:
        raise ValueError(f"{count} images are too few to split into {len(shares) + 1} parts.")
    parts = np.split(np.random.default_rng(0).permutation(count), cuts)
    return [sorted(part.tolist()) for part in parts]


def batches(cfg: Config, dataset: BaseDataset, rows: Sequence[int], title: str) -> Iterator[dict]:
    """Load some images in order, with a progress bar.

    Batches are those of the config's test loader, because padding changes a network's outputs.
    """
    settings = cfg.get("test_dataloader") or cfg.val_dataloader
    loader = DataLoader(
        dataset,
        settings.get("batch_size", 1),
        sampler=rows,
        num_workers=settings.get("num_workers", 0),
        collate_fn=pseudo_collate,
    )
    return iter(tqdm(loader, title, mininterval=1, leave=False))
