"""``predictions.json``, and the journal that lets an interrupted run go on."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ...files import require_free, write_text

FORMAT_VERSION = 2
_RESULTS, _JOURNAL = "predictions.json", ".unfinished.jsonl"


def _journal(out: Path) -> list[dict]:
    """Return the job, and then an entry for each file that is done."""
    entries = []
    with contextlib.suppress(OSError, ValueError):  # a kill can cut the last line short
        for line in (out / _JOURNAL).read_bytes().splitlines():
            entries.append(json.loads(line))
    return entries


def written_pictures(out: Path) -> set[Path]:
    """List the pictures that earlier runs wrote into ``out``, and none of the user's own."""
    records = [record for entry in _journal(out)[1:] for record in entry["images"]]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # none, or not ours
        records += json.loads((out / _RESULTS).read_bytes())["images"]
    # A picture is named after its image, where a record does not say.
    records = [record for record in records if isinstance(record, dict) and "path" in record]
    named = {record.get("picture") for record in records}
    images = {Path(record["path"]).name for record in records if "picture" not in record}
    pictures = (out / "pictures").rglob("*")
    return {p for p in pictures if p.relative_to(out).as_posix() in named or p.stem in images}


class Results:
    """What is known of each input file. An entry is on disk as soon as it is added.

    Args:
        job: All that decides the results. An unfinished run of the same job is taken up.
    """

    def __init__(self, out: Path, job: dict[str, Any], inputs: list[Path], overwrite: bool) -> None:
        earlier = _journal(out)
        resumes = earlier[:1] == [job] and not overwrite
        if not resumes:
            require_free(out / _RESULTS, out / "pictures", out / _JOURNAL, overwrite=overwrite)
            stale = written_pictures(out)
            if {path.resolve() for path in stale} & {path.resolve() for path in inputs}:
                raise ValueError(f"The inputs are pictures in {out}. Choose another --out.")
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

    def save(self) -> dict[str, Any]:
        """Write ``predictions.json``, with any inputs that are still to do as ``unfinished``."""
        names = list(map(str, self.inputs))
        entries = [self.entries[name] for name in names if name in self.entries]
        results = dict(
            format_version=FORMAT_VERSION,
            intervals=self.job["intervals"],
            images=[image for entry in entries for image in entry["images"]],
            failed=[dict(path=e["path"], error=e["error"]) for e in entries if e["error"]],
        )
        if unfinished := [name for name in names if name not in self.entries]:
            results["unfinished"] = unfinished
        write_text(self.out / _RESULTS, json.dumps(results, ensure_ascii=False))
        if not unfinished:
            (self.out / _JOURNAL).unlink()
        return results


def _line(entry: dict) -> str:
    return json.dumps(entry) + "\n"


def _stamp(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else None
