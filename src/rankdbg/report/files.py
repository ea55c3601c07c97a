"""Saves reports, and opens them again."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict, cast

import msgspec

from rankdbg.analysis.diagnosis import diagnose
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import FORMAT, Finding, Line, Measures, Report, Snapshot
from rankdbg.common.system.files import write_atomically
from rankdbg.errors import UsageError

_IN_A_PAGE = re.compile(r'<script type="application/json" id="report">(.*?)</script>', re.DOTALL)
_HOW_TO_GET_ONE = "`run --report FILE` writes one."


class _Header(TypedDict):
    format: int


class _Coded(TypedDict, total=False):
    cause: str


class _StoredFinding(_Coded):
    """Of any release: an earlier one wrote no cause, and a later one may know more kinds and causes."""

    kind: str
    ranks: list[int]
    message: str
    where: list[Line]


class _Optional(Measures, total=False):
    notes: list[str]
    note_codes: list[str]
    snapshot: Snapshot | None


class _StoredReport(_Header, _Optional):
    findings: list[_StoredFinding]


def check_names(names: list[str]) -> None:
    for path in map(Path, names):
        if path.suffix.lower() not in (".json", ".html"):
            raise UsageError(f"--report cannot tell what {path} is to be.", "End it in .json or .html.")
        existing = next(folder for folder in path.absolute().parents if folder.exists())
        if path.is_dir() or not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise UsageError(
                f"--report cannot write {path}.", "Name a file in a folder that you can write to."
            )


def save(report: Report, name: str) -> None:
    if name.lower().endswith(".html"):
        from rankdbg.report import page

        text = page.render(report)
    else:
        text = json.dumps(report) + "\n"
    write_atomically(Path(name), text.encode(errors="backslashreplace"))


def load(name: str) -> Report:
    return checked(_read(name), name)


def checked(stored: object, name: str) -> Report:
    """A report of any release, in today's form. `name` is for the errors."""
    try:
        version = msgspec.convert(stored, _Header)["format"]
    except (msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"{name} is not a report of rankdbg's: {error}.", _HOW_TO_GET_ONE) from None
    if version > FORMAT:
        raise UsageError(f"{name} has format {version}, which is newer than this rankdbg.", "Upgrade it.")
    try:
        # The converted copy lacks the keys that a later release has added, so it only serves as a check.
        report = msgspec.convert(stored, _StoredReport)
        for text in _rank_sets_in(report):
            ranksets.parse(text)
    except (msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"{name} is damaged: {str(error).rstrip('.')}.", _HOW_TO_GET_ONE) from None
    return _completed(cast(Report, stored))


def _read(name: str) -> object:
    try:
        data = Path(name).read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
        in_a_page = _IN_A_PAGE.search(text) if text.lstrip()[:1] == "<" else None
        return json.loads(in_a_page[1] if in_a_page else text)  # msgspec refuses the surrogates of odd names
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{name} is not a whole report: line {error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{name} is not a report of rankdbg's.", _HOW_TO_GET_ONE) from None


def _rank_sets_in(report: _StoredReport) -> Iterator[str]:
    if pace := report.get("pace"):
        yield from filter(None, [pace["late"], *(row["ranks"] for row in pace["rows"])])
    if not (snapshot := report.get("snapshot")):
        return
    yield from snapshot.get("worlds", ())
    yield from (*snapshot.get("tasks", {}).values(), *snapshot.get("names", {}).values())
    for cohort in snapshot["cohorts"]:
        yield cohort["ranks"]
        if wait := cohort["wait"]:
            yield from (call["peers"] for call in (wait, *wait.get("batch", ())) if call["peers"])
        if cohort["ending"] and (scene := cohort["ending"].get("scene")):
            yield from (each["ranks"] for each in scene["peers"])
            yield from (each["ranks"] for each in scene["models"])
            yield from (each["ranks"] for each in scene.get("memory", ()))


def _completed(stored: Report) -> Report:
    """What was found at the time stands. Today's diagnosis of the snapshot fills in the rest."""
    snapshot = stored.get("snapshot")
    fresh: Report = {"format": FORMAT, "findings": [], "notes": [], "snapshot": None}
    fresh = diagnose(snapshot) if snapshot else fresh
    findings = [_with_a_cause(each, fresh["findings"]) for each in stored["findings"]]
    report: Report = {**fresh, "findings": findings or fresh["findings"]}
    report.update({key: stored[key] for key in Measures.__optional_keys__ & stored.keys()})  # type: ignore[literal-required,typeddict-item]
    if notes := stored.get("notes"):
        known = dict(zip(fresh["notes"], fresh.get("note_codes", ()), strict=True))
        report["notes"] = notes
        report["note_codes"] = stored.get("note_codes") or [known.get(note, "unknown") for note in notes]
    return report


def _with_a_cause(stored: Finding, fresh: list[Finding]) -> Finding:
    same = (
        each["cause"] for each in fresh if (each["kind"], each["ranks"]) == (stored["kind"], stored["ranks"])
    )
    otherwise = next(same, "non-finite" if stored["kind"] == "nan" else "unknown")
    return {**stored, "cause": stored.get("cause", otherwise)}
