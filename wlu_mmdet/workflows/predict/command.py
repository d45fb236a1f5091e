"""The steps of ``wlu predict``, in order."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.structures import InstanceData
from PIL import Image
from tqdm import tqdm

from ...data.images import read_image
from ...files import replacing, require_free, write_text
from ...report.drawing import draw_detections, grid
from .inputs import Video, find_inputs, is_video
from .predictor import Predictor

FORMAT_VERSION = 1
_CANDIDATE_SCORE = 0.05
_PICTURE_SIDE = 800  # smaller images are enlarged to this, so that narrow bands can be seen


def predict(
    predictor: Predictor,
    paths: Sequence[Path],
    out: Path,
    score_thr: float = 0.3,
    candidates: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write ``predictions.json`` and ``pictures/`` into ``out``, and return the former.

    A file that cannot be read is listed under ``failed``, and the others are done.
    """
    if not 0 <= score_thr <= 1:
        raise ValueError(f"The score threshold must be in [0, 1], not {score_thr:g}.")
    require_free(out / "predictions.json", out / "pictures", overwrite=overwrite)
    names = find_inputs(paths, skip=out / "pictures")
    job = _Job(predictor, score_thr, candidates)
    stills = tqdm([path for path in names if not is_video(path)], "Images", leave=False)
    for path, picture in job.run(job.readable(stills)):
        with replacing(out / "pictures" / f"{names[path]}.jpg") as scratch:
            picture.save(scratch, quality=92, subsampling=0)
    for path in filter(is_video, names):
        job.film(path, out / "pictures" / f"{names[path]}.mp4")

    post = predictor.postprocess
    results = dict(
        format_version=FORMAT_VERSION,
        intervals=vars(post.coverage) if post.calibration else None,
        images=job.records,
        failed=job.failed,
    )
    write_text(out / "predictions.json", json.dumps(results, ensure_ascii=False))
    return results


_Frame = tuple[Path, int | None, np.ndarray]  # a file, the frame's number in it, and its pixels


@dataclass
class _Job:
    predictor: Predictor
    score_thr: float
    candidates: bool
    records: list[dict] = field(default_factory=list)
    failed: list[dict] = field(default_factory=list)

    def readable(self, paths: Iterable[Path]) -> Iterator[_Frame]:
        for path in paths:
            yield from self._guarded(path, lambda path: [(path, None, read_image(path))])

    def _guarded(self, path: Path, frames: Callable[[Path], Iterable[_Frame]]) -> Iterator[_Frame]:
        try:
            yield from frames(path)
        except (OSError, ValueError) as error:
            self.failed.append(dict(path=str(path), error=str(error)))

    def run(self, frames: Iterator[_Frame]) -> Iterator[tuple[Path, Image.Image]]:
        """Record the detections of each frame, and yield its picture."""
        while batch := list(islice(frames, self.predictor.batch_size)):
            images = [pixels for *_, pixels in batch]
            results = self.predictor(images)
            before = (
                self.predictor(images, suppress=False) if self.candidates else [None] * len(batch)
            )
            for (path, number, pixels), found, raw in zip(batch, results, before, strict=True):
                found = found[found.scores >= self.score_thr]
                where = dict(path=str(path)) | ({} if number is None else dict(frame=number))
                self.records.append(dict(where, detections=self._listed(found)))
                yield path, self._picture(pixels, found, raw)

    def film(self, path: Path, target: Path) -> None:
        video = Video(path)
        frames = tqdm(video, path.name, video.expected or None, leave=False)
        pictures = self.run(
            self._guarded(path, lambda _: ((path, i, f) for i, f in enumerate(frames)))
        )
        if not (first := next(pictures, None)):
            return
        with replacing(target) as scratch:
            writer = cv2.VideoWriter(
                str(scratch), cv2.VideoWriter.fourcc(*"mp4v"), video.fps, first[1].size
            )
            for _, picture in chain([first], pictures):
                writer.write(cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR))
            writer.release()

    def _listed(self, found: InstanceData) -> list[dict]:
        names = dict(
            label="labels",
            score="scores",
            box="bboxes",
            edge_stds="edge_stds",
            edge_intervals="edge_intervals",
        )
        columns = {key: found[name].tolist() for key, name in names.items() if name in found}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [{"class": self.predictor.classes[row["label"]], **row} for row in rows]

    def _picture(
        self, pixels: np.ndarray, found: InstanceData, raw: InstanceData | None
    ) -> Image.Image:
        image = Image.fromarray(pixels[..., ::-1].astype(np.uint8))
        panels = [found]
        if raw is not None:
            raw = raw[raw.scores >= min(_CANDIDATE_SCORE, self.score_thr)]
            panels.insert(0, InstanceData(bboxes=raw.bboxes, labels=raw.labels))
        zoom = max(1, _PICTURE_SIDE / max(image.size))
        return grid(
            [[draw_detections(image, each, self.predictor.classes, zoom) for each in panels]]
        )
