"""``Calibrator``: probabilities and intervals for the boxes of any detector."""

import copy
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..boxes import Array, box_area
from ..coverage import Coverage
from ..files import replacing
from ..labelled import LabelledBoxes
from ..scenes import MIN_SCENES, Scenes
from ..table import BoxTable, ImageSizes
from ..user_boxes import as_array, table_from
from .counts import Counter
from .drift import Reference
from .examples import Examples
from .intervals import fit_intervals
from .learnt import PROBABILITY_SIZES, LearntCalibration, groups_of, recalibrated
from .linear import LinearCalibration
from .ranking import Ranking, fit_probabilities, fit_ranker
from .selection import StepSelector
from .storage import flattened, restored
from .thresholds import Curves, Thresholds

FORMAT_VERSION = 3
_OTHER_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # for reliability plots
_PARTS = dict(curves=Curves, counter=Counter, reference=Reference)  # formats 1 and 2 lack these
NO_ANSWERS = (
    "The calibration is of an older release or of another --tile, so it gives no thresholds, "
    "counts or drift check. For those, calibrate again."
)
_Part = TypeVar("_Part")
_MIN_RECALL = 0.05  # boxes that have nothing to do with the labels match about 2% of them by chance


class Calibrator:
    """Gives each detection a probability, and an interval for each edge, its width and its height.

    The method is cross-conformal prediction (Vovk, 2015) with learnt scales. Of the detections that
    match an object at IoU 0.5, a share ``level`` have a given ground-truth edge inside its
    interval, on images like those of :meth:`fit`. It needs neither MMDetection nor the images.

    Args:
        level: The coverage of the intervals. A call can ask for another, without a new fit.
        joint: Make the level hold for all four edges of a box at once.
        upgrade: Also learn to correct the edges, and a new score. Each is used if it raises mAP
            on held-out scenes.

    Attributes:
        coverage: ``level`` and ``joint``.
        notes: What :meth:`fit` found, as sentences.
        coverage_range: After :meth:`fit`, the lowest and highest coverage to expect on as many new
            scenes. None if the scenes were too few to tell.
        settings: What it was fitted for, as JSON data. ``labels`` lists the labels that a call
            takes, and ``classes`` their names, if those are known. A checkpoint's calibrator works
            only inside its detector, and has the keys that ``record_upgrade`` describes instead.
    """

    def __init__(self, level: float = 0.9, joint: bool = False, upgrade: bool = False) -> None:
        self.coverage, self.upgrade = Coverage(level, joint), upgrade
        self.coverage_range: tuple[float, float] | None = None
        self.held_out: LabelledBoxes | None = None  # the fit's cross-validated detections
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self._model: LearntCalibration | LinearCalibration | None = None
        self.int8_graph = b""  # the quantised network of a checkpoint that was fitted in int8
        self.curves: Curves | None = None
        self.counter: Counter | None = None
        self.reference: Reference | None = None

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
        scenes: Sequence[Any] | None = None,
    ) -> "Calibrator":
        """Fit to labelled images that the detector was not trained on. About 100 are enough.

        Values may be tensors, arrays or lists. Boxes are (x1, y1, x2, y2) in pixels. Labels are
        integers or names.

        Args:
            detections: For each image, ``boxes`` (N, 4), ``scores`` (N,) and ``labels`` (N,).
            targets: For each image, the ground-truth ``boxes`` (G, 4) and ``labels`` (G,), and
                optionally ``iscrowd`` (G,).
            sizes: The width and height of each image.
            scenes: The video or camera of each image, as names or integers. By default, images are
                of one scene if their ground truth is nearly the same.

        Returns:
            This calibrator.
        """
        lengths = {len(each) for each in (detections, targets, sizes, scenes) if each is not None}
        if len(lengths) > 1 or not len(sizes):
            raise ValueError("Each argument must have one entry for each image.")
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
        labelled = LabelledBoxes(boxes, ImageSizes.assumed(sizes), objects).with_scenes([])
        if scenes is not None:
            labelled.scenes = Scenes.of(scenes, "the argument `scenes`")
        self.fit_labelled(labelled)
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
        recall: float | None = None,
        precision: float | None = None,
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
            recall: Keep only the boxes over each class's threshold for it; see :meth:`thresholds`.
            precision: Likewise.

        Returns:
            A table of tensors, in the order of the input: ``bboxes`` (N, 4), clipped to the image,
            and ``scores`` (N,), both with any upgrade applied; ``probabilities`` (N,);
            ``edge_intervals`` (N, 4, 2); and ``size_intervals`` (N, 2, 2). ``labels`` are
            those of the input, as an array, and ``rows`` (N,) the boxes' indices there.
        """
        calibrator = self.with_coverage(level=level, joint=joint)
        table = calibrator._annotate_image(boxes, scores, labels, size)
        if thresholds := thresholds_of(self, recall, precision):
            table = table[thresholds.keep(table)]
        table = table[table.rows.argsort()]
        return table.replace(labels=as_array(labels)[table.rows.numpy()])

    def thresholds(self, recall: float | None = None, precision: float | None = None) -> dict:
        """Return, by label, the score thresholds that give a recall or a precision at IoU 0.5.

        Each holds with 90% confidence, for the scores that a call returns. A class that cannot
        reach the target gets 0, and a warning that says what it can reach.
        """
        if not (thresholds := thresholds_of(self, recall, precision)):
            raise ValueError("Give a recall or a precision.")
        if notes := thresholds.notes(self._labels()):
            warnings.warn(" ".join(notes), stacklevel=2)
        return thresholds.by_class(self._labels())

    def count(
        self,
        boxes: Array,
        scores: Array,
        labels: Array,
        size: Sequence[float],
        level: float | None = None,
    ) -> dict[Any, list[float]]:
        """Return, by label, the estimate, low and high of one image's number of objects.

        That includes objects that the detector missed. The arguments are those of a call.
        """
        level = self.with_coverage(level=level).coverage.level
        counter, table = required(self.counter), self._annotate_image(boxes, scores, labels, size)
        (counts,) = counter.of_images(table, ImageSizes.assumed([size]), level)
        return counter.named(counts, self._labels())

    def save(self, path: str | Path) -> None:
        """Write a safetensors file, with the settings as JSON in its metadata."""
        metadata = dict(format_version=str(FORMAT_VERSION), settings=self._settings_json())
        tensors = {name: value.contiguous().clone() for name, value in self._tensors().items()}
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
        if not self.upgrade:
            return self.fit_ranking(fit_ranker(Examples.of(labelled)))
        selector, options = StepSelector(labelled), {"the same boxes": labelled}  # none to choose
        _, ranking = selector.choose_learnt_steps(options, labelled.boxes.scores)
        return self.fit_ranking(ranking, selector.notes)

    def fit_ranking(self, ranking: Ranking, notes: Sequence[str] = ()) -> "Calibrator":
        """Complete a fit whose first stage is done. Return this calibrator."""
        examples = ranking.examples
        intervals, self.coverage_range = fit_intervals(examples, self.coverage)
        corrections, held_out = fit_probabilities(examples.labelled, ranking.logits[:, 1])
        self._model = LearntCalibration(
            ranker=ranking.ranker,
            score_map=ranking.score_map,
            shifter=examples.shifter,
            corrections=corrections,
            **intervals,
        )
        self._fit_whole_images(held_out, examples.given)
        sizes = examples.scene_sizes()
        fitted = f"{sizes.sum():,} true positives in {np.count_nonzero(sizes):,} scenes"
        outlook = f"Stating their coverage on new scenes needs {MIN_SCENES}."
        if self.coverage_range:
            low, high = self.coverage_range
            outlook = f"On new scenes like these, expect a coverage of {low:.1%} to {high:.1%}."
        scenes = str(required(self.held_out).scenes)
        self.notes = [scenes, *notes, f"The intervals were fitted to {fitted}. {outlook}"]
        return self

    def _fit_whole_images(self, held_out: LabelledBoxes, given: BoxTable) -> None:
        """Fit what is about whole images, after any tiles are merged: thresholds, counts, drift."""
        final = held_out.with_boxes(self.annotate_all(given, held_out.sizes)).untiled()
        if (merged := held_out.untiled()) is not held_out:
            corrections, held_out = fit_probabilities(
                merged, merged.boxes.probabilities.logit(1e-6)
            )
            self.model.merged_corrections = corrections
            final.boxes = self.after_merging(final.boxes, final.sizes)
        self.held_out = held_out
        self.curves = Curves.fit(held_out)
        self.counter = Counter.fit(held_out, final.boxes)
        self.reference = Reference.of(final.boxes, final.sizes, final.scenes)

    def with_coverage(self, **coverage: Any) -> "Calibrator":
        """Return a copy with another ``level`` or ``joint``. A value of None changes nothing."""
        other = copy.copy(self)
        other.coverage = replace(
            self.coverage, **{k: v for k, v in coverage.items() if v is not None}
        )
        other.model.quantiles(other.coverage)  # raises if the fit had too few boxes for this level
        return other

    @property
    def tile(self) -> int:
        """The side of the tiles that it was fitted with, or 0 for whole images."""
        return self.settings.get("tile", 0)

    def at_tile(self, tile: int) -> "Calibrator":
        """Return what holds with these tiles. What is measured on whole images needs the same."""
        other = copy.copy(self)
        if tile != self.tile:
            other.curves = other.counter = other.reference = None
        return other

    def annotate(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Return a batch's sorted and clipped detections with all that the calibrator adds."""
        return self.model.annotate(detections, sizes, self.coverage)

    def annotate_all(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Like :meth:`annotate`, for any number of detections in any order."""
        chunks = _clipped(detections, sizes).sorted().chunks()
        return BoxTable.cat([self.annotate(chunk, sizes) for chunk in chunks])

    def after_merging(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Correct the probabilities of merged tiles, whose false positives add up."""
        if (corrections := self.model.merged_corrections) is None:
            return detections
        groups = groups_of(detections, sizes, PROBABILITY_SIZES)
        logits = recalibrated(detections.probabilities.logit(1e-6), corrections, groups)
        return detections.replace(probabilities=logits.sigmoid())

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
        return dict(format_version=version, **self._tensors(), valid_for=text)  # the settings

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
        if "int8_graph" in tensors:
            calibrator.int8_graph = tensors["int8_graph"].numpy().tobytes()
        if "coefficients" in tensors:  # of format 1
            calibrator._model = LinearCalibration(tensors["coefficients"], tensors["errors"])
        else:
            calibrator._model = LearntCalibration.from_tensors(tensors)
        for name, kind in _PARTS.items():
            setattr(calibrator, name, restored(kind, name, tensors))
        return calibrator

    def _tensors(self) -> dict[str, Tensor]:
        parts = {name: getattr(self, name) for name in _PARTS}
        if self.int8_graph:
            parts["int8_graph"] = torch.frombuffer(bytearray(self.int8_graph), dtype=torch.uint8)
        return self.model.tensors() | flattened(parts)

    def _labels(self) -> list:
        if "labels" not in self.settings:
            raise ValueError("This calibrator belongs to a checkpoint. Use Predictor with that.")
        return self.settings["labels"]

    def _annotate_image(self, boxes: Array, scores: Array, labels: Array, size: Any) -> BoxTable:
        self._labels()  # raises for a checkpoint's calibrator
        image = dict(boxes=boxes, scores=scores, labels=labels)
        table = table_from([image], [size], self.settings).map(torch.from_numpy)
        return self.annotate_all(table.replace(rows=table.indices()), ImageSizes.assumed([size]))

    def _settings_json(self) -> str:
        options = dict(vars(self.coverage), upgrade=self.upgrade)
        return json.dumps(dict(self.settings, options=options))


def calibrator_for(what: str, calibrator: Calibrator | None) -> Calibrator:
    """Return a model's calibrator, or raise ``ValueError`` if it has none."""
    if not calibrator:
        raise ValueError(f"{what} need a calibration, and there is none. Run `wlu calibrate`.")
    return calibrator


@functools.lru_cache(maxsize=8)
def _chosen(curves: Curves, recall: float | None, precision: float | None) -> Thresholds:
    return curves.choose(recall, precision)


def thresholds_of(
    calibrator: Calibrator | None, recall: float | None, precision: float | None
) -> Thresholds | None:
    """Return the thresholds for one of the two targets, or None if neither is given."""
    if not (targets := [each for each in (recall, precision) if each is not None]):
        return None
    if len(targets) > 1 or not 0 < targets[0] < 1:
        raise ValueError("Give either a recall or a precision, between 0 and 1, such as 0.9.")
    curves = required(calibrator_for("Thresholds for a recall or precision", calibrator).curves)
    return _chosen(curves, recall, precision)


def required(part: _Part | None) -> _Part:
    """Return a part of a calibrator, or raise ``ValueError`` if it lacks that part."""
    if part is None:
        raise ValueError(NO_ANSWERS)
    return part


def _clipped(detections: BoxTable, sizes: ImageSizes) -> BoxTable:
    limits = sizes.limits[detections.images]
    starts, ends = detections.bboxes.relu().minimum(limits).split(2, dim=1)
    return detections.replace(bboxes=torch.cat([starts, ends.maximum(starts)], dim=1))
