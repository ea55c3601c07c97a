"""Adds the ranks' blocks up to whole parameters, and pairs those of two runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rankdbg.analysis.diff import vectors
from rankdbg.analysis.diff.runs import Run, Step
from rankdbg.analysis.diff.vectors import Vector
from rankdbg.common.protocol import trace

_WIDTH = trace.PER_PARAMETER + 1
_MOST_COPIES_TO_CROSS = 8
_SHARE_OF_THE_WORST_SHARD = 0.1


class Copy(NamedTuple):
    ranks: frozenset[int]
    vector: Vector
    checksums: tuple[float, ...] = ()


@dataclass
class Held:
    """A tensor as all ranks together hold it."""

    block: trace.Block  # any one of them
    parts: dict[str, list[Copy]] = field(default_factory=dict)  # by label
    elements: float = 0

    @property
    def is_whole(self) -> bool:
        return math.isclose(self.elements, math.prod(self.block["shape"]))

    @cached_property
    def copies(self) -> list[Copy]:
        """More than one, if ranks that ought to hold the same may not."""
        parts = list(self.parts.values())
        if len(parts) == 1:
            return parts[0]
        sums = ([each[min(at, len(each) - 1)] for each in parts] for at in range(max(map(len, parts))))
        return [
            Copy(
                frozenset().union(*(each.ranks for each in terms)),
                vectors.total(each.vector for each in terms),
                tuple(each.checksums[0] for each in terms),
            )
            for terms in sums
        ]

    @property
    def vector(self) -> Vector:
        return self.copies[0].vector

    def disagrees(self, limit: float) -> bool:
        return any(vectors.error(self.vector, each.vector) > limit for each in self.copies[1:])

    def over_the_ranks(self) -> tuple[Vector, Vector]:
        """The mean and the sum of the copies."""
        counts = [max(1, len(each.ranks) // len(self.parts)) for each in self.copies]
        total = vectors.total(map(vectors.times, (each.vector for each in self.copies), counts))
        return vectors.times(total, 1 / sum(counts)), total

    def since(self, before: Held) -> Held:
        def earlier(copy: Copy) -> Vector:
            return next((each for each in before.copies if each.ranks & copy.ranks), before.copies[0]).vector

        copies = [each._replace(vector=vectors.minus(each.vector, earlier(each))) for each in self.copies]
        return Held(self.block, {"": copies}, self.elements)


Shape = tuple[int, ...]
Tensors = dict[str, dict[Shape, Held]]  # by name. The first shape is the true one, and others are guesses


def gathered(run: Run, given: Iterable[tuple[int, trace.Fingerprints | None]]) -> Tensors:
    alike: dict[tuple[str, str], set[int]] = defaultdict(set)
    for rank, each in sorted(given, key=lambda each: each[0]):
        if each is not None:
            alike[each["table"], each["numbers"]].add(rank)
    tensors: Tensors = {}
    for (table, text), members in alike.items():
        numbers, ranks = vectors.decode(text), frozenset(members)
        for at, block in zip(range(0, len(numbers), _WIDTH), run.blocks(table), strict=True):
            shapes, shape = tensors.setdefault(run.renamed(block["name"]), {}), tuple(block["shape"])
            held = shapes.get(shape) or shapes.setdefault(shape, Held(block))
            if (copies := held.parts.get(block["label"])) is None:
                copies = held.parts[block["label"]] = []
                held.elements += block["elements"]
            copies.append(Copy(ranks, numbers[at : at + _WIDTH - 1], (numbers[at + _WIDTH - 1],)))
    return tensors


def at_the_start(run: Run, step: Step) -> Tensors:
    return gathered(run, ((each["rank"], each["weights"]) for each in step.starts))


class Pair:
    """One tensor in both runs."""

    def __init__(self, name: str, reference: Held, other: Held, least_norm: float = 0.0) -> None:
        self.name, self.reference, self.other = name, reference, other
        self.elements = math.prod(other.block["shape"])
        ours, theirs = other.copies, reference.copies

        def measured(first: Copy, second: Copy) -> tuple[float, Copy, Copy]:
            return vectors.error(first.vector, second.vector, least_norm), first, second

        def closest(pairs: Iterable[tuple[Copy, Copy]]) -> tuple[float, Copy, Copy]:
            return min((measured(*each) for each in pairs), key=lambda each: each[0])

        if len(ours) == len(theirs):
            self._gaps = list(map(measured, theirs, ours))
        else:  # each copy needs a like in the other run
            self._gaps = [closest((each, one) for each in theirs[:_MOST_COPIES_TO_CROSS]) for one in ours]
            self._gaps += [closest((one, each) for each in ours[:_MOST_COPIES_TO_CROSS]) for one in theirs]
        self.error, first, second = max(self._gaps, key=lambda each: each[0])
        self.vectors = first.vector, second.vector

    @property
    def factor(self) -> float | None:
        """That turns the one into the other. A single element always has one, which says nothing."""
        return vectors.plain_factor(*self.vectors) if self.elements > 1 else None

    @property
    def is_identical(self) -> bool:
        return not self.error and all(first.checksums == second.checksums for _, first, second in self._gaps)

    def ranks(self, limit: float) -> set[int]:
        """Of the second run. Only where both runs are cut alike does a difference belong to one shard."""
        theirs, ours = self.reference.parts, self.other.parts
        if (
            len(ours) > 1
            and ours.keys() == theirs.keys()
            and len(self.other.copies) == 1
            and self.error < math.inf
        ):
            gaps = {label: math.dist(theirs[label][0].vector, ours[label][0].vector) for label in ours}
            least = _SHARE_OF_THE_WORST_SHARD * max(gaps.values())
            return {rank for label, gap in gaps.items() if gap >= least for rank in ours[label][0].ranks}
        beyond = [second for error, _, second in self._gaps if error > limit] or self.other.copies
        return {rank for each in beyond for rank in each.ranks}


def paired(
    reference: Tensors, other: Tensors, shapes: dict[str, Shape], least_share: float = 0.0
) -> dict[str, Pair]:
    """Those of `shapes` that both have whole. No norm counts as less than a share of the typical one."""
    both = {
        name: (first, second)
        for name, shape in shapes.items()
        if (first := reference.get(name, {}).get(shape)) and (second := other.get(name, {}).get(shape))
        if first.is_whole and second.is_whole
    }
    typical = 0.0
    if both and least_share:
        sizes = [vectors.norm(first.vector) / math.sqrt(first.elements) for first, _ in both.values()]
        finite = sorted(filter(math.isfinite, sizes)) or [0.0]
        typical = least_share * finite[len(finite) * 3 // 4]
    return {name: Pair(name, *each, typical * math.sqrt(each[0].elements)) for name, each in both.items()}


def pooled(pairs: Iterable[Pair]) -> tuple[Vector, Vector]:
    """As one long vector for each run."""
    listed = list(pairs)
    first, second = ([number for pair in listed for number in pair.vectors[side]] for side in (0, 1))
    return first, second


def first_unequal(pairs: dict[str, Pair]) -> Pair | None:
    return next((each for each in pairs.values() if not each.is_identical), None)
