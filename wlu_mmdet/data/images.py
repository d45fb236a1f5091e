"""Read an image file as a viewer shows it."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

IMAGE_SUFFIXES = {
    ".bmp",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


def read_image(path: str | Path) -> np.ndarray:
    return decode_image(Path(path).read_bytes(), path)


def decode_image(data: bytes, path: str | Path) -> np.ndarray:
    """Return (H, W, 3) BGR in [0, 255], turned as its EXIF tag says. Alpha is dropped.

    An image of more than 8 bits is stretched from its darkest to its brightest value, and given
    as float32. Sensors seldom fill 16 bits, so keeping the top 8 would leave it nearly black.
    """
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        if data.startswith(b"\xff\xd8") and not data.endswith(b"\xff\xd9"):
            Image.open(io.BytesIO(data)).load()  # OpenCV 4 fills a JPEG that is cut short with grey
    except (cv2.error, OSError, Image.DecompressionBombError):  # also if empty, or too large
        image = None
    if image is None:
        raise ValueError(f"{path} is not an image, or is damaged.")
    if image.dtype == np.uint8:
        return image
    image = np.nan_to_num(image.astype(np.float32))
    return (image - image.min()) * np.float32(255 / (np.ptp(image) or 1))
