"""Sees that a frame is in an mpi4py call. Its types are native and cannot be wrapped, so read the line."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from types import CodeType, FrameType

_CALLS = re.compile(
    r"(?i)(all)?(gather|reduce|toall)[vw]?|(reduce_)?scatter(v|_block)?|barrier|bcast|(ex)?scan|split"
    r"|s?send|recv|sendrecv(_replace)?|probe|wait(all|any|some)?"
)
# These are also everyday method names, so they count only as MPI spells them, or on a `comm`.
_EVERYDAY = frozenset({"split", "wait", "send", "recv", "gather", "scatter", "reduce", "scan"})


def call_in(frame: FrameType) -> str | None:
    if "mpi4py.MPI" not in sys.modules:
        return None
    return _call_on_line(frame.f_code, frame.f_lineno)


@lru_cache(maxsize=256)
def _call_on_line(code: CodeType, line: int) -> str | None:
    import dis

    starts = dict(dis.findlinestarts(code))
    current, receiver = None, ""
    for instruction in dis.get_instructions(code):
        current = starts.get(instruction.offset, current)
        name = str(instruction.argval)
        if current == line and instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and _CALLS.fullmatch(name):
            is_plain = name not in _EVERYDAY or any(hint in receiver for hint in ("comm", "world", "req"))
            if is_plain:
                return name
        receiver = name.lower()
    return None
