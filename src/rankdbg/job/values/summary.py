"""An array in one line."""

from __future__ import annotations

import math
from typing import Any

from rankdbg.job.values.array import Array, UnreadableError, pieces, thinned

EXACT_ELEMENTS = 1 << 25  # beyond this, statistics come from a sample
_SPELLED_OUT_ELEMENTS = 8


def statistics(array: Array, limit: int, *, with_spread: bool = False) -> dict[str, Any]:
    sample = thinned(array.data, limit)
    parts = [array.moments(piece, with_spread) for piece in pieces(sample)]
    finite = sum(part.finite for part in parts)
    found: dict[str, Any] = {}
    if finite:
        mean = sum(part.total for part in parts) / finite
        found.update(min=min(part.low for part in parts), max=max(part.high for part in parts), mean=mean)
        if with_spread and finite > 1:
            shifts = [(part.finite, part.total / part.finite - mean) for part in parts if part.finite]
            between = sum(count * shift * shift for count, shift in shifts)
            found["std"] = math.sqrt(
                (sum(part.squared_deviations for part in parts) + between) / (finite - 1)
            )
    found.update(nan=sum(part.nan for part in parts), inf=sum(part.inf for part in parts))
    if sample is not array.data:
        found["sampled"] = math.prod(sample.shape)
    return found


def summarize(array: Array, limit: int) -> str:
    words = [f"{array.kind}{list(array.shape)}", array.dtype, array.device, *array.remarks]
    if array.data is None:
        words.append(f"({array.unreadable})")
    elif array.size == 0:
        words.append("(empty)")
    else:
        try:
            words += _content(array, limit)
        except UnreadableError as error:
            words.append(f"({error})")
    return " ".join(filter(None, words))


def _content(array: Array, limit: int) -> list[str]:
    words = []
    if array.size <= _SPELLED_OUT_ELEMENTS:
        words.append(f"= {spell(array.on_host(array.data).tolist(), array.dtype)}")
    if array.size > 1 and array.is_numeric:
        found = statistics(array, limit)
        sampled = found.pop("sampled", None)
        words += ["abs:"] if "complex" in array.dtype else []
        words += [f"{name}={_brief(number)}" for name, number in found.items()]
        words += [f"(of {sampled:,} sampled)"] if sampled else []
    return words


def spell(element: Any, dtype: str, digits: int = 7) -> str:
    """Rounded, so that a float32's 0.1 does not read 0.10000000149011612."""
    if isinstance(element, list):
        return f"[{', '.join(spell(each, dtype) for each in element)}]"
    if isinstance(element, float) and dtype != "float64":
        return repr(float(f"{element:.{digits}g}"))
    return f"{element:.{digits}g}" if isinstance(element, complex) else repr(element)[:80]


def spell_apart(one: Any, other: Any, dtype: str) -> tuple[str, str]:
    """Two elements that differ, if only in their last bit."""
    texts = spell(one, dtype), spell(other, dtype)
    digits = 17 if dtype == "complex128" else 9
    return texts if texts[0] != texts[1] else (spell(one, dtype, digits), spell(other, dtype, digits))


def _brief(number: float) -> str:
    return f"{number:.4g}" if isinstance(number, float) else str(number)
