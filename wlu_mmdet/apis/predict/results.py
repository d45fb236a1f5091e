"""``predictions.json``, and the journal from which it is made and an interrupted run goes on."""

import base64
import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import replacing, require_free
from .tally import Tally
from .written import CHECKSUMS, record_checksums, require_unchanged

FORMAT_VERSION = 2
OUTPUTS = ("pictures", "coco", "yolo", "predictions.csv")
_RESULTS, _JOURNAL = "predictions.json", ".unfinished.jsonl"
_IMAGES_KEY = b', "images": ['  # the last key of a journal's line
_JSON_NAMES = dict(
    label="labels",
    score="scores",
    box="bboxes",
    edge_stds="edge_stds",
    edge_intervals="edge_intervals",
    size_intervals="size_intervals",
    probability="probabilities",
)


def detection_records(columns: Mapping[str, Any], classes: Sequence[str]) -> list[dict]:
    """Return one image's detections as ``predictions.json`` lists them, given their columns."""
    values = {key: columns[name].tolist() for key, name in _JSON_NAMES.items() if name in columns}
    values = {"class": [classes[label] for label in values["label"]], **values}
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _outline(text: bytes) -> Any:
    """Parse JSON without keeping the detections and counts, which can take gigabytes."""

    def outline(item: dict) -> dict | None:
        if "detections" in item and "picture" in item:
            return dict(picture=item["picture"])
        return None if "box" in item else item

    return json.loads(text, object_hook=outline)


def _journal(out: Path) -> Iterator[tuple[dict, int]]:
    """Yield the job, and then an entry for each file that is done, with each line's length."""
    # A kill can cut the last line short.
    with contextlib.suppress(OSError, ValueError), (out / _JOURNAL).open("rb") as journal:
        yield from ((_outline(line), len(line)) for line in journal if line.endswith(b"\n"))


def written_files(out: Path) -> set[Path]:
    """Return what earlier runs wrote into the ``OUTPUTS`` of ``out``, but no file of the user's."""
    records, listed = [each for entry, _ in _journal(out) for each in entry.get("images", ())], []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # none, or not ours
        results = _outline((out / _RESULTS).read_bytes())
        records, listed = records + results["images"], results.get("files", [])
    named = {*listed, *(each.get("picture") for each in records if isinstance(each, dict))}
    files = [file for name in OUTPUTS for file in [out / name, *(out / name).rglob("*")]]
    return {file for file in files if file.relative_to(out).as_posix() in named}


class Results:
    """What is known of each input file. Its records go to the disk at once, and stay only there.

    Args:
        out: The folder of the results.
        job: All that decides the results. An unfinished run of the same job is resumed.
        inputs: The files to do, in the order of the results.
        outputs: Those of ``OUTPUTS`` that the job writes.
        overwrite: Replace an earlier run's results.
    """

    def __init__(
        self, out: Path, job: dict, inputs: list[Path], outputs: list[str], overwrite: bool
    ) -> None:
        self.out, self.job, self.inputs = out, job, inputs
        self.entries: dict[str, dict] = {}  # by path: `stamp`, `error`, `count`, journal `offset`
        self.length = 0  # of the journal
        earlier = list(_journal(out))
        if earlier and earlier[0][0] == job and not overwrite:
            require_unchanged(out)
            for entry, length in earlier:
                self._index(entry, length)
        else:
            self._remove_earlier_run(outputs, overwrite)
            with replacing(out / _JOURNAL) as scratch:
                self.length = scratch.write_bytes(_encoded(job) + b"\n")

    def _remove_earlier_run(self, outputs: list[str], overwrite: bool) -> None:
        out = self.out
        require_free(*(out / name for name in (_RESULTS, _JOURNAL, *outputs)), overwrite=overwrite)
        stale = written_files(out)
        folders = {(out / name).resolve() for name in outputs}
        folders |= {file.parent.resolve() for file in stale if file.parent != out}
        parents = {folder for path in self.inputs for folder in path.absolute().parents}
        if {folder.resolve() for folder in parents} & folders:
            raise ValueError(f"Some inputs lie where results go, in {out}. Choose another --out.")
        in_the_way = [f for name in outputs for f in [out / name, *(out / name).rglob("*")]]
        pictures = out / "pictures"
        require_unchanged(out, [f for f in [*stale, *in_the_way] if not f.is_relative_to(pictures)])
        for file in [*stale, out / _RESULTS, out / CHECKSUMS]:
            file.unlink(missing_ok=True)

    def _index(self, entry: dict, length: int) -> None:
        if "path" in entry:
            count = len(entry["images"])
            self.entries[entry["path"]] = dict(entry, images=None, count=count, offset=self.length)
        self.length += length

    def pending(self) -> list[Path]:
        """Return the inputs that are not done, that failed, or that have changed since."""
        done = {path: entry["stamp"] for path, entry in self.entries.items() if not entry["error"]}
        return [path for path in self.inputs if done.get(str(path), ()) != _stamp(path)]

    def add(self, path: Path, images: list[dict], error: str | None = None) -> None:
        """Record a file's images, of which a video has several, and any error that it gave."""
        record_checksums(self.out, {each["picture"] for each in images} - {None})
        tally = b"".join(each.pop("tally") for each in images if "tally" in each)
        entry: dict[str, Any] = dict(path=str(path), stamp=_stamp(path), error=error)
        entry |= dict(tally=base64.b64encode(tally).decode(), images=images)
        with (self.out / _JOURNAL).open("r+b") as journal:
            journal.seek(self.length)
            self._index(entry, journal.write(_encoded(entry) + b"\n"))
            journal.truncate()

    def save(
        self, convert: Callable[[list[dict]], list[Path]] | None, tally: Tally | None
    ) -> tuple[int, dict]:
        """Write ``predictions.json``, with any inputs that are still to do as ``unfinished``.

        Args:
            convert: Writes the records of a finished job in another format, and lists its files.
            tally: Gives the run its counts and drift.

        Returns:
            The number of images, and all of the file but ``images``.
        """
        names = list(map(str, self.inputs))
        entries = [self.entries[name] for name in names if name in self.entries]
        failed = [dict(path=each["path"], error=each["error"]) for each in entries if each["error"]]
        summary: dict[str, Any] = dict(
            format_version=FORMAT_VERSION, intervals=self.job["intervals"], failed=failed
        )
        summary["thresholds"] = self.job["thresholds"]
        rows = {each["path"]: base64.b64decode(each["tally"]) for each in entries if each["tally"]}
        if tally and rows:
            summary |= tally.of_run({k: np.frombuffer(v, np.float32) for k, v in rows.items()})
        if unfinished := [name for name in names if name not in self.entries]:
            summary["unfinished"] = unfinished
        elif convert:
            records = [each for text in self._texts(entries) for each in json.loads(b"[%s]" % text)]
            summary["files"] = [file.relative_to(self.out).as_posix() for file in convert(records)]
        with replacing(self.out / _RESULTS) as scratch, scratch.open("wb") as file:
            file.write(_encoded(summary)[:-1] + _IMAGES_KEY)
            file.writelines(b", " * (i > 0) + text for i, text in enumerate(self._texts(entries)))
            file.write(b"]}")
        record_checksums(self.out, [_RESULTS, *summary.get("files", ())])
        if not unfinished:
            (self.out / _JOURNAL).unlink()
        return sum(entry["count"] for entry in entries), summary

    def _texts(self, entries: list[dict]) -> Iterator[bytes]:
        """Yield each entry's records as JSON text, without the brackets around them."""
        with (self.out / _JOURNAL).open("rb") as journal:
            for entry in (each for each in entries if each["count"]):
                journal.seek(entry["offset"])
                yield journal.readline().partition(_IMAGES_KEY)[2].removesuffix(b"]}\n")


def _encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")  # any file name


def _stamp(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else None
