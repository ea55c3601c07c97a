"""The lines of source that a report carries."""

from __future__ import annotations

import os
from collections.abc import Iterable

from rankdbg.common.formats import redaction

_LINES_AROUND = 2
_MAX_CHARACTERS = 300


def around(lines: Iterable[int], source: str) -> dict[str, str]:
    """By number. A line is cut only once it is scrubbed, since half a secret is not recognised."""
    wanted = {line + step for line in lines for step in range(-_LINES_AROUND, _LINES_AROUND + 1)}
    return {
        str(number): redaction.scrub(text, os.environ)[:_MAX_CHARACTERS]
        for number, text in enumerate(source.split("\n"), 1)
        if number in wanted
    }
