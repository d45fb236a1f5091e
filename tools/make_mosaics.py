"""Join labelled photos into large images, to measure what `--tile` loses against each photo alone.

It writes mosaics.json and photos.json, which hold the same objects. Gaps of random width lie
between the photos, so that no grid of tiles lines up with them.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="COCO labels")
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--side", type=int, default=6, help="photos in a row and in a column")
    parser.add_argument("--count", type=int, default=10, help="mosaics")
    args = parser.parse_args()
    labels, rng = json.loads(args.labels.read_bytes()), np.random.default_rng(0)
    photos, by_photo = labels["images"][: args.count * args.side**2], defaultdict(list)
    for annotation in labels["annotations"]:
        by_photo[annotation["image_id"]].append(annotation)
    cell = max(max(photo["width"], photo["height"]) for photo in photos)
    (args.out / "mosaics").mkdir(parents=True)

    images, annotations = [], []
    for number in range(args.count):
        xs, ys = np.arange(args.side) * cell + rng.integers(cell // 8, size=(2, args.side)).cumsum(
            1
        )
        canvas = np.full((ys[-1] + cell, xs[-1] + cell, 3), 114, np.uint8)
        for place, photo in enumerate(photos[number :: args.count]):
            x, y = int(xs[place % args.side]), int(ys[place // args.side])
            pixels = cv2.imread(str(args.images / photo["file_name"]))
            canvas[y : y + photo["height"], x : x + photo["width"]] = pixels
            for each in by_photo[photo["id"]]:
                box = np.add(each["bbox"], [x, y, 0, 0]).tolist()
                annotations.append(dict(each, image_id=number, bbox=box))
        name = f"{rng.bytes(4).hex()}.jpg"
        cv2.imwrite(str(args.out / "mosaics" / name), canvas, [cv2.IMWRITE_JPEG_QUALITY, 98])
        images.append(dict(id=number, file_name=name, width=canvas.shape[1], height=len(canvas)))
    alone = [each for photo in photos for each in by_photo[photo["id"]]]
    for name, parts in dict(mosaics=(images, annotations), photos=(photos, alone)).items():
        content = dict(labels, images=parts[0], annotations=parts[1])
        (args.out / f"{name}.json").write_text(json.dumps(content))


if __name__ == "__main__":
    main()
