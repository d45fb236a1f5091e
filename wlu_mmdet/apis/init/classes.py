"""Choose the classes to learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...datasets.labels import LabelledImage, match_classes, name_key
from .splits import Part


@dataclass
class Classes:
    learnt: tuple[str, ...]
    ignored: tuple[str, ...]  # which count neither way
    omitted: tuple[str, ...]  # which are background, because --classes does not name them

    def settings(self) -> dict[str, tuple[str, ...]]:
        """Return what a dataset and a metric must be told, beside the classes to learn."""
        settings = dict(ignore_classes=self.ignored, omit_classes=self.omitted)
        return {key: names for key, names in settings.items() if names}

    def only_learnt(self, images: Sequence[LabelledImage]) -> list[LabelledImage]:
        keys = set(map(name_key, self.learnt))
        return [replace(i, boxes=[b for b in i.boxes if name_key(b.name) in keys]) for i in images]


def choose_classes(
    splits: Mapping[str, Part], wanted: Sequence[str], ignore: Sequence[str], notes: list[str]
) -> Classes:
    """Take the ``wanted`` classes, or all with training boxes, in the file's order.

    Spellings of one class are merged.
    """
    labels = splits["train"].labels
    boxed = set(map(name_key, labels.class_counts()))
    known: dict[str, str] = {}
    for name in (name for split in splits.values() for name in split.labels.category_ids):
        if (kept := known.setdefault(name_key(name), name.strip())) != name:
            notes.append(f"Class {name!r} is read as {kept!r}.")
    for option, names in (("--classes", wanted), ("--ignore", ignore)):
        if unknown := [name for name in names if name_key(name) not in known]:
            raise ValueError(
                f"{option}: the labels have no {unknown[0]!r}, only {[*known.values()]}."
            )
    if empty := [name for name in wanted if name_key(name) not in boxed]:
        raise ValueError(f"--classes: {empty[0]!r} has no training boxes.")

    ignored = dict.fromkeys(map(name_key, ignore))
    learnt = dict.fromkeys(map(name_key, wanted)) or [
        key for key in known if key in boxed and key not in ignored
    ]
    rest = [key for key in known if key not in learnt and key not in ignored]
    classes = Classes(
        *(tuple(known[key] for key in keys) for keys in (learnt, ignored, rest if wanted else ()))
    )
    notes += [f"Boxes of {name!r} count neither way." for name in classes.ignored]
    why = "is not among --classes" if wanted else "has no training boxes"
    notes += [f"Class {known[key]!r} {why}, and is left out." for key in rest]
    for split in splits.values() if learnt else ():
        match_classes(split.labels, classes.learnt, classes.ignored, classes.omitted)
    return classes
