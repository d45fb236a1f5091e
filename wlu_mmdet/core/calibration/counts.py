"""Estimate how many objects of each class there are, including those that the detector misses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ..bootstrap import prediction_inflation, ratio_error
from ..boxes import box_area
from ..labelled import LabelledBoxes
from ..scenes import Scenes, effective_count
from ..table import BoxTable, ImageSizes
from .ensemble import Ensemble, assign_folds, fit_ensemble
from .intervals import EXTRA_SAMPLES

_WEIGHT_PRIOR = 10  # objects' worth of evidence that a class's weights are those of all classes
_BOUND_PRIOR = 8  # weight decay, in images' worth of evidence
_TAILS = torch.tensor([0.05, 0.95])  # the network's quantiles; conformal ones give any other level
_SHARES = np.linspace(0, 1, 401)  # at which the quantiles of the residuals are stored
_LIKELY = 0.1  # an estimate below this, of an absent class, teaches nothing about the bounds


class Counter(NamedTuple):
    """estimate = a weighted sum of terms, which come from an image's detections of the class.

    The bounds are those of conformalised quantile regression (Romano et al., 2019).
    """

    weights: Tensor  # (C, terms)
    bounds: Ensemble  # predicts the low and the high of (true count - estimate) / scale
    residuals: Tensor  # (2, shares) quantiles of the held-out errors of the low and of the high
    objects: Tensor  # (C,) in the calibration
    scenes: Tensor  # (C,) the effective number of scenes that hold those
    total_errors: Tensor  # (C,) the standard error of the log of a total; NaN from too few scenes

    @classmethod
    def fit(cls, held_out: LabelledBoxes, final: BoxTable) -> "Counter":
        """Fit the weights, and the bounds to the errors of held-out scenes.

        Args:
            held_out: Detections with cross-validated probabilities.
            final: The same with the probabilities of the whole fit, which new images will get.
        """
        objects, scenes = held_out.objects[~held_out.objects.crowd], held_out.scenes
        truth = np.zeros((len(held_out), objects.labels.max() + 1))
        np.add.at(truth, (objects.images, objects.labels), 1)
        terms = _terms(held_out.boxes, held_out.sizes, truth.shape[1])
        repeats, totals = scenes.repeats(), truth.sum(axis=0)
        folds = assign_folds(scenes, scenes.sums(truth).sum(axis=1))
        estimates = np.zeros_like(truth)
        for rows in (folds.numpy() == fold for fold in folds.unique().tolist()):
            weights = _fit_weights(terms[~rows], truth[~rows], repeats)
            estimates[rows] = (terms[rows] * weights).sum(axis=2)

        found, true = (scenes.sums(each) for each in (estimates, truth))
        errors = np.hypot(ratio_error(true, found), 0.5 / totals.clip(min=1))
        fields = dict(
            weights=_fit_weights(_terms(final, held_out.sizes, len(totals)), truth, repeats),
            objects=totals,
            scenes=[effective_count(column) for column in true.T],
            total_errors=errors * [prediction_inflation(column) for column in true.T],
        )
        tensors: dict = {
            name: torch.tensor(each, dtype=torch.float32) for name, each in fields.items()
        }
        return cls(**tensors, **_fit_bounds(terms, estimates, truth, folds, repeats))

    def named(self, counts: np.ndarray, classes: Sequence[Any]) -> dict[Any, list]:
        """Return (C, 3) counts by class, for the classes that have objects in the calibration."""
        rows = np.where(np.isnan(counts), None, counts.round(3)).tolist()  # type: ignore
        return {
            classes[label]: rows[label] for label in np.flatnonzero(self.objects.numpy()).tolist()
        }

    def of_images(self, detections: BoxTable, sizes: ImageSizes, level: float) -> np.ndarray:
        """Return each image's (images, C, 3) estimate, low and high, given all its detections."""
        terms = _terms(detections, sizes, len(self.weights))
        estimates = (terms * self.weights.numpy()).sum(axis=2)
        # As for edges, the level is raised where the scenes are few.
        tail = max(1 - level * (1 + 1 / (float(self.scenes.max()) + EXTRA_SAMPLES)), 0) / 2
        step = int(tail * (len(_SHARES) - 1))
        cells = np.indices(estimates.shape).reshape(2, -1)
        bounds = self.bounds(*_bound_inputs(terms, estimates, *cells))
        errors = (bounds + self.residuals[[0, 1], [step, -1 - step]]).numpy()
        low, high = estimates + errors.T.reshape(2, *estimates.shape) * _scales(estimates)
        return _with_bounds(estimates, low * (estimates >= _LIKELY), high)

    def of_run(self, totals: np.ndarray, scenes: Scenes, level: float) -> np.ndarray:
        """Return the (C, 3) estimate, low and high, given the (C,) sums of a run's estimates.

        The calibration's own error adds to the run's, which is larger if the run has fewer scenes
        or objects. The bounds are NaN for a class that too few calibration scenes hold.
        """
        run_scenes = effective_count(np.bincount(scenes.ids))
        smaller = np.maximum(self.scenes.numpy() / run_scenes, self.objects.numpy() / (totals + 1))
        margins = ndtri(0.5 + level / 2) * self.total_errors.numpy() * np.sqrt(1 + smaller)
        # The errors are even on the scale of square roots, as those of counts are.
        low, high = (
            (totals + 1) * np.square((1 + sign * margins / 2).clip(0)) - 1 for sign in (-1, 1)
        )
        return _with_bounds(totals, np.floor(low), np.ceil(high))


def _terms(detections: BoxTable, sizes: ImageSizes, classes: int) -> np.ndarray:
    """Return (images, classes, terms). Doubtful and small boxes are signs of missed objects."""
    table = detections.numpy()
    table = table[table.labels < classes]
    p = table.probabilities.astype(float)
    is_small = box_area(table.bboxes * sizes.scales.numpy()[table.images]) < 32**2
    each = [p * p, p * (1 - p), np.sqrt(p) * (1 - p) ** 4, p * is_small, np.sqrt(p) * is_small]
    cells, count = table.images * classes + table.labels, len(sizes.scales) * classes
    sums = [np.bincount(cells, values, count) for values in each]
    # These two level off, as labels do where the rest of many objects is marked as a crowd.
    sums += [np.tanh((sums[0] + sums[1]) / many) for many in (1, 6)]
    return np.stack([*sums, np.ones(count)], axis=1).reshape(-1, classes, len(sums) + 1)


def _fit_weights(terms: np.ndarray, truth: np.ndarray, repeats: float) -> np.ndarray:
    """Fit each class's weights by Poisson regression, whose estimates add up to the true total."""
    is_known, count = truth.any(axis=0), terms.shape[2]
    as_one_class = terms[:, is_known].reshape(-1, 1, count), truth[:, is_known].reshape(-1, 1)
    shared = _poisson_weights(*as_one_class, np.ones(count), repeats)
    weights = _poisson_weights(terms, truth, shared, _WEIGHT_PRIOR * repeats)
    # The prior pulls the totals of common classes a little, which this undoes.
    totals = truth.sum(axis=0), (terms.sum(axis=0) * weights).sum(axis=1)
    return weights * np.divide(*(each + _WEIGHT_PRIOR * repeats for each in totals))[:, None]


def _poisson_weights(
    terms: np.ndarray, truth: np.ndarray, prior: np.ndarray, strength: float
) -> np.ndarray:
    """Return (C, terms) positive weights, by expectation-maximisation with a gamma prior."""
    weights, sums = np.broadcast_to(prior, terms.shape[1:]), terms.sum(axis=0)
    images, labels = np.nonzero(truth)  # only these have objects to explain
    terms, truth = terms[images, labels], truth[images, labels]
    for _ in range(50):
        parts, explained = terms * weights[labels], np.zeros_like(sums)
        np.add.at(explained, labels, parts * (truth / parts.sum(axis=1))[:, None])
        weights = (explained + strength) / (sums + strength / prior)
    return weights


def _fit_bounds(
    terms: np.ndarray, estimates: np.ndarray, truth: np.ndarray, folds: Tensor, repeats: float
) -> dict[str, Any]:
    """Return the ``bounds`` and ``residuals``. The high is calibrated on images with objects."""
    cells = np.nonzero((truth > 0) | (estimates >= _LIKELY))
    scales = torch.from_numpy(_scales(estimates[cells])).float()
    errors = torch.from_numpy((truth - estimates)[cells]).float() / scales

    def losses(bounds: Tensor, rows: Tensor) -> Tensor:
        over = errors[rows, None] - bounds
        return 5 * torch.maximum(_TAILS * over, (_TAILS - 1) * over).sum(dim=2) * scales[rows]

    inputs = (*_bound_inputs(terms, estimates, *cells), folds[cells[0]])
    members = fit_ensemble(*inputs, losses, outputs=2, prior=_BOUND_PRIOR * repeats)
    of_low, of_high = (errors[:, None] - members.held_out(*inputs)).numpy().T
    residuals = [np.quantile(each, _SHARES) for each in (of_low, of_high[truth[cells] > 0])]
    return dict(bounds=members.merged(), residuals=torch.from_numpy(np.stack(residuals)).float())


def _bound_inputs(
    terms: np.ndarray, estimates: np.ndarray, images: np.ndarray, labels: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return the network's inputs and categories for these pairs of an image and a class."""
    columns = [terms[images, labels, :5], estimates[images, labels], estimates.sum(axis=1)[images]]
    return torch.from_numpy(np.log(np.column_stack(columns) + 0.05)).float(), torch.tensor(labels)


def _scales(estimates: np.ndarray) -> np.ndarray:
    """Return the typical error. It grows faster than a Poisson count's, as misses come together."""
    return (estimates + 0.4) ** 0.75


def _with_bounds(estimates: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Stack estimates and bounds. Counts are whole, so rounding the bounds inwards loses none."""
    low, high = np.ceil(low - 1e-6).clip(min=0), np.floor(high + 1e-6)
    columns = [estimates, np.minimum(low, estimates), np.maximum(high, estimates)]
    return np.abs(np.stack(columns, axis=-1))  # without any -0.0
