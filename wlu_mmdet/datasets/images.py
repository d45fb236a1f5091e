"""Read an image file as a viewer shows it."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

_FLAGS = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH  # IMREAD_COLOR refuses 32-bit grey


def read_image(path: str | Path) -> np.ndarray:
    return decode_image(Path(path).read_bytes(), path)


def decode_image(data: bytes, path: str | Path) -> np.ndarray:
    """Return (H, W, 3) BGR in [0, 255], turned as its EXIF tag says. Alpha is dropped.

    An image of more than 8 bits is stretched over the range of its values, and given as
    float32. Sensors seldom fill 16 bits, so keeping the top 8 would leave it nearly black.
    """
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), _FLAGS)
        if data.startswith(b"\xff\xd8") and not data.endswith(b"\xff\xd9"):
            Image.open(io.BytesIO(data)).load()  # OpenCV 4 fills a JPEG that is cut short with grey
    except (cv2.error, OSError, Image.DecompressionBombError):  # also if empty, or too large
        image = None
    if image is None:
        raise ValueError(f"{path} is not an image that OpenCV reads, or is damaged.")
    if image.dtype != np.uint8:
        image = _stretched(image)
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def _stretched(image: np.ndarray) -> np.ndarray:
    """Map the darkest value to 0 and the brightest to 255, but for hot, dead and missing pixels.

    Those are far outside the range of the rest, and either lone or at the limit of their type.
    """
    values = image.astype(np.float32)
    usable = np.isfinite(values)
    if image.dtype.kind in "iu":
        saturated = image == np.iinfo(image.dtype).max
        usable &= ~saturated if saturated.mean() < 0.01 else True
    fill = values.min(where=usable, initial=np.inf) if usable.any() else np.float32(0)
    smooth = cv2.medianBlur(np.where(usable, values, fill), 3)
    low, high = smooth.min(), smooth.max()
    span = (high - low) or np.inf  # on a flat background, lone pixels are all there is to see
    inside = np.isfinite(values) & (values >= low - span) & (values <= high + span)
    low, high = values.min(where=inside, initial=low), values.max(where=inside, initial=high)
    values = np.nan_to_num(values, nan=low).clip(low, high)
    return (values - low) * np.float32(255 / ((high - low) or 1))
