"""Choose the classes to learn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...datasets.labels import LabelledImage, match_classes, name_key
from .splits import Part


@dataclass
class Classes:
    """The class names of a dataset, grouped by how training treats them."""

    learnt: tuple[str, ...]
    ignored: tuple[str, ...]  # their boxes are neither objects nor background
    omitted: tuple[str, ...]  # treated as background, because --classes does not name them

    def settings(self) -> dict[str, tuple[str, ...]]:
        """Return the non-empty ``ignore_classes`` and ``omit_classes`` for a dataset or metric."""
        settings = dict(ignore_classes=self.ignored, omit_classes=self.omitted)
        return {key: names for key, names in settings.items() if names}

    def only_learnt(self, images: Sequence[LabelledImage]) -> list[LabelledImage]:
        """Return copies of the images that keep only the boxes of the classes to learn."""
        keys = set(map(name_key, self.learnt))
        return [replace(i, boxes=[b for b in i.boxes if name_key(b.name) in keys]) for i in images]


def choose_classes(
    splits: dict[str, Part], requested: Sequence[str], ignore: Sequence[str], notes: list[str]
) -> Classes:
    """Decide which classes to learn, ignore and omit. Different spellings of a name are merged.

    Args:
        splits: The dataset's splits by name, including ``train``. One that has none of the
            classes to learn is removed.
        requested: The classes to learn, in order. If empty, all classes that have training boxes
            and are not ignored, in the order of the label file.
        ignore: Classes whose boxes are neither objects nor background.
        notes: Messages for the user are appended to this list.

    Returns:
        The three groups of class names.
    """
    labels = splits["train"].labels
    with_boxes = set(map(name_key, labels.class_counts()))
    spellings: dict[str, str] = {}
    for name in (name for split in splits.values() for name in split.labels.category_ids):
        if (kept := spellings.setdefault(name_key(name), name.strip())) != name:
            notes.append(f"Class {name!r} is read as {kept!r}.")
    for option, names in (("--classes", requested), ("--ignore", ignore)):
        if unknown := [name for name in names if name_key(name) not in spellings]:
            raise ValueError(
                f"{option}: the labels have no {unknown[0]!r}, only {[*spellings.values()]}."
            )
    if empty := [name for name in requested if name_key(name) not in with_boxes]:
        raise ValueError(f"--classes: {empty[0]!r} has no training boxes.")

    ignored = dict.fromkeys(map(name_key, ignore))
    learnt = dict.fromkeys(map(name_key, requested)) or [
        key for key in spellings if key in with_boxes and key not in ignored
    ]
    rest = [key for key in spellings if key not in learnt and key not in ignored]
    classes = Classes(
        *(
            tuple(spellings[key] for key in keys)
            for keys in (learnt, ignored, rest if requested else ())
        )
    )
    notes += [f"Boxes of {name!r} are ignore regions." for name in classes.ignored]
    why = "is not among --classes" if requested else "has no training boxes"
    notes += [f"Class {spellings[key]!r} {why}, and is left out." for key in rest]
    for name, split in list(splits.items()) if learnt else ():
        if set(learnt).isdisjoint(map(name_key, split.labels.class_counts())):
            notes.append(f"The `{name}` split has no box of a class to train, and is left out.")
            del splits[name]
        else:
            match_classes(split.labels, classes.learnt, classes.ignored, classes.omitted)
    return classes
