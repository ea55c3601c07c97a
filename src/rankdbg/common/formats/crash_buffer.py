"""What outlasts a process that dies without a word: a file that it maps, and that its relay holds open.

The first slot says where the process was last seen. Then come its latest collectives, in a ring, its
counts of passes, the rest of its history, and last whatever faulthandler writes.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Callable, Sequence

from rankdbg.common.domain.collectives import parse_key
from rankdbg.common.protocol.messages import LoggedOp, Place, Wait

if TYPE_CHECKING:
    from rankdbg.common.protocol.agent import CrashRecord
    from rankdbg.common.protocol.history import History

_SLOT_BYTES = 512
_SLOTS = 16
_COUNTS_AT = _SLOT_BYTES * (_SLOTS + 1)
_HISTORY_AT = _COUNTS_AT + 64
_HISTORY_BYTES = 1 << 15
_SIZE = _HISTORY_AT + _HISTORY_BYTES
_MAX_FAULT_BYTES = 1 << 16
_BYTES_FOR_COUNTS = 64
_MAX_PURPOSE = 120
_NOWHERE: Place = {"file": "", "line": 0, "function": ""}


class CrashBuffer:
    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._memory: mmap.mmap | None = None
        self._count = 0

    def open(self, move_up: Callable[[int], int], map_file: Callable[[int, int], mmap.mmap]) -> None:
        """Again after a fork. The parent's descriptor stays open, since faulthandler may still have it."""
        self.descriptor = self._memory = None
        for folder in ("/dev/shm", "/tmp"):
            with contextlib.suppress(OSError):
                descriptor = move_up(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600))
                if os.write(descriptor, bytes(_SIZE)) == _SIZE:  # a hole would mean SIGBUS on a full disk
                    self.descriptor, self._memory = descriptor, map_file(descriptor, _SIZE)
                    return

    def see(self, place: Place | None) -> None:
        if place is not None and self._memory is not None:
            row = _terminated(f"{place['line']}\t{place['function']}\t{place['file']}", _SLOT_BYTES)
            self._memory[: len(row)] = row

    def log(
        self,
        wait: Wait,
        shapes: Sequence[Sequence[int]],
        dtype: object,
        number: int = 0,
        visit: int = 0,
        purpose: str = "",
    ) -> None:
        memory, place = self._memory, wait["called_at"] or _NOWHERE
        if memory is not None:
            count = self._count = self._count + 1
            call = _spell(
                wait["op"], wait["group"], wait["key"], purpose, dtype, place["line"], place["file"], *shapes
            )
            row = b"%d\t%d\t%d\t%d\t%b" % (count, wait["seq"], number, visit, call)
            start = (1 + count % _SLOTS) * _SLOT_BYTES
            memory[start : start + len(row)] = row
            memory[0] = 0  # the call is now the latest news

    def keep_counts(self, forward: int, backward: int, step: int) -> None:
        if self._memory is not None:
            row = b"%d %d %d\0" % (forward, backward, step)
            self._memory[_COUNTS_AT : _COUNTS_AT + len(row)] = row

    def keep_history(self, history: History) -> None:
        """One that is too long is cut, and so reads as none."""
        if self._memory is not None:
            row = _terminated(json.dumps(history, separators=(",", ":")), _HISTORY_BYTES)
            self._memory[_HISTORY_AT : _HISTORY_AT + len(row)] = row


@lru_cache(maxsize=1024)
def _spell(
    op: str, group: str, key: str, purpose: str, dtype: object, line: int, file: str, *shapes: Sequence[int]
) -> bytes:
    """What stays the same each time that a training loop makes this call."""
    purpose = " ".join(purpose[:_MAX_PURPOSE].split())
    text = f"{op}\t{group}\t{key}\t{purpose}\t{list(shapes)}\t{dtype or ''}\t{line}\t{file}"
    return _terminated(text, _SLOT_BYTES - _BYTES_FOR_COUNTS)


def _terminated(text: str, size: int) -> bytes:
    return os.fsencode(text)[: size - 1] + b"\0"


def read(descriptor: int) -> CrashRecord:
    """The place is None if the last call is more recent."""
    data = os.pread(descriptor, _SIZE + _MAX_FAULT_BYTES, 0)
    slots = [
        os.fsdecode(data[start : start + _SLOT_BYTES].partition(b"\0")[0])
        for start in range(0, _COUNTS_AT, _SLOT_BYTES)
    ]
    rows = [
        row for row in (slot.split("\t", 11) for slot in slots[1:]) if len(row) == 12 and row[0].isdecimal()
    ]
    calls = []
    rows.sort(key=lambda row: int(row[0]))
    for _, seq, number, visit, op, group, key, purpose, shapes, dtype, line, file in rows:
        sizes = [[int(n) for n in re.findall(r"\d+", each)] for each in re.findall(r"\((.*?)\)", shapes)]
        call = logged(op, group, key, int(seq), sizes, dtype, file, int(line), False)
        calls.append(with_its_past(call, int(number), int(visit), purpose))
    seen = slots[0].split("\t", 2)
    place: Place | None = None
    if len(seen) == 3:
        place = {"line": int(seen[0]), "function": seen[1], "file": seen[2]}
    record: CrashRecord = {"place": place, "ops": calls, "fault": data[_SIZE:].decode(errors="replace")}
    if (history := _history_in(data)) is not None:
        record["history"] = history
    return record


def _history_in(data: bytes) -> History | None:
    """The counts change at each pass, and the rest only when something has happened."""
    from rankdbg.common.protocol.history import blank_history  # an idle agent does without

    counts, rest = (data[start:_SIZE].partition(b"\0")[0] for start in (_COUNTS_AT, _HISTORY_AT))
    try:
        history: History = json.loads(rest) if rest else blank_history()
        if counts:
            history["forward"], history["backward"], history["step"] = map(int, counts.split())
    except ValueError:  # the process has died while it wrote
        return None
    return history if counts or rest else None


def with_its_past(call: LoggedOp, number: int, visit: int, purpose: str) -> LoggedOp:
    if visit:
        call["number"], call["visit"] = number, visit
    if purpose:
        call["purpose"] = purpose
    return call


def logged(
    op: str,
    group: str,
    key: str,
    seq: int,
    shapes: list[list[int]],
    dtype: str,
    file: str,
    line: int,
    finished: bool,
) -> LoggedOp:
    counter = parse_key(key)
    return {
        "op": op,
        "group": counter.route.replace(">", " to ") or group,
        "track": counter.track,
        "seq": seq,
        "shapes": shapes,
        "dtype": dtype.replace("torch.", ""),
        "file": file,
        "line": line,
        "finished": finished,
    }


crash_buffer = CrashBuffer()
