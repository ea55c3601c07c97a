"""What the hub needs from this process in order to explain a hang or a crash."""

from __future__ import annotations

import json
import os
from types import FrameType
from typing import TYPE_CHECKING

from rankdbg.common.domain import locks
from rankdbg.common.formats import redaction
from rankdbg.common.protocol.messages import Frame
from rankdbg.job.collectives.history import history
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.runtime import stacks, threads
from rankdbg.job.runtime.errors import describe_failure, frames_quoted_in, remote_traceback
from rankdbg.job.runtime.frames import is_user, walk
from rankdbg.job.runtime.live_frames import threads_with_frames

if TYPE_CHECKING:
    from rankdbg.common.protocol.messages import NamedStack
    from rankdbg.common.protocol.requests import Evidence, EvidenceRecord, Position

_MAX_FRAMES = 60
_OUTERMOST_FRAMES = 20
_MAX_THREADS = 16


def position() -> Position:
    """Its number stays the same while the main thread stands still in the user's code, and its device too."""
    device = oplog.device_state()
    frames = list(walk(threads.copy_of_top_frame(threads.rank_ident())))
    lines = [(id(each.f_code), each.f_lineno) for each in frames if is_user(each.f_code.co_filename)]
    number = hash((oplog.calls, oplog.completions, device and device.moves, *lines))
    # The job may wait in a stream other than the default one, which is the only one that we probe.
    on_device = bool(device and (device.is_busy or oplog.awaits_the_device()))
    on_a_lock = any(locks.is_polling(each.f_code.co_filename, each.f_code.co_name) for each in frames)
    return {"position": number, "on_device": on_device, "on_a_lock": on_a_lock}


def gather(ops: int) -> Evidence:
    import hashlib  # it loads OpenSSL, and most jobs are only ever sampled

    device, main = oplog.device_state(), threads.rank_ident()
    others: list[NamedStack] = []
    idents = threads_with_frames() - threads.exempt - {main}
    for ident in sorted(each for each in idents if threads.owner_of(each) == each):
        stack = _trimmed(stacks.describe_thread(ident))
        if not all(frame["library"] for frame in stack):
            others.append({"name": threads.name_of(ident), "stack": stack})
    record: EvidenceRecord = {
        "stack": _trimmed(stacks.describe_thread(main)),
        "threads": others[:_MAX_THREADS],
        "progress": oplog.progress.copy(),
        "ops": oplog.latest(ops),
    }
    if device is not None:
        record["device"], record["started"] = "busy" if device.is_busy else "idle", oplog.started()
    if (past := history.now()) is not None:
        record["history"] = past
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    return {"digest": digest, "record": record}


def stack_of(frame: FrameType) -> list[Frame]:
    return _trimmed([entry.describe() for entry in stacks.of_frame(frame)])


def of_failure(error: BaseException) -> tuple[str, list[Frame]]:
    stack = frames_quoted_in(remote_traceback(error)) + [each.describe() for each in stacks.of_error(error)]
    return redaction.scrub(describe_failure(error), os.environ), _trimmed(stack)


def _trimmed(stack: list[Frame]) -> list[Frame]:
    """A deep one loses the library frames in its middle first. The outermost hold a framework's loop."""
    if len(stack) <= _MAX_FRAMES:
        return stack
    inner, middle = stack[: _MAX_FRAMES // 2], stack[_MAX_FRAMES // 2 : -_OUTERMOST_FRAMES]
    users = [each for each in middle if not each["library"]]
    return inner + users[-len(inner) :] + stack[-_OUTERMOST_FRAMES:]
