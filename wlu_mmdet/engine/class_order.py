"""Mend the labels of stock ``CocoDataset``, which numbers classes in the order of each file.

It takes their names from ``metainfo.classes``, so they are wrong wherever the two orders differ.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmengine
from mmdet.datasets import CocoDataset
from mmengine.config import Config

from ..datasets.pipelines import leaves
from .configs.stored import stored_datasets


def trained_order(meta: dict, classes: Sequence[str]) -> tuple[str, ...]:
    """Return a checkpoint's classes in the order in which it learnt them.

    That is the given order, unless it was trained through ``CocoDataset`` on a file that is here.
    """
    for settings in stored_datasets(meta, "train_dataloader")[:1]:
        file = Path(settings.get("data_root") or "", settings.get("ann_file", ""))
        # Published checkpoints name no classes there, and their path may hold a user's own data.
        is_own = tuple((settings.get("metainfo") or {}).get("classes", ())) == tuple(classes)
        if settings.get("type", "").endswith("CocoDataset") and is_own and file.is_file():
            names = [each["name"] for each in mmengine.load(file, "json")["categories"]]
            return tuple(dict.fromkeys([*(name for name in names if name in classes), *classes]))
    return tuple(classes)


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    """Set ``metainfo.classes`` of all datasets in a config."""
    for split in ("train", "calib", "val", "test"):
        for settings in leaves(loader) if (loader := cfg.get(f"{split}_dataloader")) else ():
            settings.metainfo = dict(settings.get("metainfo") or {}, classes=tuple(classes))


def relabel_by_name(dataset: Any) -> None:
    """Make a ``CocoDataset``'s labels index its class names, and set its ``undefined_labels``."""
    if type(dataset).load_data_list is not CocoDataset.load_data_list:
        return
    content = mmengine.load(dataset.ann_file, "json", backend_args=dataset.backend_args)
    names = {each["id"]: each["name"] for each in content["categories"]}
    classes = list(dataset.metainfo["classes"])
    labels = [classes.index(names[each]) for each in dataset.cat_ids]
    dataset.undefined_labels = tuple(sorted(set(range(len(classes))) - set(labels)))
    if labels != list(range(len(labels))):
        dataset.data_list = [dataset.get_data_info(row) for row in range(len(dataset))]
        dataset.serialize_data = False
        for instance in (each for info in dataset.data_list for each in info["instances"]):
            instance["bbox_label"] = labels[instance["bbox_label"]]
