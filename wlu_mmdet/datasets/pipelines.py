"""Look up datasets, transforms and classes in a config."""

import re
from collections.abc import Sequence
from typing import Any

from mmengine.config import Config, ConfigDict

LOADERS = ("LoadImageFromFile", "LoadImageAnyDepth")


def leaves(settings: ConfigDict) -> list[ConfigDict]:
    """Return the dataset configs of a dataloader, without wrappers such as ``ConcatDataset``."""
    inner = [settings["dataset"]] if "dataset" in settings else settings.get("datasets")
    return [leaf for child in inner for leaf in leaves(child)] if inner else [settings]


def innermost(dataloader: ConfigDict) -> ConfigDict:
    """Return the first dataset config of a dataloader, without its wrappers."""
    return leaves(dataloader)[0]


def inference_loader(cfg: Config) -> ConfigDict:
    """Return the config of the test dataloader, or else of the validation dataloader."""
    if not (dataloader := cfg.get("test_dataloader") or cfg.get("val_dataloader")):
        raise ValueError("The config has no test_dataloader, which says how to resize images.")
    return dataloader


def inference_pipeline(cfg: Config) -> list[ConfigDict]:
    """Return the transforms that the config applies to a test image."""
    return innermost(inference_loader(cfg)).pipeline


def image_steps(cfg: Config) -> list[ConfigDict]:
    """Return the test pipeline's loader and transforms, without annotations and packing."""
    others = r"Load\w*(Annotations|Proposals)|\bPack"
    steps = [step for step in inference_pipeline(cfg) if not re.search(others, str(step["type"]))]
    if not steps or _type_of(steps[0]) in ("LoadImageFromNDArray", "InferencerLoader"):
        return [ConfigDict(*steps[:1], type="LoadImageFromFile"), *steps[1:]]
    return steps


def reads_bgr(cfg: Config) -> bool:
    """Return whether the test pipeline's loader gives an 8-bit image's BGR pixels unchanged."""
    is_known = _type_of(image_steps(cfg)[0]) in LOADERS
    defaults = dict(color_type="color", imdecode_backend="cv2")
    return is_known and all(defaults.get(k) == v for k, v in loading_options(cfg).items())


def stretches_deep_images(cfg: Config) -> bool:
    """Return whether the test dataset stretches 16-bit images; see ``decode_image``."""
    dataset = innermost(inference_loader(cfg))
    by_dataset = _type_of(dataset) == "WLUDataset" and dataset.get("stretch_deep_images", True)
    return by_dataset or _type_of(image_steps(cfg)[0]) == "LoadImageAnyDepth"


def _type_of(settings: ConfigDict) -> str:
    return str(settings.get("type")).rpartition(".")[2]  # without its scope


def resizing_steps(cfg: Config) -> list[ConfigDict]:
    """Return the steps of the test pipeline between loading an image and packing it."""
    steps = inference_pipeline(cfg)
    return [step for step in steps if not re.search(r"Load|\bPack", str(step["type"]))]


def loading_options(cfg: Config) -> dict[str, Any]:
    """Return the options of the test pipeline's loading step that can change an image's pixels."""
    steps = inference_pipeline(cfg)
    first = steps[0] if steps and "Load" in str(steps[0]["type"]) else {}
    harmless = ("type", "_scope_", "backend_args", "file_client_args", "to_float32", "ignore_empty")
    return {key: value for key, value in first.items() if key not in harmless}


def configured_classes(cfg: Config) -> Sequence[str] | None:
    """Return ``metainfo.classes`` of the test dataset, or None if the config does not set it."""
    return (innermost(inference_loader(cfg)).get("metainfo") or {}).get("classes")
