"""Draw detections, with an error bar at the middle of each edge."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..core.boxes import box_area, intersection_area
from .fonts import font_at, legible

_MAX_CAPTIONS = 100
_CROP_SIDE = 360
_MIN_BARRED = 20  # line widths; error bars would hide a smaller box


def draw_detections(
    image: Image.Image, detections: Any, class_names: Sequence[str], zoom: float = 1
) -> Image.Image:
    """Draw boxes, error bars and captions on a copy of an image.

    An error bar spans the edge's interval or, without intervals, ± one standard deviation. A box
    that its bars would hide gets none.
    Detections with ``scores`` get a caption where there is room for one. It shows the
    probability, or else the score.

    Args:
        image: The image that the detections belong to.
        detections: An ``InstanceData`` or a ``BoxTable`` of CPU tensors, best first.
        class_names: The name of each label.
        zoom: The factor by which the image is enlarged before drawing.

    Returns:
        A new RGB image.
    """
    size = (max(round(image.width * zoom), 2), max(round(image.height * zoom), 2))
    picture = image.convert("RGB")
    if size != image.size:
        picture = picture.resize(size, Image.Resampling.BILINEAR)
    draw, line_width = ImageDraw.Draw(picture), max(1, round(max(size) / 1000))
    boxes, labels = detections.bboxes.numpy() * zoom, detections.labels.tolist()
    for box, label in zip(boxes.tolist()[::-1], labels[::-1], strict=True):
        # A small box gets a thin line around it, so that its object stays visible.
        width = int(np.clip(min(_sides(box)) // 30, 1, 2 * line_width))
        margin = width * (min(_sides(box)) < _MIN_BARRED * line_width)
        draw.rectangle(
            np.add(box, [-margin, -margin, margin, margin]).tolist(), None, _colour(label), width
        )
    if getattr(detections, "edge_intervals", None) is not None:
        _draw_bars(draw, boxes, detections.edge_intervals.numpy() * zoom, line_width)
    elif getattr(detections, "edge_stds", None) is not None:
        ends = boxes[..., None] + detections.edge_stds.numpy()[..., None] * [-zoom, zoom]
        _draw_bars(draw, boxes, ends, line_width)
    if getattr(detections, "scores", None) is not None:
        names = [class_names[label] for label in labels]
        shown = getattr(detections, "probabilities", None)
        shown = detections.scores if shown is None else shown
        _draw_captions(
            picture,
            boxes + np.array([-2, -2, 2, 2]),
            names,
            shown.tolist(),
            labels,
            12 * line_width,
        )
    return picture


def _sides(box: Sequence[float]) -> tuple[float, float]:
    return box[2] - box[0], box[3] - box[1]


def _draw_bars(draw: ImageDraw.ImageDraw, boxes: np.ndarray, ends: np.ndarray, width: int) -> None:
    """Draw (N, 4, 2) error bars in white with a black shadow, which shows on any background."""
    lines = []
    for box, intervals in zip(boxes.tolist(), ends.tolist(), strict=True):
        if min(_sides(box)) < _MIN_BARRED * width:
            continue
        for edge, (low, high) in enumerate(intervals):
            across = 1 - edge % 2
            middle = (box[across] + box[across + 2]) / 2
            cap = min(_sides(box)[across] / 10, 3 * width)
            strokes = [[(low, middle), (high, middle)]]
            strokes += [[(end, middle - cap), (end, middle + cap)] for end in (low, high)]
            lines += [[point[:: 1 if across else -1] for point in stroke] for stroke in strokes]
    for line in lines:
        draw.line([(x + width, y + width) for x, y in line], "black", width)
    for line in lines:
        draw.line(line, "white", width)


def _draw_captions(
    picture: Image.Image,
    boxes: np.ndarray,
    names: Sequence[str],
    scores: Sequence[float],
    labels: Sequence[int],
    font_size: int,
) -> None:
    """Caption the best box of each class, and other boxes if the caption hides no box or text."""
    draw, occupied, captioned_labels = ImageDraw.Draw(picture), boxes, set()
    for row, (x1, y1, x2, y2) in enumerate(boxes[:_MAX_CAPTIONS].tolist()):
        name, file = legible(" ".join(names[row].split()))
        text, font = f"{name} {scores[row]:.2f}", font_at(file, font_size)
        size = np.array([font.getlength(text) + 4, font_size * 1.25])
        starts = [(x, y) for y in (y1 - size[1], y2, y1, y2 - size[1]) for x in (x1, x2 - size[0])]
        corners = np.clip(starts, 0, np.maximum(picture.size - size, 0))
        places = np.hstack([corners, corners + size])
        # A caption may cover up to 3% of a box, so it can lie inside a large box.
        covers = intersection_area(places[:, None], occupied) / box_area(occupied).clip(min=1)
        worst = covers.max(axis=1).clip(min=0.03)
        if worst.min() > 0.03 and labels[row] in captioned_labels:
            continue
        place = places[worst.argmin()]
        captioned_labels.add(labels[row])
        occupied = np.vstack([occupied, place])
        draw.rectangle(place.tolist(), fill=tuple(part // 2 for part in _colour(labels[row])))
        draw.text((place[0] + 2, place[1] + size[1] / 2), text, "white", font, anchor="lm")


def draw_suspect(
    pixels: np.ndarray, label: Sequence[float] | None, suggestion: Sequence[float] | None
) -> Image.Image:
    """Return a square RGB crop of a BGR image, with the label red and the suggested box green."""
    boxes = {"#f22": label, "#1d3": None if suggestion == label else suggestion}
    corners = np.reshape([box for box in boxes.values() if box], (-1, 2))
    side = max(1.5 * np.ptp(corners, axis=0).max(), 48)
    start = (corners.min(axis=0) + corners.max(axis=0) - side) / 2
    zoom, image = _CROP_SIDE / side, Image.fromarray(pixels[..., ::-1].astype(np.uint8))
    crop = image.crop((*start, *(start + side))).resize((_CROP_SIDE, _CROP_SIDE))
    for width, (colour, box) in zip((4, 2), boxes.items(), strict=True):
        if box:
            place = (np.subtract(box, np.tile(start, 2)) * zoom).tolist()
            ImageDraw.Draw(crop).rectangle(place, outline=colour, width=width)
    return crop


def _colour(label: int) -> tuple[int, int, int]:
    """Return a saturated RGB colour for a label. Consecutive labels get very different hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.08 + label * 0.382) % 1, 0.9, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def grid(rows: Sequence[Sequence[Image.Image]], gap: int = 6) -> Image.Image:
    """Return one image with the pictures in a grid on white. Every cell fits the largest one."""
    width = max(picture.width for row in rows for picture in row) + gap
    height = max(picture.height for row in rows for picture in row) + gap
    sheet = Image.new("RGB", (width * max(map(len, rows)) - gap, height * len(rows) - gap), "white")
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            sheet.paste(picture, (x * width, y * height))
    return sheet
