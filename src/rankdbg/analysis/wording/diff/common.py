"""What any phase may say."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from rankdbg.analysis.wording.phrases import who

DRIFTED = "the runs had drifted too far apart by then"
_MOST_NAMES = 3


def verdict(what: str, step: int, ranks: Collection[int]) -> str:
    return f"The first difference is in {what}, at step {step}{f', on {who(ranks)}' if ranks else ''}."


def only_in(run: str) -> str:
    return f"only {run} has them"


def size(error: float, limit: float, is_rounding: bool = False) -> str:
    if error == math.inf:
        return "It has NaN or Inf in only one of the runs."
    amount = f"The relative error is {error:.2g}" if error else "Only its last bits differ"
    if is_rounding or error <= limit:
        return f"{amount}. That is as small as rounding, but runs of one layout and one code round alike."
    return f"{amount}, where noise would explain up to {limit:.1g}." if limit else f"{amount}."


def number(value: float) -> str:
    """With enough digits to tell it from 1."""
    digits = max(3, 2 - math.floor(math.log10(abs(value - 1) or 1)))
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.{digits}g}"


def factor(subject: str, value: float | None, names: Sequence[str]) -> str:
    if not value:
        return ""
    verb = "are" if subject == "They" else "is"
    if math.isclose(value, -1, rel_tol=0.01):
        return f"{subject} {verb} the negative of {names[0]}'s."
    return f"{subject} {verb} {number(value)} times {names[0]}'s."


def how_many(count: int, among: int, things: str) -> str:
    if count == 1:
        return f"The other {things} are equal." if among > 1 else ""
    return f"All {among} {things} differ." if count == among else f"{count} of the {among} {things} differ."


def settings(changed: Mapping[str, tuple[object, object]], names: Sequence[str], opening: str) -> str:
    parts = [f"{name} is {in_each(values, names)}" for name, values in list(changed.items())[:_MOST_NAMES]]
    return f"{opening}{'; '.join(parts)}." if parts else ""


def in_each(values: Sequence[object], names: Sequence[str]) -> str:
    first, second = (
        f"{each:g}" if isinstance(each, float) else "not set" if each is None else each for each in values
    )
    return f"{first} in {names[0]} and {second} in {names[1]}"


def some_of(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES + 1:
        return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
