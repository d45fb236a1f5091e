"""Draw detections, with a band along each edge for its uncertainty."""

import colorsys
from collections.abc import Sequence

import torch
from matplotlib import font_manager
from mmengine.structures import InstanceData
from PIL import Image, ImageDraw, ImageFont

_BAND_OPACITY = 110  # of 255: plain to see, and the object's edge shows through


def draw_detections(
    image: Image.Image, detections: InstanceData, class_names: Sequence[str], zoom: float = 1
) -> Image.Image:
    """Return an RGB copy of ``image``, enlarged by ``zoom``, with the detections on it.

    Each edge gets a band: its interval, or else one standard deviation on either side.
    If they have ``scores``, each gets a caption.
    """
    size = (max(round(image.width * zoom), 2), max(round(image.height * zoom), 2))
    picture = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture, "RGBA")
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), max(12, min(size) // 40))
    boxes = detections.bboxes * zoom
    stds = detections.get("edge_stds", torch.zeros_like(boxes)) * zoom
    bands = torch.stack([boxes - stds, boxes + stds], dim=2)  # (N, 4, 2)
    if "edge_intervals" in detections:
        bands = detections.edge_intervals * zoom

    rows = list(zip(boxes.tolist(), bands.tolist(), detections.labels.tolist(), strict=True))
    for (x1, y1, x2, y2), (left, top, right, bottom), label in reversed(rows):
        fill = (*_colour(label), _BAND_OPACITY)
        for low, high in (left, right):
            draw.rectangle((low, y1, high, y2), fill=fill)
        for low, high in (top, bottom):
            draw.rectangle((x1, low, x2, high), fill=fill)
        line = "white" if left[1] > left[0] else _colour(label)  # to be seen on its band
        draw.rectangle((x1, y1, x2, y2), outline=line, width=max(1, min(size) // 400))

    if "scores" not in detections:
        return picture
    # Captions go over all bands, and the best detection's over the others.
    for (box, band, label), score in zip(rows[::-1], detections.scores.tolist()[::-1], strict=True):
        caption = f"{class_names[label]} {score:.2f}"
        *_, width, height = draw.textbbox((0, 0), caption, font)
        x = max(0, min(box[0], picture.width - width - 4))
        y = max(0, band[1][0] - height - 3)
        draw.rectangle(
            (x, y, x + width + 4, y + height + 2),
            fill=(*(part // 2 for part in _colour(label)), 220),
        )
        draw.text((x + 2, y), caption, fill="white", font=font)
    return picture


def _colour(label: int) -> tuple[int, int, int]:
    """A saturated colour, which stands out on light and dark images. Near labels differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.08 + label * 0.382) % 1, 0.9, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def grid(rows: Sequence[Sequence[Image.Image]], gap: int = 6) -> Image.Image:
    """Lay rows of pictures out on white, in cells that fit the largest."""
    width = max(picture.width for row in rows for picture in row) + gap
    height = max(picture.height for row in rows for picture in row) + gap
    sheet = Image.new("RGB", (width * max(map(len, rows)) - gap, height * len(rows) - gap), "white")
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            sheet.paste(picture, (x * width, y * height))
    return sheet
