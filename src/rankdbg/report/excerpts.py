"""The lines of source that a report carries."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable

from rankdbg.analysis import branches
from rankdbg.common.formats import redaction
from rankdbg.common.formats.snapshots import Line, Snapshot, users_frames
from rankdbg.errors import RankdbgError

_LINES_AROUND = 2
_MAX_FILES = 100
_MAX_CHARACTERS = 300


def around(lines: Iterable[int], source: str) -> dict[str, str]:
    """By number. A line is cut only once it is scrubbed, since half a secret is not recognised."""
    wanted = {line + step for line in lines for step in range(-_LINES_AROUND, _LINES_AROUND + 1)}
    return {
        str(number): redaction.scrub(text, os.environ)[:_MAX_CHARACTERS]
        for number, text in enumerate(source.split("\n"), 1)
        if number in wanted
    }


async def add_sources(
    snapshot: Snapshot, read: Callable[[str], Awaitable[str]], more: Iterable[Line] = ()
) -> None:
    """The lines around the user's frames, and their branches, so that a report needs no other file."""
    wanted: dict[str, set[int]] = {}
    stacks = [
        part["stack"] for each in snapshot["cohorts"] for part in (each, *each["threads"], *each["workers"])
    ]
    for place in (*more, *(frame for stack in stacks for frame in users_frames(stack))):
        wanted.setdefault(place["file"], set()).add(place["line"])
    passed = branches.lines_to_look_up(snapshot)
    for file in list({**wanted, **passed})[:_MAX_FILES]:
        with contextlib.suppress(RankdbgError):
            text = await read(file)
            if decided := branches.find(text, passed.get(file, ())):
                snapshot.setdefault("branches", {})[file] = decided
            if file in wanted:
                snapshot["sources"].setdefault(file, {}).update(around(wanted[file], text))
