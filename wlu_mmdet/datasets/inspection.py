"""Check labels against their images, and put the boxes on the images as a viewer shows them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from .images import read_image
from .labels import Box, LabelError, LabelledImage, Labels, drop_stray_boxes

_ORIENTATION = 0x0112
_ENDINGS = dict(JPEG=b"\xff\xd9", PNG=b"IEND\xaeB`\x82")


class _Header(NamedTuple):
    stored: tuple[int, int]
    orientation: int  # EXIF's: 1 is upright, and from 5 on, width and height swap

    @property
    def shown(self) -> tuple[int, int]:
        return self.stored[::-1] if self.orientation > 4 else self.stored


def inspect_images(labels: Labels, paths: Sequence[str | Path]) -> None:
    """Raise ``LabelError`` for an image that is missing, cut short or of another size.

    Boxes are turned with an EXIF-rotated image if the labels give its stored size. Where the sizes
    cannot tell, the other images of the file decide, or else the boxes are taken as shown.
    """
    headers = [_header(labels, *pair) for pair in zip(labels.images, paths, strict=True)]
    frames = set()
    for image, header in zip(labels.images, headers, strict=True):
        if image.size not in (None, header.stored, header.shown):
            given, real = ("{} x {}".format(*size) for size in (image.size, header.shown))
            raise LabelError(
                labels.source, image.name, f"it is {real}, but the labels say {given}."
            )
        if image.size and header.stored != header.shown:
            frames.add("stored" if image.size == header.stored else "shown")

    for image, header in zip(labels.images, headers, strict=True):
        if header.orientation != 1:
            if header.stored == header.shown and len(frames) > 1:
                cause = "it has an EXIF rotation, which the other labels follow only in part."
                raise LabelError(labels.source, image.name, cause)
            turn = image.size == header.stored and "stored" in frames
            if turn:
                image.boxes = [
                    turned(box, header.orientation, header.stored) for box in image.boxes
                ]
                image.turned = header.orientation
            labels.notes[f"EXIF-rotated images, labelled as {'stored' if turn else 'shown'}"] += 1
        if labels.relative:
            image.boxes = [_scaled(box, *header.shown) for box in image.boxes]
    unsized = any(image.size is None for image in labels.images)
    for image, header in zip(labels.images, headers, strict=True):
        image.size = header.shown
    labels.relative = False
    if unsized:
        drop_stray_boxes(labels)


def _header(labels: Labels, image: LabelledImage, path: str | Path) -> _Header:
    """Read what the header says. Decode the image only if it does not end as its format should."""
    header = _Header((0, 0), 1)
    try:
        unknown_to_pillow = contextlib.suppress(UnidentifiedImageError)
        with unknown_to_pillow, Path(path).open("rb") as file, Image.open(file) as opened:
            # Pillow would decode a whole PNG to look for a late tag, which tools do not write.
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
    except FileNotFoundError:
        raise LabelError(labels.source, image.name, f"{path} does not exist.") from None
    except Image.DecompressionBombError as error:
        raise LabelError(labels.source, image.name, f"{error} Cut it into tiles.") from None
    except ValueError as error:
        raise LabelError(labels.source, image.name, str(error)) from None
    except (OSError, SyntaxError):
        raise LabelError(
            labels.source, image.name, f"{path} is not an image, or is damaged."
        ) from None


def turned(box: Box, orientation: int, size: tuple[int, int]) -> Box:
    """Move a box with its image of ``size``, as an EXIF orientation says.

    >>> turned(Box(10, 20, 30, 5, "cat"), 6, (100, 50))[:4]  # a quarter turn clockwise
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


def _scaled(box: Box, across: int, down: int) -> Box:
    return Box(box.x * across, box.y * down, box.width * across, box.height * down, *box[4:])
