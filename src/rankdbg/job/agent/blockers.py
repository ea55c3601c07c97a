"""What this rank waits for, when that is no other rank. It is asked only once the rank stands still."""

from __future__ import annotations

import array
import fcntl
import linecache
import os
import re
import sys
import time
from typing import TYPE_CHECKING, Any

from rankdbg.common.domain import locks
from rankdbg.common.formats import redaction
from rankdbg.common.protocol.blockers import AWAITED_FILES
from rankdbg.job.agent import poll_loops
from rankdbg.job.engine import frame_locals
from rankdbg.job.runtime import source_paths, system_calls, threads
from rankdbg.job.runtime.frames import is_hidden, is_user, real_path, walk
from rankdbg.job.runtime.live_frames import FrameCopy, threads_with_frames

if TYPE_CHECKING:
    from rankdbg.common.protocol.blockers import Blocker, BlockerKind

_LOOKS, _SECONDS_BETWEEN_LOOKS = 3, 0.02  # a thread that polls is between two sleeps now and then
_KINDS: dict[str, BlockerKind] = {"socket": "network", "poll": "network", "wait": "child", "pause": "nothing"}
_FRAMEWORKS = ("torch.distributed", "mpi4py.MPI", "jax")
_SLEEPS = re.compile(r"\bsleep\(")
_WAITS_FOR_EVER = re.compile(r"\bEvent\(\)\.wait\(\)")
_SERVES = re.compile(r"serve_forever|run_forever|accept|_serve")  # as a function's name
# Their threads are always there, and the job never waits for them.
_BYSTANDERS = re.compile(
    r"/(tqdm|wandb|tensorboardX?|mlflow|sentry_sdk|torch/_inductor)/|/multiprocessing/resource_sharer\.py"
)
_BYTES_IN_A_PIPE, _SIZE_OF_A_PIPE, _PAGE = 0x541B, 1032, 4096  # FIONREAD and F_GETPIPE_SZ


def of_this_rank() -> Blocker:
    main = threads.rank_ident()
    blocker = _of_thread(main)
    if blocker["kind"] in ("thread", "poll", *AWAITED_FILES):
        # Another thread may yet bring what this one waits for. Then what counts is that one's wait.
        others = [_of_thread(each) for each in _other_threads(main)]
        free = [each for each in others if each["kind"] not in ("thread", *AWAITED_FILES)]
        awaiting = [each for each in others if "path" in each and blocker["kind"] == "thread"]
        blocker = next(iter(free or awaiting), blocker)
    if redaction.scrub(path := blocker.get("path", ""), os.environ) != path:
        blocker = {"kind": "unknown"}
    return (
        blocker if any(name in sys.modules for name in _FRAMEWORKS) else {**blocker, "is_independent": True}
    )


def _other_threads(main: int) -> list[int]:
    def is_a_bystander(ident: int) -> bool:
        files = [frame.f_code.co_filename for frame in walk(threads.copy_of_top_frame(ident))]
        return any(map(_BYSTANDERS.search, files)) and not any(map(is_user, files))

    idents = sorted(threads_with_frames() - threads.exempt - threads.delegates - {main})
    return [each for each in idents if not is_a_bystander(each)]


def _of_thread(ident: int) -> Blocker:
    blocker: Blocker = {"kind": "unknown"}
    for _ in range(_LOOKS):
        frames = [
            each for each in walk(threads.copy_of_top_frame(ident)) if not is_hidden(each.f_code.co_filename)
        ]
        if frames and (blocker := _look_at(ident, frames))["kind"] != "unknown":
            break
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return blocker


def _look_at(ident: int, frames: list[FrameCopy]) -> Blocker:
    if blocker := _in_filelock(frames) or _on_a_full_pipe(frames):
        return blocker
    file = real_path(frames[0].f_code.co_filename)
    line = _source_of(frames[0])
    call = system_calls.of_thread(threads.native_id_of(ident))
    if call.name == "sleep" or _SLEEPS.search(line):
        return poll_loops.of_sleeper(frames[0])
    path = source_paths.path_of_descriptor(call.descriptor) if call.name in ("lock", "read") else None
    if path is not None and call.name == "lock":
        return {"kind": "lock", "path": path}
    if path is not None and (path.startswith("socket:") or not os.path.isfile(path)):
        return {"kind": "network" if path.startswith("socket:") else "input"}
    if call.name == "futex" and locks.waits_for_a_thread(file, line):
        is_by_design = any(_WAITS_FOR_EVER.search(_source_of(each)) for each in frames)
        return {"kind": "nothing" if is_by_design else "thread"}
    kind = _KINDS.get(call.name, "unknown")
    serves = kind == "network" and any(_SERVES.fullmatch(each.f_code.co_name) for each in frames)
    return {"kind": "nothing" if serves else kind}


def _source_of(frame: FrameCopy) -> str:
    return linecache.getline(real_path(frame.f_code.co_filename), frame.f_lineno or 0)


def _owner_of(frames: list[FrameCopy], path: str, function: str) -> Any:
    """The `self` of a library's method, if the thread is in that."""
    inside = (each for each in frames if each.f_code.co_name == function and path in each.f_code.co_filename)
    frame = next((each.original() for each in inside), None)
    return frame and frame_locals.read(frame).get("self")


def _in_filelock(frames: list[FrameCopy]) -> Blocker | None:
    lock = _owner_of(frames, locks.FILELOCK, "acquire")
    path = source_paths.path_of(getattr(lock, "lock_file", None))
    if path is None:
        return None
    is_soft = any("Soft" in kind.__name__ for kind in type(lock).__mro__)
    return poll_loops.for_a_lock_file(path) if is_soft else {"kind": "lock", "path": path}


def _on_a_full_pipe(frames: list[FrameCopy]) -> Blocker | None:
    child = _owner_of(frames, "/subprocess.py", "wait")
    pipes = [each for each in (child.stdout, child.stderr) if each and not each.closed] if child else []
    for pipe in pipes:
        unread = array.array("i", [0])
        fcntl.ioctl(pipe, _BYTES_IN_A_PIPE, unread)
        if unread[0] > max(fcntl.fcntl(pipe, _SIZE_OF_A_PIPE) - _PAGE, _PAGE):
            return {"kind": "full-pipe"}
    return None
