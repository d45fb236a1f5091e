"""Find an image by the longest matching end of a path."""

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
_SUFFIXES = (".txt", ".xml")  # of labels, which a list may name in place of their images


def written_path(text: str) -> PurePosixPath:
    """Read a path that any system may have written."""
    return PurePosixPath(text.replace("\\", "/"))


def key_of(path: PurePath) -> Key:
    """What the paths of an image and of its labels have in common.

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
    """The images of a dataset in ``root``, under every end of their paths."""

    def __init__(self, images: Iterable[Path], root: Path) -> None:
        self.root = root
        self._ends: dict[Key, list[Path]] = defaultdict(list)
        for image in images:
            key = key_of(image)
            for start in range(len(key)):
                self._ends[key[start:]].append(image)

    def matches(self, path: PurePath) -> tuple[int, list[Path]]:
        """Return the length of the longest end of ``path`` that images share, and those images."""
        key = key_of(path)
        for start in range(len(key)):
            if images := self._ends.get(key[start:]):
                return len(key) - start, images
        return 0, []

    def find(self, path: PurePath, asker: Path, split: str | None = None) -> Path | None:
        """Return the image that the file ``asker``, of ``split``, means by ``path``.

        Of images that match equally far, take the one of that split, nearest to the asker, where
        images belong, and spelt most alike. Raise ``LabelError`` if that leaves several.
        """
        images = self.matches(path)[1]
        if len(images) < 2:
            return images[0] if images else None
        home = key_of(asker)[:-1]

        def rank(image: Path) -> tuple[int, ...]:
            folders, own = self.folders(image), key_of(image)[:-1]
            return (
                bool(split) and split_of(folders) == split,
                sum(itertools.takewhile(bool, map(operator.eq, home, own))),
                image.name.lower() == path.name.lower(),
                image.stem == path.stem,
                image.parts[-len(path.parts) :] == path.parts and len(path.parts) > 1,
                own == home,
                any(is_role(name) and "im" in name.lower() for name in folders),
            )

        ranks = list(map(rank, images))
        highest = max(ranks)
        best = [image for image, own in zip(images, ranks, strict=True) if own == highest]
        if len(best) > 1:
            cause = f"its image could be any of {some(best)}. Give --images, or rename all but one."
            raise LabelError(asker, "" if path == asker else str(path), cause)
        return best[0]

    def folders(self, path: Path) -> Key:
        """Return the names of the folders between the dataset's root and a file."""
        if is_below(path, self.root):
            return path.parts[len(self.root.parts) : -1]
        return Path(os.path.relpath(path.parent, self.root)).parts
