"""Recognise common label formats that have no reader here, so that an error can name them."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..labels import LabelError

# By suffix, each format's name and what its files begin with.
_SIGNATURES = {
    ".txt": {"KITTI's": rb"[A-Za-z_]\S*( +-?[\d.]+){14}", "VisDrone's": rb"(-?\d+,){7}-?\d+"},
    ".xml": {"CVAT's XML": rb"(<\?xml[^>]*>)?\s*<annotations>"},
    ".csv": {"a CSV": rb"(?i)[^\n]*x_?min[^\n]*y_?max|[^,\n]+\.(jpe?g|png)(,[\d.]+){4}"},
}
_MAX_FILES = 200  # files of a dataset are all alike


def refuse_unsupported(files: Iterable[Path]) -> None:
    """Raise ``LabelError`` if one of the files holds labels in a known format that is not read."""
    candidates = [file for file in files if file.suffix.lower() in _SIGNATURES]
    for file in candidates[:: len(candidates) // _MAX_FILES + 1]:
        with file.open("rb") as opened:
            start = opened.read(500).removeprefix(b"\xef\xbb\xbf")
        for name, signature in _SIGNATURES[file.suffix.lower()].items():
            if re.match(signature, start):
                cause = f"it is in {name} format, which is not read."
                advice = "Export or convert the labels to COCO, Pascal VOC or YOLO."
                raise LabelError(file, "", f"{cause} {advice}") from None
