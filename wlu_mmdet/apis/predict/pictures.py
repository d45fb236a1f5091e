"""The pictures of ``wlu predict``."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...report.drawing import draw_detections, grid

# The longer side of a picture. Small images are enlarged, so that narrow intervals can be seen.
# Large ones are shrunk to what JPEG and MPEG-4 can hold, with the candidates beside them.
MIN_SIDE, MAX_SIDE, MAX_VIDEO_SIDE = 800, 8192, 3840


def draw_picture(
    pixels: np.ndarray, panels: Sequence[Any], classes: Sequence[str], max_side: int = MAX_SIDE
) -> Image.Image:
    """Return copies of a BGR image side by side, each with the detections of one panel."""
    pixels = np.ascontiguousarray(pixels, np.uint8)
    image = Image.frombuffer("RGB", pixels.shape[1::-1], pixels, "raw", "BGR", 0, 1)
    zoom = np.clip(max(image.size), MIN_SIDE, max_side) / max(image.size)
    drawn = [draw_detections(image, each, classes, zoom) for each in panels]
    return grid([drawn]) if len(drawn) > 1 else drawn[0]


def as_jpeg(picture: Image.Image) -> bytes:
    """Return a picture as JPEG, with full colour resolution for its thin lines."""
    picture.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return file.getvalue()
