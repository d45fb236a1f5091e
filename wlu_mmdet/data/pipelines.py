"""Find things in a config's data settings."""

import re
from collections.abc import Sequence

from mmengine.config import Config, ConfigDict


def innermost(dataloader: ConfigDict) -> ConfigDict:
    """Find the dataset inside wrappers that repeat or mix it, or the first of several."""
    dataset = dataloader.dataset
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset.get("dataset") or dataset.datasets[0]
    return dataset


def inference_loader(cfg: Config) -> ConfigDict:
    if not (dataloader := cfg.get("test_dataloader") or cfg.get("val_dataloader")):
        raise ValueError("The config has no test_dataloader, which says how to resize images.")
    return dataloader


def resizing_steps(cfg: Config) -> list[ConfigDict]:
    """Return the steps of the test pipeline between loading an image and packing it."""
    steps = innermost(inference_loader(cfg)).pipeline
    return [step for step in steps if not re.search(r"Load|\bPack", step["type"])]


def configured_classes(cfg: Config) -> Sequence[str] | None:
    return (innermost(inference_loader(cfg)).get("metainfo") or {}).get("classes")
