"""Tells the hub how this process ends, or leaves it in the crash buffer if there is no time to."""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
from itertools import takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from rankdbg.common.formats.crash_buffer import crash_buffer
from rankdbg.common.system import signal_errors
from rankdbg.common.system.faults import guard
from rankdbg.job.agent.agent import Agent
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.descriptors import map_file, move_up
from rankdbg.job.runtime.frames import is_user, place_of, walk
from rankdbg.job.runtime.patching import Function, wrap

if TYPE_CHECKING:
    from rankdbg.common.protocol.agent import Ending
    from rankdbg.common.protocol.crashes import ErrorDetails
    from rankdbg.common.protocol.memory import Census

_SECONDS_FOR_A_LOOK = 2.5


class Endings:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._state = agent.state
        self._is_faulthandler_ours = not faulthandler.is_enabled()
        self._enable_faulthandler, self._disable_faulthandler = faulthandler.enable, faulthandler.disable

    def install(self) -> None:
        def give_way(original: Function, *args: Any, **kwargs: Any) -> Any:
            self._is_faulthandler_ours = False
            return original(*args, **kwargs)

        def exit_(original: Function, *args: Any, **kwargs: Any) -> Any:
            with guard("Noting an exit"):
                self._on_exit(next(iter((*args, *kwargs.values())), None), sys._getframe())
            return original(*args, **kwargs)

        self._open_crash_buffer()
        wrap(faulthandler, "enable", give_way)
        wrap(faulthandler, "disable", give_way)
        # Some programs enable it only if nobody has.
        wrap(faulthandler, "is_enabled", lambda original: original() and not self._is_faulthandler_ours)
        wrap(sys, "exit", exit_)
        wrap(sys.modules["os"], "_exit", exit_)
        os.register_at_fork(after_in_child=self._open_crash_buffer)
        self._agent.hooks.tick.subscribe("Noting where a worker is", self._note_a_workers_place)

    def _open_crash_buffer(self) -> None:
        crash_buffer.open(move_up, map_file)
        self._catch_faults()

    def _catch_faults(self) -> None:
        if crash_buffer.descriptor is not None and self._is_faulthandler_ours:
            self._enable_faulthandler(crash_buffer.descriptor, all_threads=True)

    def set_fault_handlers(self, install: Function) -> None:
        """Runs a function that sets some, and keeps ours in front. faulthandler then passes a signal on."""
        if self._is_faulthandler_ours:
            self._disable_faulthandler()
        try:
            install()
        finally:
            with guard("Noting a fault"):
                self._catch_faults()

    def _note_a_workers_place(self) -> None:
        """Its last one in the user's code. Beyond `_bootstrap` lies what it has inherited from its parent."""
        if self._state.is_worker:
            frames = walk(threads.copy_of_top_frame(threads.main_ident()))
            own = takewhile(lambda frame: frame.f_code.co_name != "_bootstrap", frames)
            crash_buffer.see(next((place_of(each) for each in own if is_user(each.f_code.co_filename)), None))

    def _on_exit(self, code: object, frame: FrameType) -> None:
        state, error = self._state, sys.exc_info()[1]
        state.flush_log_points()
        if state.is_worker or state.rank is None:
            return
        from rankdbg.common.formats import redaction
        from rankdbg.job.agent import evidence

        status = code if isinstance(code, int) else int(code is not None)
        if status and isinstance(error, Exception):  # as Hydra does: it prints the traceback, and exits
            tell_of_failure(self._agent, error)
        state.send(
            {
                "type": "ending",
                "how": "exit",
                "status": status,
                "is_for_a_signal": signal_errors.is_in_a_handler(frame),
                "text": redaction.scrub(f"SystemExit: {code}", os.environ) if isinstance(code, str) else "",
                "stack": evidence.stack_of(frame),
                "progress": oplog.progress.copy(),
            }
        )


def tell_of_failure(agent: Agent, error: BaseException) -> None:
    """A rank waits for the hub to look at its peers, since their launcher ends them once it has exited."""
    from rankdbg.job.agent import evidence, failures

    state, reader, seen = agent.state, agent.hooks.model_reader, threading.Event()
    text, stack = evidence.of_failure(error)
    details: ErrorDetails = {}
    message: Ending = {
        "type": "ending",
        "how": "exception",
        "text": text,
        "stack": stack,
        "progress": oplog.progress.copy(),
        "details": details,
        "waits": state.is_a_rank and state.settings is not None,
    }
    with guard("Adding to an error"):
        if chain := failures.chain_of(error):
            details["chain"] = chain
        if names := reader and reader.names_in(error, text):
            details["parameters"] = names
        message["files"] = failures.files_of(error)
    with guard("Finding what holds the memory"):
        if failures.is_for_lack_of_memory(error) and (take := agent.hooks.answers.get("census")):
            details["memory"] = cast("Census", take(failures.frames_of(error)))
    agent.hooks.messages["seen"] = lambda _: seen.set()
    state.send(message)
    if message["waits"]:
        seen.wait(_SECONDS_FOR_A_LOOK)
