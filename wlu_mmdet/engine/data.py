"""Load a config's labelled images with its test pipeline."""

import copy
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config, ConfigDict
from mmengine.dataset import BaseDataset, pseudo_collate
from mmengine.registry import init_default_scope
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..core.files import digest
from ..core.labelled import objects_table
from ..core.scenes import Appearance, find_scenes, relative_names
from ..datasets.pipelines import inference_loader, innermost, leaves, stretches_deep_images
from .class_order import relabel_by_name
from .logs import quietly


def labelled_images(cfg: Config, split: str) -> BaseDataset:
    """Return the dataset of ``cfg.<split>_dataloader``, without repeats, with the test pipeline."""
    if not (loader := cfg.get(f"{split}_dataloader")):
        raise ValueError(f"The config has no {split}_dataloader.")
    parts = [_build_dataset(cfg, split, settings) for settings in leaves(loader)]
    for part in parts:
        relabel_by_name(part)
    files = ", ".join(dict.fromkeys(str(part.ann_file) for part in parts))
    if not sum(map(len, parts)):
        raise ValueError(f"{files} has no usable images.")
    if len(parts) == 1:
        return parts[0]
    if len({tuple(part.metainfo["classes"]) for part in parts}) > 1:
        raise ValueError(f"{split}_dataloader joins datasets whose classes differ: {files}.")
    joined, infos = parts[0], [part.get_data_info(i) for part in parts for i in range(len(part))]
    joined.data_list = list({info["img_path"]: info for info in infos}.values())
    joined.serialize_data, joined.ann_file = False, files
    # A class can be judged only if every image is labelled for it.
    undefined = {label for part in parts for label in getattr(part, "undefined_labels", ())}
    joined.undefined_labels = tuple(sorted(undefined))
    return joined


def notes_on(images: BaseDataset) -> list[str]:
    """Return sentences on the records and the classes that a dataset leaves out."""
    notes = [note for note in getattr(images, "notes", ()) if "left out" in note]
    classes = images.metainfo["classes"]
    if names := [repr(classes[label]) for label in getattr(images, "undefined_labels", ())]:
        notes.append(
            f"The labels do not define {len(names)} of the model's classes, such as "
            f"{', '.join(names[:3])}. Their detections are neither judged nor fitted."
        )
    return notes


def _build_dataset(cfg: Config, split: str, settings: ConfigDict) -> BaseDataset:
    init_default_scope("mmdet")
    settings, test_dataset = copy.deepcopy(settings), innermost(inference_loader(cfg))
    if "type" not in settings:  # a calib_dataloader need only say where its images are
        settings.update(
            type="WLUDataset", metainfo=settings.get("metainfo", test_dataset.get("metainfo"))
        )
    settings.pipeline = test_dataset.pipeline
    if settings.type == "WLUDataset":
        settings.stretch_deep_images = stretches_deep_images(cfg)
    try:
        with quietly():
            return DATASETS.build(settings)
    except FileNotFoundError as error:
        hint = f"Point {split}_dataloader.dataset at your data, in the config or by --cfg-options."
        raise FileNotFoundError(f"{str(error).rstrip('.')}. {hint}") from error


def names_and_appearance(images: BaseDataset) -> tuple[list[str], Appearance]:
    """Return what :func:`find_scenes` needs to know of a dataset. No image is read."""
    infos: list = [images.get_data_info(row) for row in range(len(images))]
    objects = objects_table([info["instances"] for info in infos])
    limits = np.reshape([[info["width"], info["height"]] * 2 for info in infos], (-1, 4))
    return relative_names([info["img_path"] for info in infos]), Appearance.of(objects, limits)


def readable_datasets(cfg: Config, datasets: Sequence[dict]) -> list[BaseDataset]:
    """Build those of the datasets whose files are here. A model is often used far from its data."""
    built = []
    for settings in datasets:
        try:
            built.append(_build_dataset(cfg, "train", ConfigDict(settings)))
        except (OSError, ValueError):
            source = settings.get("ann_file", "A dataset")
            print(f"{source} cannot be read, so overlap with it was not checked.", file=sys.stderr)
    return built


def training_datasets(cfg: Config) -> list[BaseDataset]:
    """Return the readable training data of the config, or else of its checkpoint."""
    loader = cfg.get("train_dataloader")
    return readable_datasets(cfg, leaves(loader) if loader else cfg.get("trained_on", []))


def shared_images(images: BaseDataset, others: Sequence[BaseDataset]) -> list[Path]:
    """Return the paths of the ``images`` that are also in ``others``, under any name."""

    def paths(dataset: BaseDataset) -> Iterator[Path]:
        files = (Path(dataset.get_data_info(i)["img_path"]) for i in range(len(dataset)))
        return filter(Path.is_file, files)

    known = defaultdict(list)  # by size, so that few files are ever read
    for dataset in others:
        for path in paths(dataset):
            known[path.stat().st_size].append(path)

    @functools.cache
    def contents(size: int) -> set[str]:
        return set(map(digest, known[size]))

    def is_known(path: Path) -> bool:
        size = path.stat().st_size
        return size in known and digest(path) in contents(size)

    return list(filter(is_known, paths(images)))


def share_a_scene(
    images: BaseDataset, others: Sequence[BaseDataset], pattern: str | None
) -> np.ndarray:
    """Return, for each of the ``images``, whether ``others`` have an image of its scene."""
    if not others:
        return np.zeros(len(images), bool)
    # Names count from each dataset's own folder, so that train/a/1.jpg and val/a/2.jpg can meet.
    parts = [names_and_appearance(dataset) for dataset in (images, *others)]
    names = [name for each, _ in parts for name in each]
    if len(set(names)) < len(names) and not pattern:  # each dataset has a numbering of its own
        names = [f"{number}/{name}" for number, (each, _) in enumerate(parts) for name in each]
    layouts = np.concatenate([appearance.layouts for _, appearance in parts])
    ids = find_scenes(names, Appearance(layouts), pattern).ids
    return np.isin(ids[: len(images)], ids[len(images) :])


def batches(
    cfg: Config, dataset: BaseDataset, rows: Sequence[int], title: str = ""
) -> Iterator[dict]:
    """Return an iterator over batches of the images at ``rows``. A ``title`` adds a progress bar.

    The batch size is that of the config's test loader, because padding changes a network's outputs.
    """
    settings = inference_loader(cfg)
    loader = DataLoader(
        dataset,
        settings.get("batch_size", 1),
        sampler=rows,
        num_workers=settings.get("num_workers", 0),
        collate_fn=pseudo_collate,
    )
    return iter(tqdm(loader, title, mininterval=1, leave=False, disable=not title))
