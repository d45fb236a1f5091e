"""The syntax of a Darknet ``.cfg``."""

from dataclasses import dataclass, field
from pathlib import Path

_ALIASES = dict(network="net", conv="convolutional", max="maxpool", avg="avgpool")
_LARGEST = 2**15  # far above any real side, stride or count of filters


@dataclass
class Section:
    """A ``[kind]`` and its options. An option without a ``default`` is required."""

    line: int
    kind: str
    options: dict[str, str] = field(default_factory=dict)

    def text(self, key: str, default: object = None) -> str:
        if key not in self.options and default is None:
            raise ValueError(f"it lacks {key!r}.")
        return self.options.get(key, str(default))

    def integers(self, key: str, default: object = None, least: int = -_LARGEST) -> list[int]:
        values = self.numbers(key, default, least)
        if not all(value.is_integer() for value in values):
            raise self.refusal(key, "must be whole")
        return [int(value) for value in values]

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        self.number(key, default, least)
        return self.integers(key, default)[0]

    def numbers(
        self, key: str, default: object = None, least: float = 0, most: float = _LARGEST
    ) -> list[float]:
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
        value, *others = self.numbers(key, default, least, most)
        if others:
            raise self.refusal(key, "must be one number")
        return value

    def refusal(self, key: str, reason: str = "is not supported") -> ValueError:
        return ValueError(f"{key}={self.options.get(key, '(its default)')} {reason}.")


def read_sections(path: Path) -> list[Section]:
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
