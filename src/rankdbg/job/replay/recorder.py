"""Writes down all that this rank gets from outside."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from functools import partial
from itertools import count
from types import ModuleType
from typing import Any, Callable, Iterator

from rankdbg.common.domain import ranksets
from rankdbg.common.formats import recording, redaction
from rankdbg.common.protocol.messages import Recording
from rankdbg.common.system import signal_errors
from rankdbg.job.agent.hooks import Hooks
from rankdbg.job.collectives import gate
from rankdbg.job.integrations.torch import arrivals, dispatch, raw
from rankdbg.job.integrations.torch.device import enqueued
from rankdbg.job.integrations.torch.device.base import comes_true
from rankdbg.job.replay import calls, nondeterminism, variables
from rankdbg.job.replay.backlog import Backlog
from rankdbg.job.runtime.errors import describe_error
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.notes import notes
from rankdbg.job.runtime.patching import Function, wrap

_SECONDS_FOR_THE_LAST_COPIES = 5


class Recorder:
    def __init__(
        self, wanted: Recording, start: dict[str, Any], parents_variables: dict[str, str], hooks: Hooks
    ) -> None:
        """`start` says how the program was started: see `program.Program`."""
        self.variables: dict[str, str] = {}
        self._wanted = wanted
        self._rank: int | None = None
        self._numbers = count(1)
        self._calls, self._results = Backlog(in_order=True), Backlog(in_order=False)
        self._recording = recording.Writer(wanted["limit"], self._say_why_it_stops)
        self._recording.write(recording.START, {**start, "args": redaction.without_secrets(start["args"])})
        for name, value in parents_variables.items():
            self._keep_variable(name, value)
        variables.watch(self._keep_variable)
        nondeterminism.tap_seeds(self._tap)
        nondeterminism.tap_stores(nondeterminism.unless_typed(self._tap))
        when_imported("torch.distributed.distributed_c10d", "Recording", self._on_c10d)
        hooks.tick.subscribe("Recording", self._write_what_has_come)
        hooks.exiting.subscribe("Recording", self._write_the_rest)
        os.register_at_fork(after_in_child=self._leave_it_to_the_parent)

    def _keep_variable(self, name: str, value: str) -> None:
        self.variables[name] = value
        self._recording.write(recording.VARIABLE, {"name": name, "value": value})

    def _leave_it_to_the_parent(self) -> None:
        self._recording.stop()
        self._calls, self._results = Backlog(in_order=True), Backlog(in_order=False)
        self._recording = recording.Writer(0, self._say_why_it_stops)  # with a lock that nobody holds
        self._recording.stop()

    def _say_why_it_stops(self, reason: str) -> None:
        notes.say_once(f"The recording of rank {self._rank} stops here: {reason}. The job goes on.")

    def _on_c10d(self, c10d: ModuleType) -> None:
        def on_new_world(original: Function, world: Any) -> None:
            original(world)
            if world is not None and self._rank is None and self._recording.is_on:
                self._begin(world.rank(), world.size())

        # Not init_process_group itself, which a spawned program has imported before we come.
        wrap(c10d, "_update_default_pg", on_new_world)

    def _begin(self, rank: int, size: int) -> None:
        self._rank, chosen = rank, ranksets.parse_or_all(self._wanted["ranks"])
        if chosen is not None and rank not in chosen:
            self._recording.stop()
            return
        with self._stopping_on_errors():
            dispatch.install()
            arrivals.install()
            torch = sys.modules["torch"]
            world = {"rank": rank, "size": size, "torch": str(torch.__version__)}
            self._recording.write(recording.START, world)
            self._recording.open(self._wanted["folder"], rank)
            dispatch.add(self._on_collective, dispatch.RECORDING)
            dispatch.on_symmetric_memory.append(self._on_symmetric_memory)

    @contextlib.contextmanager
    def _stopping_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._recording.stop(describe_error(error))  # after a signal too, since an entry is lost
            signal_errors.pass_on(error)

    def _tap(self, channel: str, live: Callable[[], Any]) -> Any:
        value = live()
        if self._recording.is_on:
            with self._stopping_on_errors():
                self._recording.write(recording.EVENT, {"channel": channel, "value": value})
        return value

    def _on_collective(self, call: dispatch.Call) -> Any:
        # What the user types at the prompt is not the program's.
        if not self._recording.is_on or gate.is_guarded() or not call.telling_tensors:
            return call.proceed()
        if (device := call.device) is not None and enqueued.is_capturing(device):
            self._stop("a CUDA graph holds a collective, and its replays cannot be recorded")
            return call.proceed()
        number = next(self._numbers)
        with self._stopping_on_errors():
            self._write_what_has_come()
            header = {"channel": calls.CHANNEL, "number": number, **calls.describe(call)}
            sent = calls.sent_by(call)
            copies = raw.copies(sent)
            if copies.are_the_jobs:
                header["checksum"] = raw.checksum(sent)
            self._calls.add(copies.is_ready, partial(self._write_call, header, copies))
        result = call.proceed()
        with self._stopping_on_errors():
            asks_who_sent_it = call.name == "recv" and call.get("src") is None
            on_arrival = partial(self._on_arrival, number, call.received, asks_who_sent_it)
            return arrivals.follow(call, result, on_arrival)
        return result

    def _on_symmetric_memory(self, call: dispatch.Call) -> Any:
        self._stop(f"{call.name} works on symmetric memory, which cannot be recorded")
        return call.proceed()

    def _on_arrival(self, number: int, tensors: list[Any], asks_who_sent_it: bool, work: Any) -> None:
        if self._recording.is_on:
            with self._stopping_on_errors():
                header = {
                    "channel": f"result {number}",
                    "source": work._source_rank() if asks_who_sent_it else 0,
                }
                copies = raw.copies(tensors)
                write = partial(self._write_result, header, copies)
                if copies.are_the_jobs:
                    write()
                else:
                    self._results.add(copies.is_ready, write)

    def _write_call(self, header: dict[str, Any], copies: raw.Copies) -> None:
        if "checksum" not in header:
            header["checksum"] = raw.checksum(copies.tensors)
        self._recording.write(recording.EVENT, header)

    def _write_result(self, header: dict[str, Any], copies: raw.Copies) -> None:
        with contextlib.ExitStack() as stack:
            payloads = [stack.enter_context(raw.bytes_of(each)) for each in copies.tensors]
            self._recording.write(recording.EVENT, header, payloads)

    def _write_what_has_come(self) -> bool:
        """Says whether that was all."""
        with self._stopping_on_errors():
            return self._calls.drain() & self._results.drain()
        return True

    def _write_the_rest(self) -> None:
        comes_true(self._write_what_has_come, time.monotonic() + _SECONDS_FOR_THE_LAST_COPIES)

    def _stop(self, reason: str) -> None:
        self._write_what_has_come()
        self._recording.stop(reason)
