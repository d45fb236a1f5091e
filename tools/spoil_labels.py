"""Spoil one label in a fifth of the images, and see how well those images are found.

cleanlab's ObjectLab gets the same detections, and the best of its thresholds for these very faults.
This needs `pip install cleanlab`.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from cleanlab.object_detection import rank
from sklearn.metrics import average_precision_score

from wlu_mmdet.apis.evaluate.detections import of_checkpoint
from wlu_mmdet.apis.inputs import Inputs
from wlu_mmdet.core.boxes import edge_sizes
from wlu_mmdet.core.suspects import KINDS, find_suspects
from wlu_mmdet.core.table import BoxTable


def spoil(
    objects: BoxTable, limits: np.ndarray, size: float, seed: int
) -> tuple[BoxTable, np.ndarray]:
    """Return the spoilt labels, and each image's kind of fault, or -1."""
    rng, objects = np.random.default_rng(seed), objects[~objects.crowd]
    kinds, rows = np.full(len(limits), -1), list(range(len(objects.labels)))
    eligible = edge_sizes(objects.bboxes)[:, :2].prod(axis=1) > size**2
    labelled, names = np.unique(objects.images[eligible]), set(objects.labels.tolist())
    spoilt = objects[np.tile(rows, 2)]  # the second half is for boxes that are added
    for turn, image in enumerate(rng.choice(labelled, len(limits) // 5, replace=False)):
        row = rng.choice(np.flatnonzero(eligible & (objects.images == image)))
        box, kinds[image] = spoilt.bboxes[row], turn % len(KINDS)
        sides, added = box[2:] - box[:2], row + len(objects.labels)
        match KINDS[kinds[image]]:
            case "misplaced_edge":  # by 20 to 40% of the size, and inwards if outwards is no image
                edge = rng.integers(4)
                move = rng.choice([-1, 1]) * rng.uniform(0.2, 0.4) * sides[edge % 2]
                box[edge] += move if 0 <= box[edge] + move <= limits[image, edge] else -move
            case "wrong_class":
                spoilt.labels[row] = rng.choice(sorted(names - {objects.labels[row]}))
            case "box_on_nothing":
                corner = rng.random(2) * (limits[image, :2] - sides)
                spoilt.bboxes[added] = [*corner, *corner + sides]
                rows.append(added)
            case "missing_object":
                rows.remove(row)
    return spoilt[np.array(rows)], kinds


def objectlab(
    detections: BoxTable, objects: BoxTable, count: int, classes: int
) -> list[np.ndarray]:
    """Return how suspect each image is, under each pair of thresholds."""
    boxes = np.column_stack([detections.bboxes, detections.scores])
    labels, predictions = [], []
    for image in range(count):
        own = objects[objects.images == image]
        labels.append(dict(bboxes=own.bboxes, labels=own.labels))
        seen = (detections.images == image) & (detections.scores > 0.05)
        predictions.append([boxes[seen & (detections.labels == c)] for c in range(classes)])
    shared = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)
    results = []
    for low, high in itertools.product((0.1, 0.3, 0.5), (0.3, 0.5, 0.7, 0.8, 0.95)):
        upper = dict(high_probability_threshold=high, auxiliary_inputs=shared)
        kinds = (
            rank.compute_overlooked_box_scores(**upper),
            rank.compute_swap_box_scores(**upper),
            rank.compute_badloc_box_scores(low_probability_threshold=low, auxiliary_inputs=shared),
        )
        results.append(1 - np.prod([rank.pool_box_scores_per_image(k) for k in kinds], axis=0))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("labels", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--min-size", type=float, default=32, help="of a spoilt label, in pixels")
    args = parser.parse_args()
    subject = of_checkpoint(Inputs(args.model, args.labels))
    outputs = subject.detect()
    detections = outputs.boxes.numpy()

    limits, ours, theirs = outputs.sizes.limits.numpy(), [], []
    for seed in range(args.seeds):
        objects, kinds = spoil(outputs.objects, limits, args.min_size, seed)
        whole = BoxTable.cat([objects, outputs.objects[outputs.objects.crowd]])
        scores = np.zeros(len(limits))
        for suspect in find_suspects(detections, whole, limits)[::-1]:
            scores[suspect.image] = suspect.score
        subsets = [kinds > -2, *(np.isin(kinds, (-1, kind)) for kind in range(len(KINDS)))]
        ours.append([average_precision_score(kinds[s] >= 0, scores[s]) for s in subsets])
        tried = objectlab(detections, objects, len(limits), len(subject.classes))
        theirs.append([average_precision_score(kinds >= 0, each) for each in tried])
    print("Average precision over images. Chance is 0.2 for all, and 0.06 for one kind.")
    for name, value in zip(("All", *KINDS), np.mean(ours, axis=0), strict=True):
        print(f"{name}: {value:.3f}")
    print(f"ObjectLab: {np.mean(theirs, axis=0).max():.3f}")


if __name__ == "__main__":
    main()
