"""The detections that a calibration is fitted to, with their targets and folds."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..boxes import outwards
from ..labelled import LabelledBoxes
from ..scenes import Scenes
from ..table import BoxTable
from .ensemble import Ensemble, assign_folds, fit_ensemble
from .features import Features, features_of
from .learnt import SHIFT_UNIT, measure_inputs, shifted

_SHIFT_PRIOR = 60.0  # weight decay, in boxes' worth of evidence


@dataclass(frozen=True)
class Examples:
    """N detections, sorted by image and then by the detector's score, with their targets."""

    labelled: LabelledBoxes
    given: BoxTable  # the detections as the detector gave them
    features: Features  # of those
    hits: Tensor  # (N, 10) whether each is a true positive, at COCO's IoU thresholds
    counted: Tensor  # (N,) false for a detection on a crowd, which is neither true nor false
    residuals: Tensor  # (N, 4) ground-truth edges minus detected edges, for true positives
    shifter: Ensemble | None = None  # the network whose held-out shifts moved the boxes

    @classmethod
    def of(cls, labelled: LabelledBoxes) -> "Examples":
        """Match detections to their ground truth, and return them with features and targets."""
        chunks = [features_of(part, labelled.sizes) for part in labelled.boxes.chunks()]
        features = Features(*map(torch.cat, zip(*chunks, strict=True)))
        examples = cls(labelled, labelled.boxes, features, **_targets(labelled))
        if not examples.hits.any():
            raise ValueError("No detection matches an object. Do the labels fit this detector?")
        return examples

    @property
    def detections(self) -> BoxTable:
        """The table of boxes."""
        return self.labelled.boxes

    @property
    def scenes(self) -> Scenes:
        """The scene of each image."""
        return self.labelled.scenes

    def rematched(self, detections: BoxTable) -> "Examples":
        """Return the examples for the same rows, with other boxes or scores."""
        labelled = self.labelled.with_boxes(detections)
        return replace(self, labelled=labelled, **_targets(labelled))

    def scene_sizes(self) -> np.ndarray:
        """Return the number of true positives in each scene."""
        return self.scenes.sizes(self.detections.images[self.hits[:, 0]])

    def folds(self) -> Tensor:
        """Return each detection's fold. The folds have similar numbers of true positives."""
        return assign_folds(self.scenes, self.scene_sizes())[self.detections.images]

    def corrected(self) -> "Examples":
        """Learn to shift each edge towards the ground truth. Return the held-out results."""
        is_true, detections = self.hits[:, 0], self.detections
        folds = self.folds().repeat_interleave(4)
        inputs, categories = measure_inputs(self.features, detections.labels, 4)
        targets = (outwards(self.residuals) / self.features.sizes[:, :4])[is_true].flatten()
        # Boxes with high scores matter most to mAP. The scale of the loss is the same for all
        # detectors, so that the prior is equally strong.
        weights = detections.scores[is_true].repeat_interleave(4) + 1e-3
        weights = weights / weights.mean() / (targets.abs().mean() + 1e-6)

        def losses(shifts: Tensor, rows: Tensor) -> Tensor:
            return (shifts[..., 0] * SHIFT_UNIT - targets[rows]).abs() * weights[rows]

        rows = is_true.repeat_interleave(4)
        training = (inputs[rows], categories[rows], folds[rows])
        members = fit_ensemble(
            *training, losses, outputs=1, prior=_SHIFT_PRIOR * self.scenes.repeats()
        )
        shifts = members.held_out(inputs, categories, folds)
        moved = shifted(detections, shifts, self.labelled.sizes)
        return replace(self.rematched(moved), shifter=members.merged())


def _targets(labelled: LabelledBoxes) -> dict:
    matches, count = labelled.match(), len(labelled.boxes)
    hits, counted = np.zeros((count, len(matches.matched)), bool), np.zeros(count, bool)
    hits[matches.detections.rows] = matches.matched.T >= 0
    counted[matches.detections.rows] = ~matches.ignored[0]
    true, objects = matches.pairs()
    residuals = np.zeros((count, 4), np.float32)
    residuals[true.rows] = objects.bboxes.clip(0, true.limits) - true.bboxes
    arrays = dict(hits=hits, counted=counted, residuals=residuals)
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
