"""Infer splits and folder roles from the names of files and folders."""

import functools
import re
from collections.abc import Iterable

SPLITS = dict(
    train="train",
    training="train",
    trainval="train",
    val="val",
    valid="val",
    validation="val",
    test="test",
    testing="test",
)
_ROLE = re.compile(r"(jpeg|png)?images?|imgs?|labels?|annotations?|anns?|xmls?|imagesets|main")


def words(name: str) -> list[str]:
    """Return the words of a name in lower case, split at capitals and at all non-letters."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


@functools.lru_cache(4096)
def is_role(name: str) -> bool:
    """Return whether a folder is named for the kind of file that it holds, as ``JPEGImages`` is."""
    return bool(_ROLE.fullmatch(name.lower()))


def is_split(name: str) -> bool:
    """Return whether a name has no letters but those of a split, as ``val2017`` does."""
    return "".join(words(name)) in SPLITS


def split_of(names: Iterable[str]) -> str | None:
    """Return the split that the parts of a path name, or None.

    A part that is only a split's name is preferred to a part that contains one. Among equals, the
    last part is taken.

    >>> split_of(["train", "test_tubes"]), split_of(["instances_val2017"]), split_of(["train_test"])
    ('train', 'val', None)
    """
    return _split_of(tuple(names))


@functools.lru_cache(4096)
def _split_of(names: tuple[str, ...]) -> str | None:
    for name in sorted(reversed(names), key=lambda name: not is_split(name)):
        name_words = ["".join(words(name))] if is_split(name) else words(name)
        if len(splits := {SPLITS[word] for word in name_words if word in SPLITS}) == 1:
            return splits.pop()
    return None
