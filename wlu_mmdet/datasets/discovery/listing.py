"""List the files of the dataset that a path belongs to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..formats.reading import IMAGE_SUFFIXES, files_in
from .words import is_role, is_split

# Suffixes of files that are neither images nor labels. Unused files of these are not reported.
_QUIET = {"", ".cache", ".cfg", ".data", ".labels", ".log", ".md", ".names", ".pth", ".py", ".yaml"}


def absolute(path: Path) -> Path:
    """Return an absolute path, without resolving links: the name of a link may give a split."""
    return Path(os.path.normpath(path.absolute()))


def is_image(path: Path) -> bool:
    """Return whether a path has the suffix of an image file."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_below(path: Path, folder: Path) -> bool:
    """Return ``path.is_relative_to(folder)``, but about ten times faster."""
    return path.parts[: len(folder.parts)] == folder.parts


def root_of(folder: Path) -> Path:
    """Return the dataset's root: ``folder`` without trailing parts such as ``labels/train``."""
    while is_role(folder.name) or is_split(folder.name):
        folder = folder.parent
    return folder


class Listing:
    """All files of the dataset that ``source`` belongs to.

    Args:
        source: A folder, which is listed recursively, or a file, whose folder is listed. Related
            folders, such as ``images`` beside ``labels``, are listed too.
        folder: The image folder, if it is somewhere else.
    """

    def __init__(self, source: Path, folder: Path | None = None) -> None:
        start = source if source.is_dir() else source.parent
        self.root, self.folder = root_of(start), folder if folder and folder.is_dir() else None
        self.files: dict[Path, None] = {}
        self._trees: set[Path] = set()
        self._roots: set[Path] = set()
        self.add(start)
        if self.folder:
            self._add_tree(self.folder)
        elif not any(map(is_image, self.files)):
            self._add_tree(self.root)
            if self.root == start:
                self._add_parts(start.parent)

    def add(self, folder: Path) -> None:
        """List a further folder, and the related folders of its dataset."""
        self._add_tree(folder)
        if (root := root_of(folder)) != folder:
            self._add_parts(root)
        # Add parallel folders, such as `labels/day` for `images/day`.
        if role := next((parent for parent in root.parents if is_role(parent.name)), None):
            for other in sorted(role.parent.glob("*")):
                if is_role(other.name):
                    self._add_tree(other / root.relative_to(role))

    def _add_parts(self, root: Path) -> None:
        if root not in self._roots:
            self._roots.add(root)
            for part in sorted(root.glob("[!.]*")):
                if part.is_file():
                    self.files[part] = None
                elif is_role(part.name) or is_split(part.name):
                    self._add_tree(part)

    def _add_tree(self, folder: Path) -> None:
        if self._trees.isdisjoint([folder, *folder.parents]):
            self._trees.add(folder)
            self.files.update(dict.fromkeys(files_in(folder)))

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """Return the files that have one of these lower-case suffixes, in any case."""
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def images(self) -> list[Path]:
        """Return the image files."""
        return [file for file in self.files if is_image(file)]


def account_for(files: Iterable[Path], reasons: Mapping[Path, str]) -> list[str]:
    """Return warnings that say why ``files`` are in no split, one warning for each reason.

    A file that is not in ``reasons`` gets a general reason, by its suffix.
    """
    groups = defaultdict(list)
    for file in files:
        suffix = file.suffix.lower()
        if file in reasons:
            groups[reasons[file]].append(file)
        elif is_image(file):
            groups["images that no split's labels or lists name"].append(file)
        elif suffix in (".json", ".txt", ".xml"):
            if not file.name.upper().startswith(("README", "LICENSE")):
                groups[f"{suffix} files that are not the labels of a split"].append(file)
        elif suffix not in _QUIET:
            groups[f"{suffix} files, a format that is not read"].append(file)
    return [
        f"Left out: {len(group):,} {reason}: {some(group)}." for reason, group in groups.items()
    ]


def some(items: Iterable[object]) -> str:
    """Return the first three items, joined by commas, and "..." if there are more."""
    names = list(map(str, items))
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
