"""The files that describe a YOLO dataset: ``data.yaml``, Darknet's ``.data``, and class names."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..formats.reading import read_bytes, read_lines
from ..labels import LabelError
from .index import written_path
from .listing import absolute, is_below, some
from .words import SPLITS, is_split

MANIFESTS = (".yaml", ".yml", ".data")
_USUAL = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")
_USUAL_NAMES = ("classes.txt", "obj.names")
_NOTHING = ("", "~", "null", "none")


class Manifest:
    """An Ultralytics ``data.yaml`` or a Darknet ``.data`` file."""

    def __init__(self, file: Path) -> None:
        self.file, self.settings = file, _settings(file)
        self._bases = [file.parent]
        if file.suffix.lower() == ".data":
            self._bases.append(file.parent.parent)  # Darknet's paths are relative to where it runs
        elif isinstance(path := self.settings.get("path"), str):
            home = written_path(path)
            self._bases = [file.parent / home, file.parent, file.parent / home.name]

    def entries(self) -> Iterable[tuple[str, str]]:
        """Yield (key, path) for each folder or image list of each split, as written in the file."""
        for key, value in self.settings.items():
            if key.lower() in SPLITS:
                yield from ((key, str(v)) for v in (value if isinstance(value, list) else [value]))

    def locate(self, entry: str) -> list[Path]:
        """Return the existing paths that ``entry`` may mean, best first.

        As in Ultralytics, leading parts of the path may be dropped. The split's name is never
        dropped: a missing ``valid/images`` must not become ``images``.
        """
        parts = written_path(entry).parts or (".",)
        last = max((i for i, part in enumerate(parts) if is_split(part)), default=len(parts) - 1)
        tails = [Path(*parts[start:]) for start in range(last + 1)]
        paths = dict.fromkeys(absolute(base / tail) for tail in tails for base in self._bases)
        return list(filter(os.path.exists, paths))

    def names(self) -> dict[int, str] | None:
        """Return the mapping from class numbers to class names, or None if there is none."""
        listed = self.settings.get("names")
        if isinstance(listed, str) and (files := self.locate(listed)) and files[0].is_file():
            listed = _listed_names(files[0])
        elif listed is None or self.file.suffix.lower() == ".data":
            return None
        names = dict(enumerate(listed)) if isinstance(listed, list) else listed
        if not isinstance(names, dict) or not all(
            str(key).isdecimal() and isinstance(name, str) for key, name in names.items()
        ):
            cause = "it must be a list of names, or map numbers to names."
            raise LabelError(self.file, "names", cause)
        if self.count() not in (None, len(names)):
            cause = f"it is {self.count()}, but there are {len(names)} names."
            raise LabelError(self.file, "nc", cause)
        return {int(key): name for key, name in names.items() if name}

    def count(self) -> int | None:
        """Return the number of classes, ``nc``, or None if the file does not give it."""
        count = self.settings.get("nc")
        if count is not None and not (str(count).isdecimal() and len(count) < 7):
            raise LabelError(self.file, "nc", f"{count!r} is not a number of classes.")
        return None if count is None else int(count)


def _settings(file: Path) -> dict[str, Any]:
    """Return the non-empty settings. Values stay text, so a class named ``no`` is not False."""
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_lines(file))
        settings = {key.strip(): value.strip() for key, _, value in pairs}
        settings["nc"] = settings.pop("classes", "")
    else:
        try:
            settings = yaml.load(read_bytes(file), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            cause = f"it is not YAML ({' '.join(str(error).split())})."
            raise LabelError(file, "", cause) from None
    items = settings.items() if isinstance(settings, dict) else ()
    return {key: value for key, value in items if str(value).lower() not in _NOTHING}


def _manifests(files: Iterable[Path]) -> list[Manifest]:
    """Return the manifests that describe classes. Skip broken ones, unless named in ``_USUAL``."""
    found = []
    for file in files:
        if file.suffix.lower() in MANIFESTS:
            with contextlib.suppress(*() if file.name.lower() in _USUAL else (LabelError,)):
                found.append(Manifest(file))
    return [manifest for manifest in found if manifest.settings.keys() & {"names", "nc"}]


def choose_manifest(files: Iterable[Path], notes: list[str]) -> Path | None:
    """Return the manifest that defines a folder's splits, or None. Append warnings to ``notes``.

    The least deeply nested manifest is preferred, then one with a usual name, then YAML.
    """

    def rank(manifest: Manifest) -> tuple[int, bool, bool]:
        file = manifest.file
        return len(file.parts), file.name.lower() not in _USUAL, file.suffix == ".data"

    def train_entries(manifest: Manifest) -> list[str]:
        return [entry for key, entry in manifest.entries() if SPLITS[key.lower()] == "train"]

    found = sorted(filter(train_entries, _manifests(files)), key=rank)
    best = [manifest for manifest in found if rank(manifest) == rank(found[0])]
    usable = [manifest for manifest in best if any(map(manifest.locate, train_entries(manifest)))]
    if not usable:
        notes += [
            f"{manifest.file}: its `train` does not exist, so its splits are not used."
            for manifest in best
        ]
        return None
    chosen = usable[0]
    if any((m.settings, m.file.parent) != (chosen.settings, chosen.file.parent) for m in usable):
        cause = f"{some(m.file for m in usable)} each describe a dataset. Give the path of one."
        raise LabelError(os.path.commonpath([m.file for m in usable]), "", cause)
    if others := [manifest.file for manifest in found if manifest is not chosen]:
        notes.append(f"{chosen.file} is read, and not {some(others)}. Give one to read it instead.")
    return chosen.file


def is_name_list(file: Path) -> bool:
    """Return whether a file is named like a list of class names, such as ``classes.txt``."""
    return file.name.lower() in _USUAL_NAMES or file.suffix.lower() in (".names", ".labels")


class ClassNames:
    """Finds the class names for YOLO label files: in the manifest, or else in the nearest file."""

    def __init__(self, files: Iterable[Path], root: Path, manifest: Manifest | None) -> None:
        above = [file for folder in root.parents[:2] for file in sorted(folder.glob("[!.]*.*"))]
        self._files = [
            file
            for file in dict.fromkeys([*files, *above])
            if is_name_list(file) or file.suffix.lower() in MANIFESTS
        ]
        self._root, self._manifest = root, manifest
        self._known: dict[Path, dict[int, str]] = {}
        self.poses = bool(manifest and "kpt_shape" in manifest.settings)

    def of(self, folder: Path) -> dict[int, str]:
        """Return the name of each class number for the label files in ``folder``."""
        if folder not in self._known:
            given = self._manifest and self._manifest.names()
            self._known[folder] = given or self._nearest(folder)
        return self._known[folder]

    def _nearest(self, folder: Path) -> dict[int, str]:
        count = self._manifest and self._manifest.count()
        inside = [parent for parent in (folder, *folder.parents) if is_below(parent, self._root)]
        groups = [[f for f in self._files if f.parent == place] for place in inside]
        groups.append([file for file in self._files if is_below(file, self._root)])
        if not count:
            groups += [[f for f in self._files if f.parent == p] for p in self._root.parents[:2]]
        for files in groups:
            manifests = _manifests(files)
            self.poses |= not self._manifest and any("kpt_shape" in m.settings for m in manifests)
            count = count or next(filter(None, map(Manifest.count, manifests)), None)
            found = {m.file: names for m in manifests if (names := m.names())}
            for file in filter(is_name_list, files if not found else ()):
                found[file] = {i: name for i, name in enumerate(_listed_names(file)) if name}
            if found:
                return _common_names(found)
        if not count:
            cause = "no data.yaml, classes.txt or .names file gives the classes of its YOLO labels."
            raise LabelError(folder, "", cause)
        return {number: f"class_{number}" for number in range(count)}


def _common_names(found: dict[Path, dict[int, str]]) -> dict[int, str]:
    """Return the class names that the files agree on. Files with a usual name take priority."""
    first, *others = [f for f in found if f.name.lower() in _USUAL + _USUAL_NAMES] or list(found)
    for other in others:
        if found[other] != found[first]:
            raise LabelError(first, "", f"it and {other} name the classes differently. Keep one.")
    return found[first]


def _listed_names(file: Path) -> list[str]:
    return "\n".join(read_lines(file)).rstrip().splitlines()
