"""The dataset class that all shipped configs use."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from mmengine.fileio import get_local_path, join_path
from mmengine.logging import print_log

from .augmentation import fuse_augmentation
from .discovery import read_labels
from .discovery.listing import absolute
from .inspection import inspect_images
from .labels import LabelError, instances_of, match_classes
from .transforms import LoadImageAnyDepth


@DATASETS.register_module()
class WLUDataset(CocoDataset):
    """``CocoDataset`` that matches classes by name, and rejects broken or ambiguous labels.

    ``ann_file`` may also be Pascal VOC or YOLO labels. Masks are not read.

    Args:
        split: ``train``, ``val`` or ``test``, if ``ann_file`` holds several splits.
        part: A fixed random share of the images: ``(0, 0.2)`` is a fifth, and ``(0.2, 1)`` the
            rest. See :func:`draw`.
        scenes: A JSON file that maps image names to the names of their scenes. ``part`` then takes
            or leaves whole scenes. ``wlu init`` writes it.
        voc_origin: Whether VOC coordinates start at 0 or 1. By default, this is inferred from
            all XML files of the dataset.
        ignore_classes: Classes whose boxes become ignore regions for every class.
        omit_classes: Classes whose boxes are treated as background, without a warning.
        rename_classes: For names in the labels, the config's class that they mean.
        stretch_deep_images: Replace ``LoadImageFromFile`` with ``LoadImageAnyDepth``.
        fuse_transforms: Run YOLOv3's stock augmentation in one pass; see ``FusedAugmentation``.
        defer_gain: As for ``FusedAugmentation``. ``WLURunner`` sets it, and applies the gain.

    Attributes:
        undefined_labels: The indices of the config's classes that the labels do not define.
        notes: What was mended or left out, as sentences.
    """

    def __init__(
        self,
        *args: Any,
        split: str | None = None,
        part: Sequence[float] = (0, 1),
        scenes: str | None = None,
        voc_origin: int | None = None,
        ignore_classes: Sequence[str] = (),
        omit_classes: Sequence[str] = (),
        rename_classes: Mapping[str, str] | None = None,
        stretch_deep_images: bool = True,
        fuse_transforms: bool = True,
        defer_gain: bool = False,
        data_prefix: dict | None = None,
        **kwargs: Any,
    ) -> None:
        self.split, self.part, self.voc_origin = split, part, voc_origin
        self.scenes = scenes
        self.class_options = (ignore_classes, omit_classes, rename_classes)
        self._no_images: LabelError | None = None
        super().__init__(*args, data_prefix=data_prefix or dict(img=""), **kwargs)
        for i, step in enumerate(self.pipeline.transforms if stretch_deep_images else ()):
            if type(step) is LoadImageFromFile and step.color_type == "color":
                self.pipeline.transforms[i] = LoadImageAnyDepth(
                    to_float32=step.to_float32, backend_args=step.backend_args
                )
        if fuse_transforms:
            self.pipeline.transforms = fuse_augmentation(self.pipeline.transforms, defer_gain)

    def load_data_list(self) -> list[dict]:
        prefix = self.data_prefix["img"]
        folder = Path(prefix) if prefix and "://" not in prefix else None
        with get_local_path(self.ann_file, backend_args=self.backend_args) as local:
            require_label_file(Path(local))
            labels = read_labels(Path(local), self.split, folder, self.voc_origin)
        if (
            labels.folder
            and "://" not in prefix
            and not (folder and labels.folder == absolute(folder))
        ):
            prefix = str(labels.folder)
        paths = [join_path(prefix, image.name) for image in labels.images]

        # Evaluation works without the images, so their absence is an error only when one is loaded.
        all_have_sizes = all(image.size for image in labels.images)
        if any(Path(path).is_file() for path in paths) or not all_have_sizes:
            paths = inspect_images(labels, paths)
        elif paths and not self.backend_args and "://" not in prefix:
            cause = f"{paths[0]} does not exist, nor does any other of its images."
            self._no_images = LabelError(labels.source, labels.images[0].name, cause)

        classes = self.metainfo["classes"]
        class_map = match_classes(labels, classes, *self.class_options)
        self.undefined_labels = class_map.undefined()
        self.notes = [f"{self.ann_file}: {count} {note}." for note, count in labels.notes.items()]
        for line in self.notes + labels.remarks:
            print_log(line, "current", logging.WARNING)
        low, high = self.part
        scenes = json.loads(Path(self.scenes).read_bytes()) if self.scenes else {}
        return [
            dict(
                img_path=path,
                img_id=image.id,
                seg_map_path=None,
                width=image.size[0],
                height=image.size[1],
                instances=instances_of(image, class_map, min_size=0 if self.test_mode else 1),
            )
            for image, path in zip(labels.images, paths, strict=True)
            if image.size
            and (high - low >= 1 or low <= draw(scenes.get(image.name, image.name)) < high)
        ]

    def filter_data(self) -> list[dict]:
        rules = {} if self.test_mode else self.filter_cfg or {}
        return [
            info
            for info in self.data_list
            if (info["instances"] or not rules.get("filter_empty_gt"))
            and min(info["width"], info["height"]) >= rules.get("min_size", 0)
        ]

    def require_images(self) -> None:
        """Raise ``LabelError`` if none of the dataset's image files exists."""
        if self._no_images:
            raise self._no_images

    def prepare_data(self, idx: int) -> Any:
        if self.pipeline.transforms:
            self.require_images()
        return super().prepare_data(idx)


def require_label_file(path: Path) -> None:
    """Raise ``FileNotFoundError``, with advice on getting the data, if ``path`` does not exist."""
    if path.exists():
        return
    message = f"{path} does not exist."
    if path.match("annotations/instances_*2017.json"):
        message += (
            f" Put COCO 2017 (https://cocodataset.org) into {path.absolute().parents[1]}, as "
            "annotations/, train2017/ and val2017/."
        )
    raise FileNotFoundError(f"{message} For other data, `wlu init DATASET` writes a config.")


def draw(name: str) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on an image's name.

    An image therefore stays in its split when other images are added. Roboflow's augmented
    copies of one photo get the same number.
    """
    digest = hashlib.sha256(name.split(".rf.")[0].encode(errors="replace")).digest()
    return int.from_bytes(digest[:4], "big") / 2**32
