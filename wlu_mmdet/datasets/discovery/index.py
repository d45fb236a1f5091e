"""Find the image that shares the longest path suffix with a given path."""

import functools
import itertools
import operator
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath

from ..formats.reading import IMAGE_SUFFIXES
from ..labels import LabelError
from .listing import is_below, some
from .words import is_role, split_of

Key = tuple[str, ...]
_SUFFIXES = (".txt", ".xml")  # a list may name label files instead of images


def written_path(text: str) -> PurePosixPath:
    """Return the path in ``text``, which may have POSIX or Windows separators."""
    return PurePosixPath(text.replace("\\", "/"))


def key_of(path: PurePath) -> Key:
    """Return the parts of a path that an image and its label file have in common.

    The key is case-folded, and lacks the file extension and folders such as ``labels``.

    >>> key_of(PurePath("Train/labels/a.txt")) == key_of(PurePath("train/JPEGImages/a.JPG"))
    True
    """
    suffix = path.suffix.lower()
    stem = path.stem if suffix in IMAGE_SUFFIXES or suffix in _SUFFIXES else path.name
    return (*_folder_key(path.parts[:-1]), _folded(stem))


@functools.lru_cache(4096)
def _folder_key(parts: Key) -> Key:
    return tuple(_folded(part) for part in parts if not is_role(part))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Index:
    """The images of the dataset in ``root``, indexed by every suffix of their ``key_of``."""

    def __init__(self, images: Iterable[Path], root: Path) -> None:
        self.root = root
        self._ends: dict[Key, list[Path]] = defaultdict(list)
        for image in images:
            key = key_of(image)
            for start in range(len(key)):
                self._ends[key[start:]].append(image)

    def matches(self, path: PurePath) -> tuple[int, list[Path]]:
        """Return the length of the longest path suffix that matches any image, and those images."""
        key = key_of(path)
        for start in range(len(key)):
            if images := self._ends.get(key[start:]):
                return len(key) - start, images
        return 0, []

    def find(self, path: PurePath, referrer: Path, split: str | None = None) -> Path | None:
        """Return the image that ``path`` refers to, or None if no image matches.

        If several images match equally well, prefer in this order: an image of the same split,
        one nearest to ``referrer``, the most similar spelling, and one in an ``images`` folder.

        Args:
            path: The path of a label file, or an image path that a label file or list contains.
            referrer: That label file or list.
            split: The split of ``referrer``, if known.

        Raises:
            LabelError: If several images still tie.
        """
        images = self.matches(path)[1]
        if len(images) < 2:
            return images[0] if images else None
        referrer_folders = key_of(referrer)[:-1]

        def rank(image: Path) -> tuple[int, ...]:
            folders, image_folders = self.folders(image), key_of(image)[:-1]
            return (
                bool(split) and split_of(folders) == split,
                sum(itertools.takewhile(bool, map(operator.eq, referrer_folders, image_folders))),
                image.name.lower() == path.name.lower(),
                image.stem == path.stem,
                image.parts[-len(path.parts) :] == path.parts and len(path.parts) > 1,
                image_folders == referrer_folders,
                any(is_role(name) and "im" in name.lower() for name in folders),
            )

        ranks = list(map(rank, images))
        highest = max(ranks)
        best = [image for image, score in zip(images, ranks, strict=True) if score == highest]
        if len(best) > 1:
            cause = f"its image could be any of {some(best)}. Give --images, or rename all but one."
            raise LabelError(referrer, "" if path == referrer else str(path), cause)
        return best[0]

    def folders(self, path: Path) -> Key:
        """Return the names of the folders between the dataset's root and a file."""
        if is_below(path, self.root):
            return path.parts[len(self.root.parts) : -1]
        return Path(os.path.relpath(path.parent, self.root)).parts
