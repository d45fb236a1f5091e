"""The steps of ``wlu predict``, in order."""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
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
from ...engine.inference import LONG_JOB, engine_for
from ...report.drawing import draw_detections, grid
from ..predictor import Predictor
from .formats import FORMATS
from .inputs import Video, find_inputs, is_video
from .results import OUTPUTS, Results
from .threads import in_threads

_CANDIDATE_SCORE = 0.05
# The longer side of a picture. Small images are enlarged, so that narrow intervals can be seen.
# Large ones are shrunk to what JPEG and MPEG-4 can hold, with the candidates beside them.
_MIN_SIDE, _MAX_SIDE, _MAX_VIDEO_SIDE = 800, 8192, 3840
_BATCH_PIXELS = 10**8  # of the original images that wait in memory
_JPEG: dict[str, Any] = dict(quality=92, subsampling=0)
_FILE_ERRORS = (OSError, ValueError, MemoryError, cv2.error)
_JSON_NAMES = dict(
    label="labels",
    score="scores",
    box="bboxes",
    edge_stds="edge_stds",
    edge_intervals="edge_intervals",
    size_intervals="size_intervals",
    probability="probabilities",
)


def predict(
    predictor: Predictor,
    paths: Sequence[Path],
    out: Path,
    score_thr: float = 0.3,
    candidates: bool = False,
    overwrite: bool = False,
    format: str = "json",
    pictures: bool = True,
    choose_engine: bool = False,
) -> dict[str, Any]:
    """Write ``predictions.json`` and ``pictures/`` into ``out``, and return the former.

    Another of ``FORMATS`` is written as well. With ``choose_engine``, a long job gets a faster
    engine than the predictor's plain one.

    A file that cannot be done is listed under ``failed``, and the others are done. After an
    interruption, what was done is kept, and the same call does the rest.
    """
    if not 0 <= score_thr <= 1:
        raise ValueError(f"The score threshold must be in [0, 1], not {score_thr:g}.")
    names, others = find_inputs(paths)
    if format in ("coco", "yolo") and (video := next(filter(is_video, names), None)):
        raise ValueError(
            f"--format {format} labels images, and {video} is a video. Use csv or json."
        )
    if others:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common(8))
        print(f"Passed over files that are neither image nor video: {kinds}.", file=sys.stderr)
    post = predictor.postprocess
    settings = dict(
        model=predictor.identity(),
        inputs=[str(path.resolve()) for path in paths],
        options=[score_thr, candidates, format, pictures, *map(str, paths)],
        intervals=vars(post.coverage) if post.calibration else None,
    )
    outputs = ["pictures"] * pictures + [name for name in OUTPUTS if name.endswith(format)]
    results = Results(out, settings, sorted(names, key=is_video), outputs, overwrite)
    job = _Job(predictor, results, names if pictures else {}, score_thr, candidates)
    try:
        pending = results.pending()
        length = sum(LONG_JOB if is_video(path) else 1 for path in pending)
        with engine_for(predictor.model, length) if choose_engine else nullcontext():
            job.stills([path for path in pending if not is_video(path)])
            for path in filter(is_video, pending):
                job.film(path)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("What is done is kept. The same command does the rest.") from None
    finally:
        saved = results.save(lambda records: FORMATS[format](records, predictor.classes, out))
    return saved


class _Frame(NamedTuple):
    path: Path
    pixels: np.ndarray
    prepared: dict


class _Detected(NamedTuple):
    frame: _Frame
    detections: InstanceData
    candidates: InstanceData | None


@dataclass
class _Job:
    predictor: Predictor
    results: Results
    names: dict[Path, str]  # of the pictures, if any are wanted
    score_thr: float
    candidates: bool

    def stills(self, paths: list[Path]) -> None:
        def readable() -> Iterator[_Frame]:
            for path, frame in in_threads(lambda path: self._frame(path, read_image(path)), paths):
                try:
                    yield frame.result()
                except _FILE_ERRORS as error:
                    self.results.add(path, [], _blame(path, error))

        def jpeg(detected: _Detected) -> bytes:
            self._picture(detected, _MAX_SIDE).save(file := io.BytesIO(), "JPEG", **_JPEG)
            return file.getvalue()

        drawn = in_threads(jpeg if self.names else id, self._detect(readable()))
        for detected, picture in tqdm(drawn, "Images", len(paths), leave=False, disable=None):
            with self._recording(detected.frame.path) as (records, scratch):
                records.append(self._record(detected))
                if scratch:
                    scratch.write_bytes(picture.result())

    def film(self, path: Path) -> None:
        def bgr(detected: _Detected) -> np.ndarray:
            picture = self._picture(detected, _MAX_VIDEO_SIDE)
            return cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR)

        with self._recording(path) as (records, scratch), contextlib.ExitStack() as stack:
            video, writer = Video(path), None
            frames = tqdm(video, path.name, video.expected or None, leave=False, disable=None)
            detected = self._detect(self._frame(path, pixels) for pixels in frames)
            for number, (each, drawn) in enumerate(in_threads(bgr if scratch else id, detected)):
                records.append(dict(frame=number, **self._record(each)))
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
        """Yield a list for a file's records, and where to draw. The records outlive an error."""
        suffix, problem = "mp4" if is_video(path) else "jpg", None
        picture = f"pictures/{self.names[path]}.{suffix}" if self.names else None
        records: list[dict] = []
        try:
            with replacing(self.results.out / picture) if picture else nullcontext() as scratch:
                yield records, scratch
        except _FILE_ERRORS as error:
            problem = _blame(path, error)
        where = dict(path=str(path), picture=None if problem else picture)
        self.results.add(path, [where | record for record in records], problem)

    def _frame(self, path: Path, pixels: np.ndarray) -> _Frame:
        return _Frame(path, pixels, self.predictor.prepare(pixels))

    def _detect(self, frames: Iterable[_Frame]) -> Iterator[_Detected]:
        for batch in _batches(frames, self.predictor.batch_size):
            inputs = [frame.prepared for frame in batch]
            kept = [each[each.scores >= self.score_thr] for each in self.predictor(inputs)]
            before = (
                self.predictor(inputs, suppress=False) if self.candidates else [None] * len(kept)
            )
            yield from map(_Detected, batch, kept, before)

    def _record(self, detected: _Detected) -> dict[str, Any]:
        frame, detections, _ = detected
        names = {key: name for key, name in _JSON_NAMES.items() if name in detections}
        columns = [detections[name].tolist() for name in names.values()]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        listed = [{"class": self.predictor.classes[row["label"]], **row} for row in rows]
        height, width = frame.prepared["ori_shape"]
        return dict(width=width, height=height, detections=listed)

    def _picture(self, detected: _Detected, max_side: int) -> Image.Image:
        frame, detections, candidates = detected
        pixels = np.ascontiguousarray(frame.pixels, np.uint8)
        image = Image.frombuffer("RGB", pixels.shape[1::-1], pixels, "raw", "BGR", 0, 1)
        panels = [detections]
        if candidates is not None:
            shown = candidates[candidates.scores >= min(_CANDIDATE_SCORE, self.score_thr)]
            panels.insert(0, InstanceData(bboxes=shown.bboxes, labels=shown.labels))
        zoom = np.clip(max(image.size), _MIN_SIDE, max_side) / max(image.size)
        classes = self.predictor.classes
        drawn = [draw_detections(image, each, classes, zoom) for each in panels]
        return grid([drawn]) if len(drawn) > 1 else drawn[0]


def _batches(frames: Iterable[_Frame], size: int) -> Iterator[list[_Frame]]:
    """Group frames. Those before a damaged part of a video are still given."""
    batch: list[_Frame] = []
    try:
        for frame in frames:
            batch.append(frame)
            if len(batch) == size or sum(each.pixels.size for each in batch) > 3 * _BATCH_PIXELS:
                yield batch
                batch = []
    except _FILE_ERRORS:
        yield batch
        raise
    yield batch


def _blame(path: Path, error: BaseException) -> str:
    cause = " ".join(str(error).split()) or "it is too large for the memory."
    return cause if str(path) in cause else f"{path}: {cause}"
