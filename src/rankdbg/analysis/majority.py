"""Groups ranks by what they hold, and finds those that differ from the most."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set
from typing import TypeVar

V = TypeVar("V", bound=Hashable)


def sides_of(values: Mapping[int, V]) -> dict[V, set[int]]:
    """The ranks that have each value, in the order of their lowest."""
    sides: dict[V, set[int]] = {}
    for rank in sorted(values):
        sides.setdefault(values[rank], set()).add(rank)
    return sides


def odd_ones_out(sides: Mapping[V, Set[int]]) -> list[V]:
    """All but the largest side. All of them, if none is the largest."""
    largest = max(map(len, sides.values()))
    smaller = [key for key, ranks in sides.items() if len(ranks) < largest]
    return smaller if len(smaller) == len(sides) - 1 else list(sides)


def odd_ranks(values: Mapping[int, V]) -> set[int]:
    sides = sides_of(values)
    return {rank for side in odd_ones_out(sides) for rank in sides[side]}
