"""``predictions.json``, and the journal that lets an interrupted run go on."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.files import require_free, write_text

FORMAT_VERSION = 2
_RESULTS, _JOURNAL = "predictions.json", ".unfinished.jsonl"
OUTPUTS = ("pictures", "coco", "yolo", "predictions.csv")


def _journal(out: Path) -> list[dict]:
    """Return the job, and then an entry for each file that is done."""
    entries = []
    with contextlib.suppress(OSError, ValueError):  # a kill can cut the last line short
        for line in (out / _JOURNAL).read_bytes().splitlines():
            entries.append(json.loads(line))
    return entries


def written_files(out: Path) -> set[Path]:
    """List what earlier runs wrote into the ``OUTPUTS`` of ``out``, and none of the user's own."""
    records, listed = [record for entry in _journal(out)[1:] for record in entry["images"]], []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # none, or not ours
        results = json.loads((out / _RESULTS).read_bytes())
        records, listed = records + results["images"], results.get("files", [])
    records = [record for record in records if isinstance(record, dict) and "path" in record]
    named = {*listed, *(record.get("picture") for record in records)}
    # Format 1 named a picture after its image, suffix and all.
    images = {Path(record["path"]).name for record in records if "picture" not in record}
    files = [file for name in OUTPUTS for file in [out / name, *(out / name).rglob("*")]]
    return {f for f in files if f.relative_to(out).as_posix() in named or f.stem in images}


class Results:
    """What is known of each input file. An entry is on disk as soon as it is added.

    Args:
        job: All that decides the results. An unfinished run of the same job is taken up.
        outputs: Those of ``OUTPUTS`` that it writes.
    """

    def __init__(
        self,
        out: Path,
        job: dict[str, Any],
        inputs: list[Path],
        outputs: list[str],
        overwrite: bool,
    ) -> None:
        earlier = _journal(out)
        resumes = earlier[:1] == [job] and not overwrite
        if not resumes:
            require_free(
                *(out / name for name in (_RESULTS, _JOURNAL, *outputs)), overwrite=overwrite
            )
            stale = written_files(out)
            folders = [(out / name).resolve() for name in outputs]
            folders += [file.parent.resolve() for file in stale if file.parent != out]
            parents = {folder for path in inputs for folder in path.absolute().parents}
            if {folder.resolve() for folder in parents} & set(folders):
                raise ValueError(
                    f"Some inputs lie where results go, in {out}. Choose another --out."
                )
            for file in [*stale, out / _RESULTS]:
                file.unlink(missing_ok=True)
        self.out, self.job, self.inputs = out, job, inputs
        self.entries = {entry["path"]: entry for entry in earlier[1:] if resumes}
        write_text(out / _JOURNAL, "".join(map(_line, [job, *self.entries.values()])))

    def pending(self) -> list[Path]:
        """The inputs that are not done, that failed, or that have changed since."""
        done = {path: entry["stamp"] for path, entry in self.entries.items() if not entry["error"]}
        return [path for path in self.inputs if done.get(str(path), ()) != _stamp(path)]

    def add(self, path: Path, images: list[dict], error: str | None = None) -> None:
        entry = dict(path=str(path), stamp=_stamp(path), images=images, error=error)
        with (self.out / _JOURNAL).open("a", encoding="ascii") as journal:
            journal.write(_line(entry))
        self.entries[str(path)] = entry

    def save(self, convert: Callable[[list[dict]], list[Path]]) -> dict[str, Any]:
        """Write ``predictions.json``, with any inputs that are still to do as ``unfinished``.

        If there are none, ``convert`` writes the records in another format, and lists its files.
        """
        names = list(map(str, self.inputs))
        entries = [self.entries[name] for name in names if name in self.entries]
        results = dict(
            format_version=FORMAT_VERSION,
            intervals=self.job["intervals"],
            images=(images := [image for entry in entries for image in entry["images"]]),
            failed=[dict(path=e["path"], error=e["error"]) for e in entries if e["error"]],
        )
        if unfinished := [name for name in names if name not in self.entries]:
            results["unfinished"] = unfinished
        elif files := convert(images):
            results["files"] = [file.relative_to(self.out).as_posix() for file in files]
        write_text(self.out / _RESULTS, json.dumps(results, ensure_ascii=False))
        if not unfinished:
            (self.out / _JOURNAL).unlink()
        return results


def _line(entry: dict) -> str:
    return json.dumps(entry) + "\n"


def _stamp(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else None
