"""Check labels against their image files, and apply EXIF rotations to the boxes."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, UnidentifiedImageError

from .images import read_image
from .labels import Box, LabelError, LabelledImage, Labels, are_many, drop_stray_boxes, left_out

_ORIENTATION = 0x0112
_SIZE_TOLERANCE = 3  # pixels; tools round differently when they resize
_ENDINGS = dict(JPEG=b"\xff\xd9", PNG=b"IEND\xaeB`\x82")


class _Header(NamedTuple):
    stored: tuple[int, int]  # width and height before the EXIF rotation
    orientation: int  # EXIF orientation: 1 is upright, and 5 to 8 swap width and height

    @property
    def shown(self) -> tuple[int, int]:
        """The width and height after the EXIF rotation."""
        return self.stored[::-1] if self.orientation > 4 else self.stored


def inspect_images(labels: Labels, paths: Sequence[Any], keep_all: bool = False) -> list[Any]:
    """Check the image files, and convert ``labels`` in place to pixels of the displayed images.

    The boxes of an EXIF-rotated image are rotated too if the labels give the image's size before
    rotation. If the rotation keeps the size, the image is treated like the other rotated images.
    If there are none, its boxes are not rotated.

    Args:
        labels: The labels to check and update.
        paths: The file of each of ``labels.images``.
        keep_all: Raise an error rather than leave out any image.

    Returns:
        The paths of the images that remain. A few that are missing, or of another size than the
        labels say, are left out.

    Raises:
        LabelError: If many images would be left out, or if one is damaged.
    """
    paths, headers = _usable_images(labels, paths, keep_all)
    frames = set()
    for image, header in zip(labels.images, headers, strict=True):
        if image.size and header.stored != header.shown:
            frames.add("stored" if image.size == header.stored else "shown")

    for image, header in zip(labels.images, headers, strict=True):
        if header.orientation != 1:
            if header.stored == header.shown and len(frames) > 1:
                cause = "it has an EXIF rotation, and only some of the other labels apply theirs."
                raise LabelError(labels.source, image.name, cause)
            rotate = image.size == header.stored and "stored" in frames
            if rotate:
                image.boxes = [
                    turned(box, header.orientation, header.stored) for box in image.boxes
                ]
                image.turned = header.orientation
            labels.notes[f"EXIF-rotated images, labelled as {'stored' if rotate else 'shown'}"] += 1
        if labels.relative:
            image.boxes = [_scaled(box, *header.shown) for box in image.boxes]
    unsized = any(image.size is None for image in labels.images)
    for image, header in zip(labels.images, headers, strict=True):
        image.size = header.shown
    labels.relative = False
    if unsized:
        drop_stray_boxes(labels)
    return paths


def _usable_images(
    labels: Labels, paths: Sequence[Any], keep_all: bool
) -> tuple[list[Any], list[_Header]]:
    """Remove the unusable images from ``labels``. Return the paths and headers of the others."""
    usable, causes = [], []
    for image, path in zip(labels.images, paths, strict=True):
        if not Path(path).exists():
            causes.append((image.name, f"{path} does not exist."))
            continue
        header = _header(labels, image, path)
        sizes = (header.shown, header.stored)
        if image.size and image.size not in sizes:
            close = [size for size in sizes if math.dist(size, image.size) < _SIZE_TOLERANCE]
            if not close:
                labelled, actual = ("{} x {}".format(*size) for size in (image.size, header.shown))
                causes.append((image.name, f"it is {actual}, but the labels say {labelled}."))
                continue
            image.size = close[0]
            labels.notes["images a pixel or two off their stated size"] += 1
        usable.append((image, path, header))
    if causes and (keep_all or are_many(len(causes), len(paths))):
        name, cause = causes[0]
        count = f"{len(causes):,} of {len(paths):,} images cannot be used."
        raise LabelError(labels.source, name, f"{cause} {count}")
    labels.notes += left_out("images that are missing or of another size", [n for n, _ in causes])
    labels.images = [image for image, _, _ in usable]
    return [path for _, path, _ in usable], [header for _, _, header in usable]


def _header(labels: Labels, image: LabelledImage, path: str | Path) -> _Header:
    """Return an image's size and orientation. Decode it only if no known end marker is found."""
    header = _Header((0, 0), 1)
    try:
        unknown_to_pillow = contextlib.suppress(UnidentifiedImageError)
        with unknown_to_pillow, Path(path).open("rb") as file, Image.open(file) as opened:
            # Pillow would decode a whole PNG to look for EXIF data after the pixels, which is rare.
            tagged = "exif" in opened.info or opened.format == "TIFF"
            orientation = opened.getexif().get(_ORIENTATION, 1) if tagged else 1
            header = _Header(opened.size, orientation if orientation in range(1, 9) else 1)
            ending = _ENDINGS.get(opened.format or "")
            file.seek(-8, 2)
            if ending and file.read().endswith(ending):
                return header
        height, width = read_image(path).shape[:2]
        return header._replace(
            stored=(height, width) if header.orientation > 4 else (width, height)
        )
    except Image.DecompressionBombError as error:
        raise LabelError(labels.source, image.name, f"{error} Cut it into tiles.") from None
    except ValueError as error:
        raise LabelError(labels.source, image.name, str(error)) from None
    except (OSError, SyntaxError):
        raise LabelError(
            labels.source, image.name, f"{path} is not an image, or is damaged."
        ) from None


def turned(box: Box, orientation: int, size: tuple[int, int]) -> Box:
    """Return the box after an EXIF orientation is applied to an image of ``size`` (w, h).

    >>> turned(Box(10, 20, 30, 5, "cat"), 6, (100, 50))[:4]  # 90 degrees clockwise
    (25, 10, 5, 30)
    """
    x, y, width, height = box[:4]
    if orientation in (2, 3, 7, 8):
        x = size[0] - x - width
    if orientation in (3, 4, 6, 7):
        y = size[1] - y - height
    if orientation > 4:
        x, y, width, height = y, x, height, width
    return box._replace(x=x, y=y, width=width, height=height)


def _scaled(box: Box, width: int, height: int) -> Box:
    return Box(box.x * width, box.y * height, box.width * width, box.height * height, *box[4:])
