"""Parse the syntax of a Darknet ``.cfg``."""

from dataclasses import dataclass, field
from pathlib import Path

_ALIASES = dict(network="net", conv="convolutional", max="maxpool", avg="avgpool")
_LARGEST = 2**15  # far above any real image size, stride or number of filters


@dataclass
class Section:
    """A ``[kind]`` section and its options.

    The methods that read an option raise ``ValueError`` if the option is missing and has no
    ``default``, or if a value is outside [``least``, ``most``].
    """

    line: int
    kind: str
    options: dict[str, str] = field(default_factory=dict)

    def text(self, key: str, default: object = None) -> str:
        """Return an option as text."""
        if key not in self.options and default is None:
            raise ValueError(f"it lacks {key!r}.")
        return self.options.get(key, str(default))

    def integers(self, key: str, default: object = None, least: int = -_LARGEST) -> list[int]:
        """Return an option's comma-separated integers."""
        values = self.numbers(key, default, least)
        if not all(value.is_integer() for value in values):
            raise self.refusal(key, "must be whole")
        return [int(value) for value in values]

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Return an option that is one integer."""
        self.number(key, default, least)  # checks that there is one value, and its range
        return self.integers(key, default)[0]

    def numbers(
        self, key: str, default: object = None, least: float = 0, most: float = _LARGEST
    ) -> list[float]:
        """Return an option's comma-separated numbers."""
        parts = self.text(key, default).strip(",").split(",")
        try:
            values = [float(part) for part in parts]
        except ValueError:
            raise self.refusal(key, "must be numeric") from None
        if not all(least <= value <= most for value in values):
            raise self.refusal(key, f"must be between {least} and {most}")
        return values

    def number(
        self, key: str, default: float | None = None, least: float = 0, most: float = _LARGEST
    ) -> float:
        """Return an option that is one number."""
        value, *others = self.numbers(key, default, least, most)
        if others:
            raise self.refusal(key, "must be one number")
        return value

    def refusal(self, key: str, reason: str = "is not supported") -> ValueError:
        """Return the error to raise for an invalid option."""
        return ValueError(f"{key}={self.options.get(key, '(its default)')} {reason}.")


def read_sections(path: Path) -> list[Section]:
    """Return the sections of a ``.cfg`` file, in order."""
    sections: list[Section] = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
        text = "".join(line.split("#")[0].split())
        if text.startswith("["):
            kind = text.strip("[]")
            sections.append(Section(number, _ALIASES.get(kind, kind)))
        elif text and not text.startswith(";"):
            key, equals, value = text.partition("=")
            if not (sections and equals):
                raise ValueError(f"{path}, line {number}: not a [section] or a key=value in one.")
            sections[-1].options.setdefault(key, value)  # Darknet takes the first
    return sections
