"""Find the images and videos among a command's arguments, and name their pictures."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from ...data.formats.reading import files_in
from ...data.images import IMAGE_SUFFIXES

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(paths: Sequence[Path], skip: Path) -> dict[Path, Path]:
    """Give each file that is not in ``skip`` a relative name that no other has."""
    names: dict[Path, Path] = {}
    taken: set[str] = set()
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        for file in files_in(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES) if path.is_dir() else [path]:
            if file != path and file.resolve().is_relative_to(skip.resolve()):
                continue
            name = wanted = file.relative_to(path) if path.is_dir() else Path(file.name)
            while str(name).casefold() in taken:  # as some file systems compare
                name = wanted.with_stem(f"{name.stem}_{len(taken)}")
            taken.add(str(name).casefold())
            names.setdefault(file, name)
    if not names:
        raise ValueError(f"There are no images or videos in {', '.join(map(str, paths))}.")
    return names


class Video:
    """A video file's frames, in BGR. One that ends early raises ``ValueError`` at its end."""

    def __init__(self, path: Path) -> None:
        self.path, self._capture = path, cv2.VideoCapture(str(path.resolve()))
        self.fps = self._capture.get(cv2.CAP_PROP_FPS) or 25
        self.expected = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        while (frame := self._capture.read()[1]) is not None:
            count += 1
            yield frame
        self._capture.release()
        if not count:
            raise ValueError(f"{self.path} is not a video, or is damaged.")
        if count < 0.9 * self.expected - 1:  # some containers only estimate their length
            raise ValueError(
                f"{self.path} is damaged: it ends at frame {count} of {self.expected}."
            )
