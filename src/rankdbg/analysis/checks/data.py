"""Compares the inputs that the ranks' models get, and the random numbers that their steps draw."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from rankdbg.analysis.findings import Note, finding
from rankdbg.analysis.majority import odd_ones_out, sides_of
from rankdbg.analysis.wording.checks import data as words
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import Finding
from rankdbg.common.protocol.agent import DataSample, SamplerPadding

_PASSES_WITH_THE_SAME_DRAWS = 3

_Row = dict[int, DataSample]


class Batches:
    """Once may be chance, or a sampler's padding. Twice in a row is not."""

    def __init__(self) -> None:
        self._twins: set[frozenset[int]] = set()
        self._split: set[str] = set()  # the groups of tensor-parallel ranks whose inputs differed
        self._same_draws: dict[str, int] = {}  # by generator, in how many passes in a row
        self._twins_since = self._last_step = 0

    def note(self, rank: int, sample: DataSample) -> None:
        pass

    def judge(self, row: _Row) -> Finding | Note | None:
        result = self._same_batches(row) or self._different_inputs(row) or self._same_streams(row)
        self._last_step = row[min(row)]["step"]
        return result

    def _same_batches(self, row: _Row) -> Finding | None:
        before, self._twins = self._twins, _alike(row, lambda sample: sample["checksum"])
        culprits = _among_peers(row, before & self._twins)
        if not before:
            self._twins_since = row[min(row)]["step"]
        if not culprits:
            return None
        sentences = words.same_batches(culprits, self._twins_since)
        where = row[min(culprits)]["where"]
        return finding("data", "same-batches", culprits, sentences, where, self._twins_since)

    def _different_inputs(self, row: _Row) -> Finding | None:
        """What the ranks take to be shared differs, and so do their inputs: else it may be only dropout."""
        groups: dict[str, dict[int, set[int]]] = {}
        for rank, sample in row.items():
            if (shared := sample.get("shared")) and not _average_gradients(shared["ranks"], sample["peers"]):
                groups.setdefault(shared["ranks"], {}).setdefault(shared["checksum"], set()).add(rank)
        split = {
            group: sides
            for group, sides in groups.items()
            if len({row[min(ranks)]["checksum"] for ranks in sides.values()} - {None}) > 1
        }
        before, self._split = self._split, set(split)
        again = sorted(before & self._split, key=lambda group: min(ranksets.parse(group)))
        if not again:
            return None
        culprits = {
            rank for group in again for odd in odd_ones_out(split[group]) for rank in split[group][odd]
        }
        sentences = words.different_inputs(ranksets.parse(again[0]), culprits, len(again), self._last_step)
        where = row[min(culprits)]["where"]
        return finding("data", "different-inputs", culprits, sentences, where, self._last_step)

    def _same_streams(self, row: _Row) -> Note | None:
        def alike_in(name: str) -> set[int]:
            return _among_peers(row, _alike(row, lambda sample: sample.get("drawn", {}).get(name)))

        names = {name for sample in row.values() for name in sample.get("drawn", ())}
        alike = {name: ranks for name in sorted(names) if (ranks := alike_in(name))}
        self._same_draws = {name: self._same_draws.get(name, 0) + 1 for name in alike}
        lasting = [name for name in alike if self._same_draws[name] >= _PASSES_WITH_THE_SAME_DRAWS]
        if not lasting:
            return None
        ranks = alike[lasting[0]]
        return Note(
            "same-random-streams", words.same_streams(ranks, lasting, row[min(ranks)].get("seeded_at"))
        )


def padded(padding: SamplerPadding, offset: int) -> Note:
    return Note("sampler-padding", words.padding(padding, [rank + offset for rank in padding["ranks"]]))


def _average_gradients(ranks: str, peers: str) -> bool:
    """Then they are data-parallel, whatever else they sum."""
    return bool(peers) and len(ranksets.parse(ranks) & ranksets.parse(peers)) > 1


def _alike(row: _Row, aspect: Callable[[DataSample], Hashable]) -> set[frozenset[int]]:
    sides = sides_of({rank: aspect(sample) for rank, sample in row.items()})
    return {frozenset(ranks) for value, ranks in sides.items() if value is not None and len(ranks) > 1}


def _among_peers(row: _Row, sides: set[frozenset[int]]) -> set[int]:
    """Those that average their gradients with another of their side."""
    found: set[int] = set()
    for ranks in sides:
        for peers in {row[rank]["peers"] for rank in ranks} - {""}:
            twins = ranks & ranksets.parse(peers)
            found |= twins if len(twins) > 1 else set()
    return found
