"""Generate scenes of coloured tiles, for which the uncertainty of every edge is known.

A tile is blurred horizontally, vertically, in both directions or in neither. The ground truth of
an edge gets Gaussian noise with the same standard deviation as the blur.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import ndtr

CLASSES = ("warm", "cool")
IMAGE_SIZE = 128

_COLOURS = np.array([[215, 85, 65], [65, 125, 215]])
_SHARP, _BLURRED = 0.4, 4.0  # standard deviations in pixels, of the blur and of the label noise
_TILE_SIZES = (24, 46)


def write_scenes(folder: Path, split: str, count: int, seed: int) -> Path:
    """Write ``count`` images to ``folder/split/`` and return the path of their COCO file.

    Every annotation has the extra key ``blurred``: four booleans, for x1, y1, x2 and y2.
    """
    rng = np.random.default_rng(seed)
    (folder / split).mkdir(parents=True, exist_ok=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(1, count + 1):
        pixels, tiles = _scene(rng)
        name = f"{split}/{image_id:04d}.png"
        Image.fromarray(pixels).save(folder / name, compress_level=1)
        images.append(dict(id=image_id, file_name=name, width=IMAGE_SIZE, height=IMAGE_SIZE))
        for tile in tiles:
            annotations.append(dict(tile, id=len(annotations) + 1, image_id=image_id))

    categories = [dict(id=i + 1, name=name) for i, name in enumerate(CLASSES)]
    path = folder / f"{split}.json"
    path.write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))
    return path


def _scene(rng: np.random.Generator) -> tuple[np.ndarray, list[dict]]:
    """Return an RGB image with a tile in two to four of its quarters, and their annotations."""
    canvas = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), rng.uniform(25, 70))
    pixel_centres = np.arange(IMAGE_SIZE)[:, None] + 0.5
    half = IMAGE_SIZE / 2
    tiles = []
    for quarter in rng.permutation(4)[: rng.integers(2, 5)]:
        size = rng.uniform(*_TILE_SIZES, size=2)
        start = half * np.array(divmod(quarter, 2)) + rng.uniform(8, half - 8 - size)
        blurred = rng.random(2) < 0.5
        blur = np.where(blurred, _BLURRED, _SHARP)
        label = int(rng.integers(len(CLASSES)))

        # (pixels, 2): the tile's opacity in each column and each row
        opacity = ndtr((pixel_centres - start) / blur) * ndtr((start + size - pixel_centres) / blur)
        colour = _COLOURS[label] + rng.uniform(-25, 25, size=3)
        canvas += np.outer(opacity[:, 1], opacity[:, 0])[..., None] * (colour - canvas)

        low, high = rng.normal([start, start + size], blur).clip(0, IMAGE_SIZE)
        width, height = high - low
        tiles.append(
            dict(
                category_id=label + 1,
                bbox=[*low, width, height],
                area=width * height,
                iscrowd=0,
                blurred=np.tile(blurred, 2).tolist(),
            )
        )
    noisy = canvas + rng.normal(0, 3, canvas.shape)
    return noisy.clip(0, 255).astype(np.uint8), tiles
