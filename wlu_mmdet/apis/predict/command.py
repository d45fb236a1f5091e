"""``wlu predict``, for a checkpoint with images and videos, or for a results file."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.calibration.calibrator import NO_ANSWERS, Calibrator, thresholds_of
from ...core.calibration.thresholds import Thresholds
from ...core.files import digest, locked, replacing
from ...core.labelled import LabelledBoxes
from ...datasets.results import read_results
from ..inputs import load_calibration, refuse_options
from .formats import FORMATS
from .inputs import distinct_stems, find_inputs, is_video
from .pictures import as_jpeg, draw_picture
from .results import OUTPUTS, Results, detection_records
from .tally import Tally

_CHUNK = 512  # images whose counts are held in memory at once


@dataclass
class Output:
    """What to write, and where. The last three fields are filled in, and say how the job went."""

    folder: Path
    score_thr: float | None = None  # by default 0.3, unless there is a recall or a precision
    recall: float | None = None
    precision: float | None = None
    formats: Sequence[str] = ()  # to write beside predictions.json
    pictures: bool = True
    overwrite: bool = False
    count: int = 0
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def thresholds(self, calibrator: Calibrator | None) -> Thresholds:
        """Return the thresholds that were asked for."""
        if by_class := thresholds_of(calibrator, self.recall, self.precision):
            refuse_options("--recall or --precision", score_thr=self.score_thr is not None)
        return by_class or Thresholds.fixed(0.3 if self.score_thr is None else self.score_thr)

    @contextmanager
    def recording(
        self, job: dict, inputs: list[Path], classes: Sequence[str], calibrator: Calibrator | None
    ) -> Iterator[tuple[Results, Thresholds, Tally | None]]:
        """Yield the journal of a job, and write its files at the end, even if interrupted."""
        thresholds = self.thresholds(calibrator)
        tally = Tally(calibrator, classes) if calibrator and calibrator.counter else None
        self.notes += thresholds.notes(classes)
        if calibrator and not tally:
            self.notes.append(NO_ANSWERS)
        by_class = {name: round(x, 8) for name, x in thresholds.by_class(classes).items()}
        job = dict(job, thresholds=by_class, intervals=calibrator and vars(calibrator.coverage))
        formats = [name for name in FORMATS if name in self.formats]
        job = dict(job, output=[formats, self.pictures])
        outputs = ["pictures"] * self.pictures + [n for n in OUTPUTS if n.endswith(tuple(formats))]

        def convert(records: list[dict]) -> list[Path]:
            return [f for name in formats for f in FORMATS[name](records, classes, self.folder)]

        with locked(self.folder):
            results = Results(self.folder, job, inputs, outputs, self.overwrite)
            try:
                yield results, thresholds, tally
            except KeyboardInterrupt:
                advice = "What is done is kept. The same command does the rest."
                raise KeyboardInterrupt(advice) from None
            finally:
                self.count, summary = results.save(convert if formats else None, tally)
        self.failures = [each["error"] for each in summary["failed"]]
        self.notes += [summary["drift"]["message"]] if "drift" in summary else []
        kept = f"the thresholds for {thresholds.target}"
        kept = kept if thresholds.target else f"the scores from {thresholds.scores[0]:g} up"
        self.notes.append(f"Wrote {self.count} results into {self.folder}, with {kept}")

    def label_format(self) -> str | None:
        """Return one of ``formats`` that labels copies of the images, if there is one."""
        return next((name for name in self.formats if name in ("coco", "yolo")), None)


def predict_files(
    make_predictor: Callable[[int], Any],
    paths: Sequence[Path],
    output: Output,
    candidates: bool = False,
) -> None:
    """Detect objects in images, folders and videos, and write ``predictions.json`` and pictures.

    A file that cannot be done is listed under ``failed``, and the others are done. After an
    interruption, what was done is kept, and the same call does the rest.

    Args:
        make_predictor: Returns the ``Predictor`` for a job of so many images.
        candidates: Draw the boxes before NMS beside the result.
    """
    from .job import Job  # which needs MMDetection

    names, others = find_inputs(paths)
    has_frames = {path: is_video(path) for path in names}  # which opens each GIF and TIFF
    video = next(filter(has_frames.get, names), None)
    if video and output.label_format():
        cause = f"--format {output.label_format()} labels images, and {video} is a video."
        raise ValueError(f"{cause} Use csv or json.")
    predictor = make_predictor(sys.maxsize if video else len(names))
    output.notes.append(predictor.network.note)
    if others:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common(8))
        output.notes.append(f"Skipped files that are neither image nor video: {kinds}.")
    calibrator = predictor.model.wlu_plan().calibrator
    calibrator = calibrator and calibrator.at_tile(predictor.tile)
    refuse_options("tiles", candidates=candidates and predictor.tile)
    output.notes += [f"Tiles: {predictor.tile} px."] if predictor.tile else []
    settings = dict(
        model=[predictor.identity(), predictor.engine, predictor.tile, candidates],
        inputs=[[str(path), str(path.resolve())] for path in paths],
    )
    images_first = sorted(names, key=lambda path: has_frames[path])
    with output.recording(settings, images_first, predictor.classes, calibrator) as recording:
        results, thresholds, tally = recording
        job = Job(
            predictor, results, names if output.pictures else {}, thresholds, tally, candidates
        )
        pending = results.pending()
        job.images([path for path in pending if not has_frames[path]])
        for path in filter(has_frames.get, pending):
            job.video(path)


def predict_results_file(
    file: Path,
    images_file: Path,
    calibration: Path,
    output: Output,
    images: Path | None,
    **coverage: Any,
) -> None:
    """Add probabilities and intervals to a COCO results file, and write them as ``predict`` does.

    Args:
        images_file: A COCO file with the ids and sizes of the images.
        images: The folder of the images, which only pictures and pre-labels need.
        coverage: Another ``level`` or ``joint`` than the calibration's.
    """
    calibrator = load_calibration(calibration).with_coverage(**coverage)
    given = read_results(file, images_file, calibrator.settings)
    paths = given.find_images(images)
    if output.label_format() and (lost := [p for p in paths if not p.is_file()]):
        cause = f"--format {output.label_format()} copies the images, and {lost[0]} is missing."
        raise FileNotFoundError(f"{cause} Does --images name their folder?")
    boxes = calibrator.annotate_all(given.labelled.boxes, given.labelled.sizes)
    bounds = torch.searchsorted(boxes.images, torch.arange(len(paths) + 1)).tolist()
    numbers = defaultdict(list)  # several ids may name one file
    for number, path in enumerate(paths):
        numbers[path].append(number)
    stems = distinct_stems([Path(path.name or "image") for path in paths])

    def record(number: int, thresholds: Thresholds) -> dict[str, Any]:
        image, path, picture = given.labels.images[number], paths[number], None
        own = boxes[torch.arange(*bounds[number : number + 2])]
        own = own[thresholds.keep(own)]
        pixels = given.picture(number, path) if output.pictures else None
        if pixels is None and output.pictures and path.is_file():
            output.notes.append(
                f"{path} is damaged or not of its stated size, so it was not drawn."
            )
        elif pixels is not None:
            jpeg = as_jpeg(draw_picture(pixels, [own], given.classes))
            with replacing(output.folder / (picture := f"pictures/{stems[number]}.jpg")) as scratch:
                scratch.write_bytes(jpeg)
        detections = detection_records(own.numpy().map(_rounded).columns(), given.classes)
        for each in detections:
            each["category_id"] = given.category_ids[each["label"]]
        width, height = image.size or (0, 0)
        where = dict(path=str(path), image_id=image.id, picture=picture)
        return dict(where, width=width, height=height, detections=detections)

    sources = [digest(each) for each in (file, images_file, calibration)]
    job = (dict(model=sources), list(numbers), given.classes, calibrator)
    with output.recording(*job) as (results, thresholds, tally):
        tallies = _tallies(tally, given.labelled.with_boxes(boxes))
        for path in results.pending():
            results.add(path, [record(n, thresholds) | tallies(n) for n in numbers[path]])


def _tallies(tally: Tally | None, labelled: LabelledBoxes) -> Callable[[int], dict]:
    """Return a function that gives an image's tally, by its index. It works in chunks."""

    @functools.lru_cache(maxsize=4)
    def of_chunk(start: int) -> list[dict]:
        part = labelled.subset(range(start, min(start + _CHUNK, len(labelled))))
        return tally.of_images(part.boxes, part.sizes) if tally else [{}] * len(part)

    return lambda number: of_chunk(number - number % _CHUNK)[number % _CHUNK]


def _rounded(column: np.ndarray) -> np.ndarray:
    """Round scores to 8 decimals and pixels to 3. More digits would double the file's size."""
    is_float = column.dtype == np.float32
    return column.astype(float).round(8 if column.ndim == 1 else 3) if is_float else column
