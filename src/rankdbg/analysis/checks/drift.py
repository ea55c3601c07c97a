"""Compares the checksums of replicas, and finds those that differ."""

from __future__ import annotations

from collections.abc import Hashable

from rankdbg.analysis.checks.drift_causes import Difference, explain
from rankdbg.analysis.findings import Note, finding
from rankdbg.analysis.majority import odd_ranks
from rankdbg.analysis.wording.checks import drift as words
from rankdbg.common.formats.snapshots import Finding
from rankdbg.common.protocol.agent import DriftSample
from rankdbg.common.protocol.drift import Buffer, ParameterLayout

_Buffers = dict[tuple[str, str], dict[int, Buffer]]  # by their replicas and name, each rank's


class Drift:
    """Of one world. The names of its sets of replicas only tell those apart, so they need no labels."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, int], ParameterLayout] = {}
        self._agreed_at: dict[int, int] = {}  # for each optimizer, the last step after which all was equal
        self._buffers_agreed_at: dict[tuple[str, str], int | None] = {}  # None for one that began unequal

    def note(self, rank: int, sample: DriftSample) -> None:
        """A rank may send its next layout before this row is complete, so each sample keeps its own."""
        key = (rank, sample["optimizer"])
        if sample["layout"] is not None:
            self._layouts[key] = sample["layout"]
        sample["layout"] = self._layouts.get(key)

    def judge(self, row: dict[int, DriftSample]) -> Finding | Note | None:
        sample = row[min(row)]
        unequal = self._unequal_buffers(row)
        # A buffer comes first: it was read earlier.
        found = self._among_buffers(row, unequal) or self._among_parameters(row)
        self._agreed_at[sample["optimizer"]] = sample["step"]
        return found or _note_on(unequal, sample["step"])

    def _among_parameters(self, row: dict[int, DriftSample]) -> Finding | None:
        if _are_all_alike(row):
            return None
        for places in _sets_of_replicas(row):
            members = {rank: row[rank] for rank in places}
            first_step = self._agreed_at.get(row[min(places)]["optimizer"], -1) + 1
            difference = Difference(members, places, first_step)
            if difference.names:
                return _finding_for(difference)
        return None

    def _unequal_buffers(self, row: dict[int, DriftSample]) -> _Buffers:
        buffers: _Buffers = {}
        for rank, sample in row.items():
            for name, buffer in sample["evidence"]["buffers"].items() if "evidence" in sample else ():
                buffers.setdefault((buffer["replicas"], name), {})[rank] = buffer
        step, unequal = row[min(row)]["step"], {}
        for key, copies in buffers.items():
            if len({each["checksum"] for each in copies.values()}) > 1:
                unequal[key] = copies
                self._buffers_agreed_at.setdefault(key, None)
            elif self._buffers_agreed_at.get(key, step) is not None:
                self._buffers_agreed_at[key] = step
        return unequal

    def _among_buffers(self, row: dict[int, DriftSample], unequal: _Buffers) -> Finding | None:
        changed = [
            (key, agreed_at)
            for key, copies in unequal.items()
            if (agreed_at := self._buffers_agreed_at[key]) is not None and not _is_broadcast(copies)
        ]
        if not changed:
            return None
        key, first_step = changed[0]
        last_step = max(row[min(row)]["step"] - 1, first_step)
        odd = odd_ranks({rank: each["checksum"] for rank, each in unequal[key].items()})
        names = [f"the buffer {name}" for (replicas, name), _ in changed if replicas == key[0]]
        sentences = [
            words.drift(odd, unequal[key].keys() - odd, names, last_step),
            words.steps_left(first_step, last_step),
            words.LOCAL_BUFFER,
        ]
        found = finding("drift", "local-update", odd, sentences, [row[min(odd)]["place"]], last_step)
        return {**found, "first_step": first_step}


def _is_broadcast(copies: dict[int, Buffer]) -> bool:
    return copies[min(copies)]["is_broadcast"]


def _note_on(unequal: _Buffers, step: int) -> Note | None:
    """Either kind may well be meant."""
    for (_, name), copies in unequal.items():
        if not _is_broadcast(copies):
            return Note("local-buffer", words.unequal_buffer(name, copies.keys()))
        if step > 0:  # before that, DDP has yet to broadcast it
            return Note("local-buffer", words.overwritten_buffer(name, copies.keys()))
    return None


def _are_all_alike(row: dict[int, DriftSample]) -> bool:
    """The usual case, which so takes no time."""
    first = row[min(row)]
    return all(each["checksums"] == first["checksums"] for each in row.values())


def _sets_of_replicas(row: dict[int, DriftSample]) -> list[dict[int, dict[str, int]]]:
    """For each set and rank, the places of its parameters in the layout, by their names."""
    sets: dict[Hashable, dict[int, dict[str, int]]] = {}
    for rank, sample in row.items():
        if (layout := sample["layout"]) is None:
            continue
        groups = layout.get("groups", [0] * len(layout["names"]))
        beginning = hash(
            tuple(first for first, group in zip(layout["first"], groups, strict=True) if group is not None)
        )
        for place, (name, ranks) in enumerate(zip(layout["names"], layout["replicas"], strict=True)):
            # One that is not trained may be a rank's own, though those that are began alike.
            guess = beginning if groups[place] is not None else (beginning, layout["first"][place], name)
            sets.setdefault(ranks or guess, {}).setdefault(rank, {})[name] = place
    return [each for each in sets.values() if len(each) > 1]


def _finding_for(difference: Difference) -> Finding:
    reason = explain(difference)
    odd = reason.culprits or difference.odd
    sample, step = difference.row[min(odd)], difference.row[min(odd)]["step"]
    first_step = step if difference.began_in_this_step else min(difference.first_step, step)
    sentences = [
        words.drift(odd, difference.row.keys() - odd, difference.names, step),
        words.steps_left(first_step, step) if reason.step is None else "",
        *reason.sentences,
    ]
    found = finding("drift", reason.cause, odd, sentences, [*reason.places, sample["place"]], step)
    return {**found, "first_step": first_step if reason.step is None else reason.step}
