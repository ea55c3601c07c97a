"""Hit conditions as editors write them: `5`, `>= 5`, `% 10`."""

from __future__ import annotations

import operator
from typing import Callable

_TESTS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
    "%": lambda hits, every: hits % every == 0,
    "": operator.eq,
}


def parse(text: str) -> Callable[[int], bool]:
    """Turn a hit condition into a test of the number of hits. Raises ValueError."""
    text = text.strip()
    sign = next(sign for sign in _TESTS if text.startswith(sign))
    digits = text[len(sign) :].strip()
    if not digits.isdecimal() or (sign == "%" and int(digits) == 0):
        raise ValueError(f"{text!r} is not a hit count.")
    test, number = _TESTS[sign], int(digits)
    return lambda hits: test(hits, number)
