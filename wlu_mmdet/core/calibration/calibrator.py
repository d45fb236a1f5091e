"""``Calibrator``: probabilities and intervals for the boxes of any detector."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..boxes import Array, box_area
from ..coverage import Coverage
from ..files import replacing
from ..labelled import LabelledBoxes
from ..table import BoxTable, ImageSizes
from ..user_boxes import as_array, table_from
from .fit import Examples, Ranking, fit_intervals, fit_ranker
from .learnt import LearntCalibration
from .linear import LinearCalibration
from .selection import StepSelector

FORMAT_VERSION = 3
_OTHER_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # for reliability plots
_MIN_RECALL = 0.05  # boxes that have nothing to do with the labels match about 2% of them by chance


class Calibrator:
    """Gives each detection a probability, and an interval for each edge, its width and its height.

    The method is cross-conformal prediction (Vovk, 2015) with learnt scales. Of the detections that
    match an object at IoU 0.5, a share ``level`` have a given ground-truth edge inside its
    interval, on images like those of :meth:`fit`. It needs neither MMDetection nor the images.

    Args:
        level: The coverage of the intervals. A call can ask for another, without a new fit.
        joint: Make the level hold for all four edges of a box at once.
        rescore: Also learn a new score, and use it if it raises mAP on the given images.

    Attributes:
        coverage: ``level`` and ``joint``.
        notes: What :meth:`fit` found, as sentences.
        settings: What it was fitted for, as JSON data. ``labels`` lists the labels that a call
            takes, and ``classes`` their names, if those are known. A checkpoint's calibrator works
            only inside its detector, and has the keys that ``record_upgrade`` describes instead.
    """

    def __init__(self, level: float = 0.9, joint: bool = False, rescore: bool = False) -> None:
        self.coverage, self.rescore = Coverage(level, joint), rescore
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self._model: LearntCalibration | LinearCalibration | None = None

    @property
    def model(self) -> LearntCalibration | LinearCalibration:
        """The fitted networks and residuals."""
        if self._model is None:
            raise RuntimeError("This Calibrator is not fitted. Call fit, or use Calibrator.load.")
        return self._model

    def fit(
        self,
        detections: Sequence[Mapping[str, Array]],
        targets: Sequence[Mapping[str, Array]],
        sizes: Sequence[Sequence[float]],
    ) -> "Calibrator":
        """Fit to labelled images that the detector was not trained on. About 100 are enough.

        Values may be tensors, arrays or lists. Boxes are (x1, y1, x2, y2) in pixels. Labels are
        integers or names.

        Args:
            detections: For each image, ``boxes`` (N, 4), ``scores`` (N,) and ``labels`` (N,).
            targets: For each image, the ground-truth ``boxes`` (G, 4) and ``labels`` (G,), and
                optionally ``iscrowd`` (G,).
            sizes: The width and height of each image.

        Returns:
            This calibrator.
        """
        if not len(detections) == len(targets) == len(sizes) > 0:
            raise ValueError("detections, targets and sizes must have one entry for each image.")
        if not all("scores" in each for each in detections):
            raise ValueError("Each detection needs `scores`. Do the targets come first?")
        seen = (
            label for each in [*detections, *targets] for label in as_array(each["labels"]).tolist()
        )
        settings = dict(labels=list(dict.fromkeys(seen)))
        flags = [each.get("iscrowd", [0] * len(each["labels"])) for each in targets]
        crowd = np.concatenate(list(map(as_array, flags))).astype(bool)
        objects = table_from(targets, sizes, settings)
        objects = objects.replace(scores=None, crowd=crowd, areas=box_area(objects.bboxes))
        boxes = table_from(detections, sizes, settings).map(torch.from_numpy)
        self.fit_labelled(LabelledBoxes(boxes, ImageSizes.assumed(sizes), objects))
        self.settings = settings  # only now, so that a fit that fails changes nothing
        return self

    def __call__(
        self,
        boxes: Array,
        scores: Array,
        labels: Array,
        size: Sequence[float],
        level: float | None = None,
        joint: bool | None = None,
    ) -> BoxTable:
        """Annotate the detections of one image.

        Give all of them, with the thresholds that :meth:`fit` saw, and filter afterwards: a
        detection's neighbours are among its features.

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in pixels.
            scores: (N,) in 0..1.
            labels: (N,) as in :meth:`fit`. After ``wlu calibrate`` or ``wlu upgrade`` on a results
                file, they are its category ids, or the class names.
            size: The width and height of the image.
            level: Another coverage than the calibrator's.
            joint: Likewise.

        Returns:
            A table of tensors, in the order of the input: ``bboxes`` (N, 4), clipped to the image;
            ``scores`` (N,), the learnt ones if there are any; ``probabilities`` (N,);
            ``edge_intervals`` (N, 4, 2); and ``size_intervals`` (N, 2, 2). ``labels`` is the
            input as an array.
        """
        calibrator = self.with_coverage(level=level, joint=joint)
        if "labels" not in self.settings:
            raise ValueError("This calibrator belongs to a checkpoint. Use Predictor with that.")
        image = dict(boxes=boxes, scores=scores, labels=labels)
        table = table_from([image], [size], self.settings).map(torch.from_numpy)
        table = calibrator.annotate_all(
            table.replace(rows=table.indices()), ImageSizes.assumed([size])
        )
        return table[table.rows.argsort()].replace(labels=as_array(labels), rows=None)

    def save(self, path: str | Path) -> None:
        """Write a safetensors file, with the settings as JSON in its metadata."""
        metadata = dict(format_version=str(FORMAT_VERSION), settings=self._settings_json())
        tensors = {name: value.contiguous().clone() for name, value in self.model.tensors().items()}
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(save(tensors, metadata))

    @classmethod
    def load(cls, path: str | Path) -> "Calibrator":
        """Return the calibrator in a file of :meth:`save`, ``wlu calibrate`` or ``wlu upgrade``."""
        if not Path(path).is_file():
            raise FileNotFoundError(f"{path} is not a file. Name a calibration.safetensors.")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return cls._restore(int(metadata["format_version"]), tensors, metadata["settings"])
        except (SafetensorError, KeyError):
            raise ValueError(f"{path} is not a calibration.safetensors, or is damaged.") from None

    # The rest is the interface that the plugin's own detectors and commands use.

    def fit_labelled(self, labelled: LabelledBoxes) -> "Calibrator":
        """Fit to a table of final detections and their ground truth. Return this calibrator."""
        labelled = labelled.with_boxes(_clipped(labelled.boxes, labelled.sizes).sorted())
        labelled.refuse_pre_labels()
        matches = labelled.match([0.5])
        detectable = matches.counted & np.isin(labelled.objects.labels, matches.detections.labels)
        if (found := int((matches.matched >= 0).sum())) < _MIN_RECALL * detectable.sum():
            raise ValueError(
                f"Only {found:,} of {detectable.sum():,} objects match a detection. Are the labels "
                "of other images, or the boxes in another format?"
            )
        if not self.rescore:
            return self.fit_ranking(fit_ranker(Examples.of(labelled)))
        selector, options = StepSelector(labelled), {"the same boxes": labelled}  # none to choose
        _, ranking = selector.choose_learnt_score(options, labelled.boxes.scores)
        return self.fit_ranking(ranking, selector.notes)

    def fit_ranking(self, ranking: Ranking, notes: Sequence[str] = ()) -> "Calibrator":
        """Complete a fit whose first stage is done. Return this calibrator."""
        model, standard_error = fit_intervals(ranking, self.coverage)
        boxes, images = len(model.errors), int(model.images)
        # The k-th smallest of n residuals covers k / (n + 1) of new ones. The rank counts from 0.
        expected = (self.coverage.rank(boxes, images) + 1) / (boxes + 1)
        low, high = max(expected - 2 * standard_error, 0), min(expected + 2 * standard_error, 1)
        self._model, self.notes = model, list(notes)
        self.notes.append(
            f"The intervals were fitted to {boxes:,} true positives in {images:,} images. "
            f"On similar data, expect a coverage of {low:.1%} to {high:.1%}."
        )
        return self

    def with_coverage(self, **coverage: Any) -> "Calibrator":
        """Return a copy with another ``level`` or ``joint``. A value of None changes nothing."""
        other = copy.copy(self)
        other.coverage = replace(
            self.coverage, **{k: v for k, v in coverage.items() if v is not None}
        )
        other.model.quantiles(other.coverage)  # raises if the fit had too few boxes for this level
        return other

    def annotate(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Return a batch's sorted and clipped detections with all that the calibrator adds."""
        return self.model.annotate(detections, sizes, self.coverage)

    def annotate_all(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Like :meth:`annotate`, for any number of detections in any order."""
        chunks = _clipped(detections, sizes).sorted().chunks()
        return BoxTable.cat([self.annotate(chunk, sizes) for chunk in chunks])

    def describe(self) -> dict[str, Any]:
        """Return ``level``, ``joint``, and ``relative_widths``.

        The last pairs several levels with each edge's width there, over its width at ``level``.
        """
        quantiles, widths = self.model.quantiles(self.coverage), []
        for level in sorted({*_OTHER_LEVELS, self.coverage.level}):
            if (other := replace(self.coverage, level=level)).boxes_needed <= len(
                self.model.errors
            ):
                widths.append((level, (self.model.quantiles(other) / quantiles)[:4].tolist()))
        return dict(vars(self.coverage), relative_widths=widths)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the same content as :meth:`save`, as tensors that a checkpoint can embed."""
        text = torch.tensor(list(self._settings_json().encode()), dtype=torch.uint8)
        version = torch.tensor(FORMAT_VERSION)
        return dict(format_version=version, **self.model.tensors(), valid_for=text)  # the settings

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> "Calibrator":
        """Return the calibrator that :meth:`state_dict` came from, in any release."""
        text = bytes(state["valid_for"].tolist()).decode()
        return cls._restore(int(state["format_version"]), state, text)

    @classmethod
    def _restore(cls, version: int, tensors: dict[str, Tensor], text: str) -> "Calibrator":
        if version > FORMAT_VERSION:
            raise ValueError(
                f"The calibration has format {version}, but this release reads up to "
                f"{FORMAT_VERSION}. Upgrade wlu_mmdet."
            )
        settings = json.loads(text)
        calibrator = cls(**settings.pop("options", {}))  # formats 1 and 2 had these in the config
        calibrator.settings = settings
        if "coefficients" in tensors:  # of format 1
            calibrator._model = LinearCalibration(tensors["coefficients"], tensors["errors"])
        else:
            calibrator._model = LearntCalibration.from_tensors(tensors)
        return calibrator

    def _settings_json(self) -> str:
        options = dict(vars(self.coverage), rescore=self.rescore)
        return json.dumps(dict(self.settings, options=options))


def _clipped(detections: BoxTable, sizes: ImageSizes) -> BoxTable:
    limits = sizes.limits[detections.images]
    starts, ends = detections.bboxes.relu().minimum(limits).split(2, dim=1)
    return detections.replace(bboxes=torch.cat([starts, ends.maximum(starts)], dim=1))
