"""Count the real faults among the suspect labels, given labels that people have checked since.

A label is a fault if no checked box overlaps it by an IoU of 0.5. A missing object is real if it
overlaps a checked box that no label does.
"""

import argparse

import numpy as np

from wlu_mmdet.core.boxes import box_iou
from wlu_mmdet.core.suspects import find_suspects
from wlu_mmdet.core.table import BoxTable
from wlu_mmdet.datasets.results import read_results


def overlapping(table: BoxTable, image: int, box: object) -> np.ndarray:
    boxes = table.bboxes[table.images == image]
    return boxes[box_iou(np.array(box, float), boxes) >= 0.5]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("results", "labels", "checked"):
        parser.add_argument(name)
    args = parser.parse_args()
    labelled = read_results(args.results, args.labels).labelled
    checked = read_results(args.results, args.checked).labelled.objects

    def is_missing(image: int, box: object) -> bool:
        objects = overlapping(checked, image, box)
        return any(not len(overlapping(labelled.objects, image, each)) for each in objects)

    suspects = find_suspects(
        labelled.boxes.numpy(), labelled.objects, labelled.sizes.limits.numpy()
    )
    ours = [
        not len(overlapping(checked, each.image, each.box))
        if each.box
        else is_missing(each.image, each.suggested_box)
        for each in suspects
    ]
    matches = labelled.match([0.5])
    unmatched = matches.detections[matches.matched[0] < 0][:100]
    plain = list(map(is_missing, unmatched.images, unmatched.bboxes))
    missing = sum(real for real, each in zip(ours, suspects, strict=True) if not each.box)
    print(f"Real faults in the top 100: {sum(ours[:100])}; by plain scores, {sum(plain)}.")
    print(f"Of all {len(ours)} suspects, {sum(ours)} are real, with {missing} missing objects.")


if __name__ == "__main__":
    main()
