"""Read image files, with EXIF rotation and with any bit depth."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..core.scenes import THUMBNAIL

_FLAGS = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH  # IMREAD_COLOR refuses 32-bit grey


def read_image(path: str | Path) -> np.ndarray:
    """Return the (H, W, 3) BGR image in a file; see :func:`decode_image`."""
    return decode_image(Path(path).read_bytes(), path)


def decode_image(data: bytes, path: str | Path) -> np.ndarray:
    """Decode an image, apply its EXIF orientation and drop its alpha channel.

    An image of more than 8 bits is rescaled from the range of its values to [0, 255]. Sensors
    seldom use all 16 bits, so keeping the top 8 bits would leave the image nearly black.

    Args:
        data: The content of an image file.
        path: The file's name, for the error message.

    Returns:
        (H, W, 3) BGR values in [0, 255]: uint8 for an 8-bit image, and float32 otherwise.
    """
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), _FLAGS)
        if data.startswith(b"\xff\xd8") and not data.endswith(b"\xff\xd9"):
            Image.open(io.BytesIO(data)).load()  # OpenCV 4 pads a truncated JPEG with grey
    except (cv2.error, OSError, Image.DecompressionBombError):  # also if empty, or too large
        image = None
    if image is None:
        raise ValueError(f"{path} is not an image that OpenCV reads, or is damaged.")
    return as_bgr(image)


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return an (H, W, ...) image as (THUMBNAIL ** 2,) grey values, to find scenes by."""
    step = max(min(pixels.shape[:2]) // (6 * THUMBNAIL), 1)
    grey = np.atleast_3d(pixels[::step, ::step]).astype(np.float32).mean(axis=2)
    return cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA).ravel()


def as_bgr(image: np.ndarray) -> np.ndarray:
    """Return an image of any depth and channels as (H, W, 3) values in [0, 255]."""
    image = np.atleast_3d(image)
    image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    if image.dtype != np.uint8:
        image = _stretch_contrast(image)
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def _stretch_contrast(image: np.ndarray) -> np.ndarray:
    """Map the darkest value to 0 and the brightest to 255, ignoring hot, dead and missing pixels.

    A pixel is ignored if it is far outside the range of the other pixels, and is either isolated
    or at the maximum of its dtype.
    """
    values = image.astype(np.float32)
    usable = np.isfinite(values)
    if image.dtype.kind in "iu":
        saturated = image == np.iinfo(image.dtype).max
        usable &= ~saturated if saturated.mean() < 0.01 else True
    fill = values.min(where=usable, initial=np.inf) if usable.any() else np.float32(0)
    smooth = cv2.medianBlur(np.where(usable, values, fill), 3)
    low, high = smooth.min(), smooth.max()
    span = (high - low) or np.inf  # on a flat background, isolated pixels are the only content
    inside = np.isfinite(values) & (values >= low - span) & (values <= high + span)
    low, high = values.min(where=inside, initial=low), values.max(where=inside, initial=high)
    values = np.nan_to_num(values, nan=low).clip(low, high)
    return (values - low) * np.float32(255 / ((high - low) or 1))
