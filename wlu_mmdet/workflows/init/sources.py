"""Find the splits in a dataset's folder."""

import re
from pathlib import Path
from typing import NamedTuple

from ...data.formats import yolo
from ...data.formats.reading import files_in
from ...data.labels import LabelError

_SPLITS = dict(
    train="train", training="train", val="val", valid="val", validation="val", test="test"
)


class Source(NamedTuple):
    """The arguments of ``read_labels``."""

    path: Path
    split: str | None = None


def find_splits(path: Path) -> dict[str, Source]:
    """Return a ``train`` source, and ``val`` and ``test`` ones if there are any."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    for file in sorted(path.glob("*.y*ml")) if path.is_dir() else [path]:
        if file.suffix.lower() in (".yaml", ".yml") and "names" in (
            settings := yolo.read_settings(file)
        ):
            keys = {_SPLITS.get(key.lower()): key for key, value in settings.items() if value}
            if "train" in keys:
                return {split: Source(file, key) for split, key in keys.items() if split}
    if not path.is_dir():
        return dict(train=Source(path))

    lists = [file for file in path.glob("ImageSets/Main/*.txt") if file.stem.lower() in _SPLITS]
    jsons = [file for file in files_in(path, {".json"}) if len(file.relative_to(path).parts) <= 3]
    jsons = [file for file in jsons if file.name.startswith("instances")] or jsons
    folders = [each for each in [*path.glob("*"), *path.glob("labels/*")] if each.is_dir()]
    for candidates in (lists, jsons, folders):
        named: dict[str, list[Path]] = {}
        for candidate in sorted(candidates):
            words = re.findall("[a-z]+", str(candidate.relative_to(path)).lower())
            if split := next((_SPLITS[word] for word in words[::-1] if word in _SPLITS), None):
                named.setdefault(split, []).append(candidate)
        if "train" not in named and len(candidates) == 1 and candidates is jsons:
            named = dict(train=jsons)
        if "train" in named:
            for split, found in named.items():
                if len(found) > 1:
                    cause = f"{found[0]} and {found[1]} could be `{split}`. Give --train, --val."
                    raise LabelError(path, "", cause)
            return {split: Source(found[0]) for split, found in named.items()}
    if jsons and not files_in(path, {".xml", ".txt"}):
        cause = "no JSON file is named `train`. Give COCO files, not labelme's own, with --train."
        raise LabelError(path, "", cause)
    return dict(train=Source(path))
