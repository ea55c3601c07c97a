"""Notices that this process waits for others, inside a compiled program.

XLA does not tell of its collectives. But a program that spans processes, has not ended, and uses no CPU
can only be waiting. One that is slow or is being compiled uses the CPU, and so is no wait.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from rankdbg.common.domain import ranksets
from rankdbg.common.protocol.messages import Place
from rankdbg.common.system import signal_errors
from rankdbg.job.agent.state import AgentState
from rankdbg.job.collectives.oplog import Op, oplog
from rankdbg.job.integrations.jax import readiness
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.frames import user_place

_RECENT_CALLS = 64
_SECONDS_BETWEEN_LOOKS = 0.2
_SHARE_OF_A_CORE = 0.05  # below it lie JAX's heartbeats


class _Call(NamedTuple):
    name: str
    place: Place | None
    ranks: frozenset[int]
    result: Callable[[], Any]  # a weak reference to one of its arrays


class _Found(NamedTuple):
    op: Op
    goes_on: Callable[[], bool]


class Waiting:
    """`look` runs on the agent's thread, and the rest on the job's."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self._idle_in_epoch: int | None = None
        self._recent: deque[_Call] = deque(maxlen=_RECENT_CALLS)
        self._inside: _Call | None = None
        self._found: _Found | None = None
        self._all_ended_at = 0  # the count of calls at which nothing was left to wait for
        self._looked_at, self._cpu_seconds = time.monotonic(), _cpu_seconds()

    @contextlib.contextmanager
    def dispatching(self, name: str, frame: FrameType, ranks: frozenset[int]) -> Iterator[list[Any]]:
        """A small program runs inside this. Any other runs later, and its results go in the list."""
        results: list[Any] = []
        call = self._inside = _Call(name, user_place(frame), ranks, _nothing)
        try:
            yield results
        finally:
            self._inside = None
            oplog.calls += 1  # so the hub sees a loop move, even if it finds that at the same line each time
        is_an_array = results and hasattr(results[-1], "is_ready")
        self._recent.append(call._replace(result=weakref.ref(results[-1])) if is_an_array else call)

    def look(self) -> None:
        if not self._recent and self._inside is None and self._found is None:
            return
        if self._found is not None and not self._found.goes_on():
            self._replace(None)
        now = time.monotonic()
        if now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        cpu_seconds = _cpu_seconds()
        is_idle = cpu_seconds - self._cpu_seconds < _SHARE_OF_A_CORE * (now - self._looked_at)
        self._looked_at, self._cpu_seconds = now, cpu_seconds
        settings = self._state.settings
        epoch = settings["epoch"] if settings else None
        if is_idle:
            self._idle_in_epoch = epoch
            if self._found is None:
                self._replace(self._find())
        elif not clock.is_paused or epoch != self._idle_in_epoch:  # or else it is our own reading of values
            self._replace(None)

    def _replace(self, found: _Found | None) -> None:
        if self._found is not None:
            oplog.unblock(self._found.op)
        if found is not None:
            oplog.block(found.op, for_sure=False)
        self._found = found

    def _find(self) -> _Found | None:
        if (inside := self._inside) is not None:
            return _Found(_op_for(inside), lambda: self._inside is inside)
        count, calls = oplog.calls, list(self._recent)
        if not calls or count == self._all_ended_at:
            return None
        # The program may have dropped the result that we know of, and kept another.
        results = ((call, result) for call in calls if (result := call.result()) is not None)
        oldest = next((pair for pair in results if readiness.is_pending(pair[1])), None)
        call, array = oldest or (calls[-1], readiness.unfinished_shared_array())
        if array is None:
            self._all_ended_at = count
            return None
        held = weakref.ref(array)
        return _Found(_op_for(call), lambda: (each := held()) is not None and readiness.is_pending(each))


def _op_for(call: _Call) -> Op:
    op = Op(call.name, None, peers=ranksets.spell(call.ranks))
    op.wait["called_at"] = call.place
    return op


def _nothing() -> None:
    return None


def _cpu_seconds() -> float:
    """Of the main thread and XLA's. A data loader's threads may work while the rank waits, and so do we."""
    others = {each.native_id for each in threading.enumerate() if each.ident != threads.main_ident()}
    seconds = time.process_time()
    for thread in filter(None, {*others, threading.get_native_id()}):
        with signal_errors.suppress(OSError):  # it has ended
            seconds -= time.clock_gettime((~thread << 3) | 6)  # Linux's number for a thread's CPU clock
    return seconds
