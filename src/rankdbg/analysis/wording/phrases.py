"""The words that verdicts share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from rankdbg.analysis.snapshot_index import SnapshotIndex, frames_from, line_of
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import Line
from rankdbg.common.protocol.messages import Frame, Place

NO_MAJORITY = "Neither side is a majority, so either may be at fault."

who = ranksets.describe_briefly


def subject(ranks: Collection[int], singular: str = "", plural: str = "") -> str:
    return f"{who(ranks).capitalize()} {singular if len(ranks) == 1 else plural or singular}".rstrip()


def spot(place: Line) -> str:
    return f"{PurePosixPath(place['file']).name}:{place['line']}"


def at(place: Line | None) -> str:
    return f" at {spot(place)}" if place else ""


def spot_in(place: Place) -> str:
    return f"{spot(place)} in {place['function']}"


def spot_with_caller(place: Line, stack: list[Frame]) -> str:
    """`train.py:13, from save at train.py:26`, if the stack still stands in that call."""
    frames = frames_from(place, stack)
    if len(frames) > 1 and frames[1]["function"] != "<module>":
        return f"{spot(place)}, from {frames[0]['function']} at {spot(frames[1])}"
    return spot(place)


def first_few(sentences: list[str], most: int = 6) -> list[str]:
    if len(sentences) <= most:
        return sentences
    return [*sentences[: most - 1], f"And {len(sentences) - most + 1} more."]


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def odd_ones(ranks: Collection[int]) -> str:
    return f"{subject(ranks, 'is the odd one', 'are the odd ones')} out."


def waits_for_gpu(ranks: Collection[int], place: Line | None, is_named: bool = True) -> str:
    """Unless it `is_named`, the subject is that of the sentence before."""
    pronoun, verb = ("It", "waits for its GPU") if len(ranks) == 1 else ("They", "wait for their GPU")
    return f"{subject(ranks) if is_named else pronoun} {verb}{at(place)}."


def where_hosts_block(index: SnapshotIndex, ranks: Collection[int], is_named: bool = True) -> list[str]:
    """For those of the ranks that have gone on from a call which they only enqueued."""
    places: dict[tuple[str, int], list[int]] = {}
    for members, cohort in index.cohorts_of(ranks):
        wait = cohort["wait"]
        if wait and wait.get("on_device") and (place := wait["place"]):
            has_gone_on = wait["called_at"] is None or line_of(wait["called_at"]) != line_of(place)
            if has_gone_on:
                places.setdefault(line_of(place), []).extend(members)
    sentences = [
        waits_for_gpu(members, {"file": file, "line": line}, is_named or len(members) < len(ranks))
        for (file, line), members in places.items()
    ]
    return first_few(sentences, 3)
