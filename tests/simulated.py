"""A simulated detector, whose misses and errors are known, as COCO files."""

import json

import numpy as np

SIZE = (640, 480)


def footage(scenes, frames=1, seed=0, name="{scene:03}/{frame:04}.jpg", recall=0.8, **options):
    """Return COCO labels and results. A scene's objects drift, and keep their errors and scores.

    `speed` is in pixels a frame, `spread` is how much the size of errors differs between scenes,
    and `bias` moves every right edge by that share of the width.
    """
    rng = np.random.default_rng(seed)
    speed, spread, bias = (options.get(key, 0) for key in ("speed", "spread", "bias"))
    images, annotations, results = [], [], []
    for scene in range(scenes):
        count, noise = 1 + rng.poisson(4), 0.04 * np.exp(spread * rng.normal())
        boxes = np.hstack([rng.uniform(20, 330, (count, 2)), rng.uniform(30, 110, (count, 2))])
        classes, errors = 1 + (rng.random(count) < 0.25), rng.normal(0, noise, (count, 4))
        scores = np.where(rng.random(count) < recall, rng.beta(4, 2, count), 0)
        for frame in range(frames):
            image_id, boxes = len(images) + 1, boxes + np.array([speed, 0, 0, 0])
            file = name.format(scene=scene, frame=frame, number=image_id, hash=rng.bytes(8).hex())
            images.append(dict(id=image_id, file_name=file, width=SIZE[0], height=SIZE[1]))
            jitter = errors + rng.normal(0, 0.005, (count, 4)) + [0, 0, bias, 0]
            found = boxes + jitter * np.tile(boxes[:, 2:], 2)
            for box, seen, label, score in zip(boxes, found, classes.tolist(), scores, strict=True):
                ids = dict(image_id=image_id, category_id=label)
                annotations.append(dict(ids, id=len(annotations) + 1, bbox=box.tolist()))
                results += [dict(ids, bbox=seen.tolist(), score=score)] if score else []
            for _ in range(rng.poisson(2)):
                box, label = [*rng.uniform(0, 380, 2), *rng.uniform(20, 90, 2)], rng.integers(1, 3)
                ids = dict(image_id=image_id, category_id=int(label))
                results.append(dict(ids, bbox=box, score=rng.beta(1.5, 5)))
    categories = [dict(id=1, name="car"), dict(id=2, name="van")]
    return dict(images=images, annotations=annotations, categories=categories), results


def write(folder, stem, *args, **options):
    """Write `footage`, and return the paths of the results and the labels, as text."""
    labels, results = footage(*args, **options)
    files = folder / f"{stem}_results.json", folder / f"{stem}.json"
    for file, content in zip(files, (results, labels), strict=True):
        file.write_text(json.dumps(content))
    return [str(file) for file in files]
