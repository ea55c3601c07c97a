"""How the models differ that ranks have given to DDP."""

from __future__ import annotations

from typing import NamedTuple

from rankdbg.analysis.majority import odd_ones_out
from rankdbg.common.domain import ranksets
from rankdbg.common.protocol.crashes import Model


class Difference(NamedTuple):
    """Between two sets of ranks."""

    ranks: frozenset[int]
    others: frozenset[int]
    extra: list[str]
    missing: list[str]
    changed: list[tuple[str, str, str]]  # a name, with its shape here and there


class Comparison(NamedTuple):
    culprits: frozenset[int]
    has_majority: bool
    differences: list[Difference]


def compare(models: list[Model]) -> Comparison:
    """Of two models or more. Each is held against the most common one."""
    sides = {number: ranksets.parse(each["ranks"]) for number, each in enumerate(models)}
    odd, usual = odd_ones_out(sides), max(sides, key=lambda number: len(sides[number]))
    theirs = models[usual]["parameters"]
    differences = [
        Difference(
            sides[number],
            sides[usual],
            [name for name in ours if name not in theirs],
            [name for name in theirs if name not in ours],
            [(name, shape, theirs[name]) for name, shape in ours.items() if theirs.get(name, shape) != shape],
        )
        for number, ours in enumerate(each["parameters"] for each in models)
        if number != usual
    ]
    return Comparison(frozenset().union(*(sides[each] for each in odd)), usual not in odd, differences)
