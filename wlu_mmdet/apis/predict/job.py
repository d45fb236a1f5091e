"""Run a ``Predictor`` over images and videos, while threads read and draw."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmengine.structures import InstanceData
from PIL import Image
from tqdm import tqdm

from ...core.files import replacing
from ...datasets.images import read_image
from ..predictor import Predictor
from .inputs import is_video
from .pictures import MAX_SIDE, MAX_VIDEO_SIDE, as_jpeg, draw_picture
from .results import Results, detection_records
from .threads import in_threads

_CANDIDATE_SCORE = 0.05
_BATCH_PIXELS = 10**8  # a batch ends early once its original images have this many pixels
_FILE_ERRORS = (OSError, ValueError, MemoryError, cv2.error)


class Video:
    """Iterates over a video's BGR frames. A truncated video raises ``ValueError`` at its end."""

    def __init__(self, path: Path) -> None:
        self.path, self._capture = path, cv2.VideoCapture(str(path.resolve()))
        self.fps = self._capture.get(cv2.CAP_PROP_FPS) or 25
        self.expected = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        frames = 0
        while (frame := self._capture.read()[1]) is not None:
            frames += 1
            yield frame
        self._capture.release()
        if not frames:
            raise ValueError(f"{self.path} is not a video, or is damaged.")
        if frames < 0.9 * self.expected - 1:  # some containers only estimate their length
            raise ValueError(
                f"{self.path} is damaged: it ends at frame {frames} of {self.expected}."
            )


class _Frame(NamedTuple):
    path: Path
    pixels: np.ndarray
    prepared: dict


class _Detected(NamedTuple):
    frame: _Frame
    detections: InstanceData
    candidates: InstanceData | None


@dataclass
class Job:
    """Runs a predictor on files, draws the detections, and adds the records to ``results``."""

    predictor: Predictor
    results: Results
    names: dict[Path, str]  # the stem of each file's picture; empty to draw nothing
    score_thr: float
    candidates: bool

    def images(self, paths: list[Path]) -> None:
        """Predict on image files. Unreadable files are recorded as problems."""

        def readable() -> Iterator[_Frame]:
            for path, frame in in_threads(lambda path: self._frame(path, read_image(path)), paths):
                try:
                    yield frame.result()
                except _FILE_ERRORS as error:
                    self.results.add(path, [], _error_message(path, error))

        def jpeg(detected: _Detected) -> bytes:
            return as_jpeg(self._picture(detected, MAX_SIDE))

        drawn = in_threads(jpeg if self.names else id, self._detect(readable()))
        for detected, picture in tqdm(drawn, "Images", len(paths), leave=False, disable=None):
            with self._recording(detected.frame.path) as (records, scratch):
                records.append(self._record(detected))
                if scratch:
                    scratch.write_bytes(picture.result())

    def video(self, path: Path) -> None:
        """Predict on every frame of one video."""

        def bgr(detected: _Detected) -> np.ndarray:
            picture = self._picture(detected, MAX_VIDEO_SIDE)
            return cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR)

        with self._recording(path) as (records, scratch), contextlib.ExitStack() as stack:
            video, writer = Video(path), None
            frames = tqdm(video, path.name, video.expected or None, leave=False, disable=None)
            detected = self._detect(self._frame(path, pixels) for pixels in frames)
            for number, (result, drawn) in enumerate(in_threads(bgr if scratch else id, detected)):
                records.append(dict(frame=number, **self._record(result)))
                if not scratch:
                    continue
                picture = drawn.result()
                if writer is None:
                    codec = cv2.VideoWriter.fourcc(*"mp4v")
                    writer = cv2.VideoWriter(str(scratch), codec, video.fps, picture.shape[1::-1])
                    stack.callback(writer.release)
                    if not writer.isOpened():
                        raise ValueError("its pictures cannot be written as MPEG-4.")
                writer.write(picture)

    @contextlib.contextmanager
    def _recording(self, path: Path) -> Iterator[tuple[list[dict], Path | None]]:
        """Yield a list for a file's records, and a temporary path for its picture or None.

        The records are added to the results even if reading or drawing fails.
        """
        suffix, problem = "mp4" if is_video(path) else "jpg", None
        picture = f"pictures/{self.names[path]}.{suffix}" if self.names else None
        records: list[dict] = []
        try:
            with replacing(self.results.out / picture) if picture else nullcontext() as scratch:
                yield records, scratch
        except _FILE_ERRORS as error:
            problem = _error_message(path, error)
        source = dict(path=str(path), picture=None if problem else picture)
        self.results.add(path, [source | record for record in records], problem)

    def _frame(self, path: Path, pixels: np.ndarray) -> _Frame:
        return _Frame(path, pixels, self.predictor.prepare(pixels))

    def _detect(self, frames: Iterable[_Frame]) -> Iterator[_Detected]:
        for batch in _batches(frames, self.predictor.batch_size):
            inputs = [frame.prepared for frame in batch]
            kept = [found[found.scores >= self.score_thr] for found in self.predictor(inputs)]
            before_nms = (
                self.predictor(inputs, suppress=False) if self.candidates else [None] * len(kept)
            )
            yield from map(_Detected, batch, kept, before_nms)

    def _record(self, detected: _Detected) -> dict[str, Any]:
        frame, detections, _ = detected
        listed = detection_records(dict(detections.items()), self.predictor.classes)
        height, width = frame.prepared["ori_shape"]
        return dict(width=width, height=height, detections=listed)

    def _picture(self, detected: _Detected, max_side: int) -> Image.Image:
        frame, detections, candidates = detected
        panels = [detections]
        if candidates is not None:
            shown = candidates[candidates.scores >= min(_CANDIDATE_SCORE, self.score_thr)]
            panels.insert(0, InstanceData(bboxes=shown.bboxes, labels=shown.labels))
        return draw_picture(frame.pixels, panels, self.predictor.classes, max_side)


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
