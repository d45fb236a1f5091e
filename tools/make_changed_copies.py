"""Write changed copies of labelled images, under random names, to check scenes and drift with."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

RNG = np.random.default_rng(0)
# All but the first cost YOLOX-nano a fifth of its recall on COCO photos, or more.
CHANGES: dict[str, Callable] = dict(
    frame=lambda x: x * RNG.uniform(0.9, 1.1) + RNG.normal(0, 6, x.shape),
    blur=lambda x: cv2.GaussianBlur(x, (0, 0), 2),
    motion=lambda x: cv2.blur(x, (9, 1)),
    noise=lambda x: x + RNG.normal(0, 19, x.shape),
    dark=lambda x: x * 0.15,
    haze=lambda x: x * 0.33 + 150,
    jpeg=lambda x: cv2.imdecode(cv2.imencode(".jpg", x, [cv2.IMWRITE_JPEG_QUALITY, 8])[1], 1),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="COCO labels")
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--change", choices=CHANGES, default="frame")
    parser.add_argument("--photos", type=int, default=150, help="how many of the last to take")
    parser.add_argument("--copies", type=int, default=1)
    args = parser.parse_args()
    labels, by_photo = json.loads(args.labels.read_bytes()), defaultdict(list)
    for annotation in labels["annotations"]:
        by_photo[annotation["image_id"]].append(annotation)
    (args.out / "images").mkdir(parents=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for photo in labels["images"][-args.photos :] * args.copies:
        images.append(dict(photo, id=len(images) + 1, file_name=f"{RNG.bytes(8).hex()}.png"))
        pixels = CHANGES[args.change](cv2.imread(str(args.images / photo["file_name"])))
        cv2.imwrite(
            str(args.out / "images" / images[-1]["file_name"]), pixels.clip(0, 255).astype("uint8")
        )
        for each in by_photo[photo["id"]]:
            annotations.append(dict(each, id=len(annotations) + 1, image_id=len(images)))
    content = dict(labels, images=images, annotations=annotations)
    (args.out / "labels.json").write_text(json.dumps(content))


if __name__ == "__main__":
    main()
