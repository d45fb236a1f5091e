"""Compare a calibrated model's intervals and probabilities with other methods', and test its fit.

Every method is fitted on the config's calibration images, and measured on its test images.
This needs `pip install mapie netcal scikit-learn`.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from mapie.regression import ConformalizedQuantileRegressor
from netcal.scaling import LogisticCalibration
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.isotonic import IsotonicRegression
from tqdm import trange

from wlu_mmdet.apis.fitting.command import MAX_IMAGES
from wlu_mmdet.apis.fitting.result import sample_images
from wlu_mmdet.apis.loading import load
from wlu_mmdet.core.boxes import edge_sizes
from wlu_mmdet.core.calibration.calibrator import Calibrator
from wlu_mmdet.core.calibration.examples import Examples
from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.core.quality import contains, interval_quality, probability_quality
from wlu_mmdet.engine.data import labelled_images
from wlu_mmdet.engine.inference import Network
from wlu_mmdet.engine.running import run_on_dataset

LEVEL = 0.9


def quantile_regression(fit: Examples, test: Examples) -> np.ndarray:
    """MAPIE's conformalised quantile regression on our features, by boosted trees, edge by edge."""

    def inputs(examples: Examples, edge: int) -> np.ndarray:
        own = examples.features
        columns = [own.boxes, own.measures[:, edge], examples.detections.labels[:, None]]
        return torch.cat(columns, dim=1).numpy()

    hits, ends = fit.hits[:, 0].numpy(), []
    errors = fit.residuals.numpy() / edge_sizes(fit.detections.bboxes.numpy())
    held_out = fit.detections.images.numpy() % 4 == 0
    for edge in range(4):
        trees = HistGradientBoostingRegressor(loss="quantile", max_depth=3, min_samples_leaf=40)
        model, known = ConformalizedQuantileRegressor(trees, LEVEL), inputs(fit, edge)
        model.fit(known[hits & ~held_out], errors[hits & ~held_out, edge])
        model.conformalize(known[hits & held_out], errors[hits & held_out, edge])
        ends.append(model.predict_interval(inputs(test, edge))[1][..., 0])
    boxes = test.detections.bboxes.numpy()[..., None]
    limits = test.labelled.sizes.limits[test.detections.images].numpy()[..., None]
    return (boxes + np.stack(ends, axis=1) * edge_sizes(boxes[..., 0])[..., None]).clip(0, limits)


def other_probabilities(fit: Examples, test: Examples) -> dict[str, np.ndarray]:
    def inputs(examples: Examples) -> np.ndarray:
        boxes = (
            examples.detections.bboxes / examples.labelled.sizes.limits[examples.detections.images]
        )
        places = [(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
        return torch.cat([examples.detections.scores[:, None], *places], dim=1).clamp(0, 1).numpy()

    counted = fit.counted.numpy() > 0
    known, hits, new = inputs(fit)[counted], fit.hits[:, 0].numpy()[counted], inputs(test)
    isotonic = IsotonicRegression(out_of_bounds="clip").fit(known[:, 0], hits)
    logistic = LogisticCalibration(detection=True).fit(known, hits.astype(int))
    return {"Isotonic": isotonic.predict(new[:, 0]), "netcal": logistic.transform(new)}


def worst_class_edge(detections: LabelledBoxes, fit: Examples) -> tuple[int, float, float]:
    """Return the number of classes with 200 calibration boxes, and their range of coverage."""
    own, objects = detections.match([0.5]).pairs()
    inside = contains(own.edge_intervals, objects.bboxes.clip(0, own.limits))
    common = np.flatnonzero(np.bincount(fit.detections.labels[fit.hits[:, 0]]) >= 200)
    shares = [inside[own.labels == label].mean(axis=0) for label in common] or [np.nan]
    return len(common), 100 * np.min(shares), 100 * np.max(shares)


def coverage_from(count: int, seed: int, pool: LabelledBoxes, test: LabelledBoxes) -> float:
    rows = np.sort(np.random.default_rng(seed).choice(len(pool), count, replace=False))
    calibrator = Calibrator().fit_labelled(pool.subset(rows))
    matches = test.with_boxes(calibrator.annotate_all(test.boxes, test.sizes)).match([0.5])
    return interval_quality(matches, calibrator.describe())["methods"]["ours"]["coverage"]["all"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    draws: dict = dict(nargs=2, type=int, action="append", metavar=("IMAGES", "TIMES"))
    parser.add_argument("--draw", **draws, default=[], help="also fit on random subsets")
    args = parser.parse_args()
    model = load(args.checkpoint, args.config)
    network, plan = Network(model), model.wlu_plan()
    images = labelled_images(model.cfg, "calib" if model.cfg.get("calib_dataloader") else "val")
    rows, _ = sample_images(len(images), MAX_IMAGES, images.ann_file)
    candidates = run_on_dataset(network, labelled_images(model.cfg, "test"), "Test images")
    uncalibrated = replace(plan, calibrator=None)
    pool = uncalibrated.finish(run_on_dataset(network, images, "Calibration images", rows))
    ours, test = plan.finish(candidates), uncalibrated.finish(candidates)

    def with_column(name: str, values: np.ndarray) -> LabelledBoxes:
        return test.with_boxes(test.boxes.replace(**{name: torch.from_numpy(values)}))

    fit, new = Examples.of(pool), Examples.of(test)
    theirs = with_column("edge_intervals", quantile_regression(fit, new))
    for source, detections in dict(ours=ours, MAPIE=theirs).items():
        quality = interval_quality(detections.match([0.5]), plan.calibrator.describe())
        for name in ("ours", "clipped") if detections is ours else ("ours",):
            each, title = quality["methods"][name], source if name == "ours" else name
            print(f"{title}: covers {each['coverage']['all']:.1%}, {each['interval_score']:.3f}")
    print("{} common classes' edges: {:.1f} to {:.1f}%".format(*worst_class_edge(ours, fit)))

    rivals = {k: with_column("probabilities", v) for k, v in other_probabilities(fit, new).items()}
    for name, detections in dict(ours=ours, **rivals).items():
        each = probability_quality(detections.match([0.5]))
        print(f"{name}: Brier score {each['brier']:.4f}, off by {100 * each['error']:.1f} points")

    for count, times in args.draw:
        seeds = trange(times, leave=False, disable=None)
        shares = 100 * np.array([coverage_from(count, s, pool, test) for s in seeds])
        low, high = np.percentile(shares, [5, 95])
        print(f"From {count} images: {shares.mean():.1f}%, nine in ten {low:.1f} to {high:.1f}")


if __name__ == "__main__":
    main()
