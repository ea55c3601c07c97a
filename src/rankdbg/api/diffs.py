"""Compares two stored traces."""

from __future__ import annotations

import contextlib
import shlex
from pathlib import Path

from rankdbg.analysis.diff.comparison import Comparison
from rankdbg.analysis.diff.runs import Run
from rankdbg.common.domain import libraries
from rankdbg.common.formats.snapshots import FORMAT, Finding, Report, Snapshot
from rankdbg.common.protocol import trace
from rankdbg.hub.server import sources
from rankdbg.report import excerpts, traces


def compare(first: str, second: str, measures_all: bool = False) -> Report:
    """With `measures_all`, the report has the errors of all steps, also after the first difference."""
    reference, run = traces.load(first), traces.load(second)
    if reference.name == run.name:
        reference.name, run.name = first, second
    comparison = Comparison(reference, run, measures_all)
    comparison.advance(is_over=True)
    findings, notes = [each.as_finding(run.size) for each in comparison.differences], comparison.notes()
    snapshot: Snapshot = {
        "command": shlex.join(["rankdbg", "diff", first, second]),
        "seconds": 0,
        "cohorts": [],
        "hosts": {},
        "launchers": [],
        "sources": _sources_for(findings, run),
        "unseen": [],
    }
    return {
        "format": FORMAT,
        "findings": findings,
        "notes": [each.text for each in notes],
        "note_codes": [each.code for each in notes],
        "snapshot": snapshot,
        "comparison": comparison.summary(),
    }


def _sources_for(findings: list[Finding], run: Run) -> dict[str, dict[str, str]]:
    """Not of a file that has been edited since."""
    found: dict[str, dict[str, str]] = {}
    for place in (each for finding in findings for each in finding["where"]):
        file = Path(place["file"])
        with contextlib.suppress(OSError):
            data = file.read_bytes() if file.suffix == ".py" and file.is_file() else b""
            if libraries.is_library(place["file"]) or trace.digest(data) in run.facts["source"].values():
                lines = excerpts.around([place["line"]], sources.decode(data))
                found.setdefault(place["file"], {}).update(lines)
    return found
