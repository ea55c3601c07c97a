"""Finds the loop that some ranks have left while others are still in it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from rankdbg.analysis.snapshot_index import SnapshotIndex, history_of, line_of, ranks_of
from rankdbg.common.formats.snapshots import Cohort, Line
from rankdbg.common.protocol.history import Departure, Epoch


class LeftLoop(NamedTuple):
    head: Line
    exits: list[Line]


class UnevenData(NamedTuple):
    epoch: Epoch  # of those whose loader ended first
    short: list[Cohort]
    long: list[Cohort]

    @property
    def ranks(self) -> tuple[frozenset[int], frozenset[int]]:
        return ranks_of(*self.short), ranks_of(*self.long)


def left_by(index: SnapshotIndex, departure: Departure, peer: Cohort) -> LeftLoop | None:
    """Only an outermost one. A peer that stands in an inner loop may have left it too, and begun it anew."""
    usual, instead = departure["usual"]["stack"][::-1], departure["instead"]["stack"][::-1]
    depth = next((at for at, each in enumerate(usual) if "outermost" in index.branches(each)), None)
    if depth is None:
        return None
    file, branches = usual[depth]["file"], index.branches(usual[depth])
    first, last = branches["outermost"]
    forks = (pair for pair in zip(usual[: depth + 1], instead, strict=False) if pair[0] != pair[1])
    if (fork := next(forks, None)) is None:
        return None
    was, now = fork
    is_past_it = now["line"] > (last if was is usual[depth] else was["line"])
    if not is_past_it or (was["file"], was["function"]) != (now["file"], now["function"]):
        return None
    if not any(each["file"] == file and first <= each["line"] <= last for each in peer["stack"]):
        return None
    exits: list[Line] = [{"file": file, "line": line} for line in branches.get("exits", ())]
    return LeftLoop({"file": file, "line": first}, exits)


def uneven_data(index: SnapshotIndex) -> UnevenData | None:
    """An epoch that ranks began in step and that ended sooner for some, with none begun in step since."""
    for members in _epochs_by_start(index):
        ended = [epoch for _, epoch in members if epoch["end"] is not None]
        first = min(ended, key=lambda epoch: epoch["batches"], default=None)
        if first is None:
            continue
        short = [
            cohort for cohort, epoch in members if epoch in ended and epoch["batches"] == first["batches"]
        ]
        # Further batches do no harm unless they come with calls.
        long = [
            cohort
            for cohort, epoch in members
            if epoch["batches"] > first["batches"] and epoch["end"] != first["end"]
        ]
        if long and not any(calls > (first["end"] or 0) for calls in _starts(short[0]) & _starts(long[0])):
            return UnevenData(first, short, long)
    return None


def _starts(cohort: Cohort) -> set[int]:
    return {epoch["calls"] for epoch in history_of(cohort).get("epochs", ())}


def _epochs_by_start(index: SnapshotIndex) -> list[list[tuple[Cohort, Epoch]]]:
    found: dict[object, list[tuple[Cohort, Epoch]]] = {}
    for cohort in index.cohorts:
        seen = Counter[object]()  # one line may begin several, as with `zip`
        for epoch in history_of(cohort).get("epochs", ()):
            start = (epoch["calls"], *map(line_of, epoch["stack"]))
            seen[start] += 1
            found.setdefault((start, seen[start]), []).append((cohort, epoch))
    return list(found.values())
