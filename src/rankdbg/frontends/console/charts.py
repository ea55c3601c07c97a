"""Bars and sparklines, in one line of text each."""

from __future__ import annotations

import math
from collections.abc import Iterable

_EIGHTHS = " ▏▎▍▌▋▊▉"
_HEIGHTS = "▁▂▃▄▅▆▇█"
_MAX_BARS = 64


def bar(share: float, width: int) -> str:
    whole, rest = divmod(round(8 * width * min(max(share, 0), 1)), 8)
    return ("█" * whole + _EIGHTHS[rest].strip()).ljust(width)


def sparkline(shares: Iterable[float]) -> str:
    return "".join(_HEIGHTS[min(max(int(each * len(_HEIGHTS)), 0), len(_HEIGHTS) - 1)] for each in shares)


def across_ranks(numbers: list[float]) -> str:
    """One bar a rank, with `!` for NaN and Inf. Many ranks share a bar, which shows their outlier."""
    finite = sorted(filter(math.isfinite, numbers)) or [0.0]
    low, median, high = finite[0], finite[len(finite) // 2], finite[-1]
    per_bar = -(-len(numbers) // _MAX_BARS)
    bars = ""
    for start in range(0, len(numbers), per_bar):
        shared = numbers[start : start + per_bar]
        if all(map(math.isfinite, shared)):
            outlier = max(shared, key=lambda number: abs(number - median))
            bars += _HEIGHTS[
                round((outlier / 2 - low / 2) / ((high / 2 - low / 2) or 1) * (len(_HEIGHTS) - 1))
            ]
        else:
            bars += "!"
    return bars
