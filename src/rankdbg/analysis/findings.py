"""What a rule yields."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankdbg.analysis.snapshot_index import line_of
from rankdbg.common.formats.snapshots import Cause, Finding, Kind, Line, NoteCode

_MAX_LINES = 8


class Note(NamedTuple):
    """About a wait or a standstill for which the evidence blames nobody, or what is often meant."""

    code: NoteCode
    text: str


Results = Iterator[Finding | Note]


def finding(
    kind: Kind,
    cause: Cause,
    ranks: Iterable[int],
    sentences: Iterable[str],
    places: Iterable[Line | None],
    step: int | None = None,
) -> Finding:
    lines = dict.fromkeys(line_of(place) for place in places if place and place["file"])
    found: Finding = {
        "kind": kind,
        "cause": cause,
        "ranks": sorted(set(ranks)),
        "message": "\n".join(filter(None, sentences)),
        "where": [{"file": file, "line": line} for file, line in list(lines)[:_MAX_LINES]],
    }
    return found if step is None else {**found, "step": step}
