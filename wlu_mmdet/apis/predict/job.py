"""Run a ``Predictor`` over images and videos, while threads read and draw."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
import torch
from mmengine.structures import InstanceData
from PIL import Image
from tqdm import tqdm

from ...core.calibration.thresholds import Thresholds
from ...core.files import replacing
from ...core.table import ImageSizes
from ...datasets.images import as_bgr, thumbnail
from ...postprocess.instances import from_instances
from ..predictor import Predictor
from .pictures import MAX_SIDE, MAX_VIDEO_SIDE, as_jpeg, draw_picture
from .results import Results, detection_records
from .tally import Tally
from .threads import in_threads
from .video import read_frames, writing_video

_CANDIDATE_SCORE = 0.05
_BATCH_PIXELS = 10**8  # a batch ends early once its original images have this many pixels
_FILE_ERRORS = (OSError, ValueError, MemoryError, cv2.error, av.FFmpegError)


class _Frame(NamedTuple):
    path: Path
    pixels: np.ndarray  # as loaded
    prepared: dict
    time: float | None


class _Detected(NamedTuple):
    frame: _Frame
    detections: InstanceData
    candidates: InstanceData | None
    tally: dict


@dataclass
class Job:
    """Runs a predictor on files, draws the detections, and adds the records to ``results``."""

    predictor: Predictor
    results: Results
    names: dict[Path, str]  # the stem of each file's picture; empty to draw nothing
    thresholds: Thresholds
    tally: Tally | None
    candidates: bool

    def images(self, paths: list[Path]) -> None:
        """Predict on image files. Unreadable files are recorded as problems."""

        def read(path: Path) -> _Frame:
            return self._frame(path, self.predictor.pipeline.load_file(path))

        def readable() -> Iterator[_Frame]:
            for path, frame in in_threads(read, paths):
                try:
                    yield frame.result()
                except _FILE_ERRORS as error:
                    self.results.add(path, [], _error_message(path, error))

        def jpeg(detected: _Detected) -> bytes:
            return as_jpeg(self._picture(detected, MAX_SIDE))

        drawn = in_threads(jpeg if self.names else id, self._detect(readable()))
        for detected, picture in tqdm(drawn, "Images", len(paths), leave=False, disable=None):
            with self._recording(detected.frame.path, "jpg") as (records, scratch):
                records.append(self._record(detected))
                if scratch:
                    scratch.write_bytes(picture.result())

    def video(self, path: Path) -> None:
        """Predict on every frame of one video, animation or stack."""
        load = self.predictor.pipeline.load_frame
        draw = partial(self._picture, max_side=MAX_VIDEO_SIDE)
        with self._recording(path, "mp4") as (records, scratch), contextlib.ExitStack() as stack:
            write = stack.enter_context(writing_video(scratch)) if scratch else None
            frames = tqdm(read_frames(path), path.name, leave=False, disable=None)
            detected = self._detect(self._frame(path, load(each), time) for each, time in frames)
            for number, (result, drawn) in enumerate(in_threads(draw if write else id, detected)):
                records.append(dict(frame=number, time=result.frame.time, **self._record(result)))
                if write:
                    write(drawn.result(), result.frame.time)

    @contextlib.contextmanager
    def _recording(self, path: Path, suffix: str) -> Iterator[tuple[list[dict], Path | None]]:
        """Yield a list for a file's records, and a temporary path for its picture or None.

        The records are added to the results even if reading or drawing fails.
        """
        problem = None
        picture = f"pictures/{self.names[path]}.{suffix}" if self.names else None
        records: list[dict] = []
        try:
            with replacing(self.results.out / picture) if picture else nullcontext() as scratch:
                yield records, scratch
        except _FILE_ERRORS as error:
            problem = _error_message(path, error)
        source = dict(path=str(path), picture=None if problem else picture)
        self.results.add(path, [source | record for record in records], problem)

    def _frame(self, path: Path, loaded: dict, time: float | None = None) -> _Frame:
        return _Frame(path, loaded["img"], self.predictor.transform(loaded), time)

    def _detect(self, frames: Iterable[_Frame]) -> Iterator[_Detected]:
        for batch in _batches(frames, self.predictor.batch_size):
            inputs = [frame.prepared for frame in batch]
            found = self.predictor(inputs)
            kept = [each[self.thresholds.keep(each)] for each in found]
            tallies: list[dict] = [{}] * len(batch)
            if self.tally and batch:
                thumbnails = [thumbnail(each["img"]) for each in inputs]
                sizes = ImageSizes.of(inputs, True, "cpu")
                tallies = self.tally.of_images(from_instances(found), sizes, thumbnails)
            before_nms = (
                self.predictor(inputs, suppress=False) if self.candidates else [None] * len(kept)
            )
            yield from map(_Detected, batch, kept, before_nms, tallies)

    def _record(self, detected: _Detected) -> dict[str, Any]:
        frame, detections, _, tally = detected
        columns = dict(detections.items())
        if not all(each.isfinite().all() for each in columns.values() if torch.is_tensor(each)):
            raise ValueError("the model's output is not finite. Did its training diverge?")
        listed = detection_records(columns, self.predictor.classes)
        height, width = frame.prepared["ori_shape"][:2]
        return dict(width=width, height=height, detections=listed, **tally)

    def _picture(self, detected: _Detected, max_side: int) -> Image.Image:
        frame, detections, candidates, _ = detected
        panels = [detections]
        if candidates is not None:
            least = min(_CANDIDATE_SCORE, float(self.thresholds.scores.min()))
            shown = candidates[candidates.scores >= least]
            panels.insert(0, InstanceData(bboxes=shown.bboxes, labels=shown.labels))
        pixels = frame.pixels if self.predictor.pipeline.reads_bgr else as_bgr(frame.pixels)
        return draw_picture(pixels, panels, self.predictor.classes, max_side)


def _batches(frames: Iterable[_Frame], size: int) -> Iterator[list[_Frame]]:
    """Yield batches of frames. If a video is damaged, yield the frames before the error first."""
    batch: list[_Frame] = []
    try:
        for frame in frames:
            batch.append(frame)
            if len(batch) == size or sum(item.pixels.size for item in batch) > 3 * _BATCH_PIXELS:
                yield batch
                batch = []
    except _FILE_ERRORS:
        yield batch
        raise
    yield batch


def _error_message(path: Path, error: BaseException) -> str:
    cause = " ".join(str(error).split()) or "it is too large for the memory."
    return cause if str(path) in cause else f"{path}: {cause}"
