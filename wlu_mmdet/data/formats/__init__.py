"""Read COCO, Pascal VOC and YOLO labels into ``Labels``.

The conversion libraries that we know drop crowd flags or the file's own ids, or guess where we
must refuse. So these readers sit directly on the standard JSON, XML and YAML parsers.
"""

from pathlib import Path

from ..labels import LabelError, Labels, drop_empty_boxes
from . import coco, voc, yolo

MAX_BYTES = 2 * 10**9  # of one file: four times COCO's train2017, and about 12 GB once parsed


def read_labels(source: Path, split: str | None = None, folder: Path | None = None) -> Labels:
    """Read a COCO file, a VOC or YOLO folder or list of images, or a ``split`` of a ``data.yaml``.

    Args:
        folder: Where the images are, if not where the format puts them.
    """
    if (size := source.stat().st_size) > MAX_BYTES:
        raise LabelError(source, "", f"it has {size / 1e9:.1f} GB, and the limit is 2. Split it.")
    suffix = source.suffix.lower()
    try:
        if suffix == ".json":
            labels = coco.read(source)
            labels.folder = folder
        elif suffix in (".yaml", ".yml"):
            labels = yolo.read_split(source, split or "train")
        elif voc.recognises(source):
            labels = voc.read(source, folder)
        elif source.is_dir() or suffix == ".txt":
            labels = yolo.read(source, folder)
        else:
            raise LabelError(source, "", "it is not COCO JSON, Pascal VOC or YOLO labels.")
    except RecursionError:
        raise LabelError(source, "", "it is nested too deeply to be labels.") from None
    drop_empty_boxes(labels)
    return labels
