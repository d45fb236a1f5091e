"""Find things in a config's data settings."""

import re
from collections.abc import Sequence
from typing import Any

from mmengine.config import Config, ConfigDict


def leaves(settings: ConfigDict) -> list[ConfigDict]:
    """List the datasets of a dataloader, inside any wrappers that join, repeat or mix them."""
    inner = [settings["dataset"]] if "dataset" in settings else settings.get("datasets")
    return [leaf for each in inner for leaf in leaves(each)] if inner else [settings]


def innermost(dataloader: ConfigDict) -> ConfigDict:
    return leaves(dataloader)[0]


def inference_loader(cfg: Config) -> ConfigDict:
    if not (dataloader := cfg.get("test_dataloader") or cfg.get("val_dataloader")):
        raise ValueError("The config has no test_dataloader, which says how to resize images.")
    return dataloader


def inference_pipeline(cfg: Config) -> list[ConfigDict]:
    """Return the transforms that the config applies to a test image."""
    return innermost(inference_loader(cfg)).pipeline


def resizing_steps(cfg: Config) -> list[ConfigDict]:
    """Return the steps of the test pipeline between loading an image and packing it."""
    steps = inference_pipeline(cfg)
    return [step for step in steps if not re.search(r"Load|\bPack", str(step["type"]))]


def loading_options(cfg: Config) -> dict[str, Any]:
    """Return those options of the test pipeline's first step that can change an image's pixels."""
    steps = inference_pipeline(cfg)
    first = steps[0] if steps and "Load" in str(steps[0]["type"]) else {}
    harmless = ("type", "_scope_", "backend_args", "file_client_args", "to_float32", "ignore_empty")
    return {key: value for key, value in first.items() if key not in harmless}


def configured_classes(cfg: Config) -> Sequence[str] | None:
    return (innermost(inference_loader(cfg)).get("metainfo") or {}).get("classes")
