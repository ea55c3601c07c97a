"""Stops that the program asks for itself: `breakpoint()` and its kin, and an uncaught exception."""

from __future__ import annotations

import atexit
import os
import sys
from threading import get_ident
from types import FrameType, TracebackType
from typing import Any

from rankdbg.common.system.faults import guard
from rankdbg.job.agent import endings, identity
from rankdbg.job.agent.agent import Agent
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.frames import is_hidden, place_of, traceback_of, walk
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.notes import notes
from rankdbg.job.runtime.patching import Function, wrap

_DEBUGGER_MODULES = ("pdb", "bdb", "torch.distributed", "ipdb.__main__", "IPython.core.debugger")


class StopPoints:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.functions: list[Function] = []
        self._last_failure: object = None

    def install(self) -> None:
        def breakpoint_hook(*args: Any, **kwargs: Any) -> None:
            self._stop_at_call(sys._getframe())

        def set_trace(*args: Any, **kwargs: Any) -> None:
            self._stop_at_call(sys._getframe())

        def on_pdb(pdb: Any) -> None:
            # The method too: torch.distributed.breakpoint and the usual "ForkedPdb" are subclasses.
            set_trace.__module__, set_trace.__qualname__ = "pdb", "set_trace"  # so that it can be pickled
            pdb.set_trace = pdb.Pdb.set_trace = set_trace
            wrap(pdb.Pdb, "message", _without_torchs_advice, optional=True)  # a kernel has a subclass here

        def excepthook(
            kind: type[BaseException], error: BaseException, traceback: TracebackType | None
        ) -> None:
            self.hold_after(error)
            previous_excepthook(kind, error, traceback)

        if os.environ.get("PYTHONBREAKPOINT") != "0":
            sys.breakpointhook = breakpoint_hook
        previous_excepthook, sys.excepthook = sys.excepthook, excepthook
        atexit.register(self._hold_at_exit)
        when_imported("pdb", "Stopping at pdb.set_trace", on_pdb)
        self.functions += [breakpoint_hook, set_trace]

    def _stop_at_call(self, ours: FrameType) -> None:
        state = self._agent.state
        frame = next((frame for frame in walk(ours) if not _is_debugger(frame)), None)
        if frame is None or {get_ident(), threads.owner_of(get_ident())} & threads.exempt:
            return
        if state.is_chosen:
            self._agent.debugger().stop_here(frame)
        elif not state.has_client:
            place, reason = place_of(frame), "Nobody is attached"
            if state.settings is not None and state.rank is None:
                reason = "A process of no rank" if state.is_worker else "A launcher"
                reason += " is never stopped"
            notes.say_once(
                f"{reason}, so the job runs past the breakpoint at {place['file']}:{place['line']}."
            )

    def hold_after(self, error: BaseException) -> None:
        """Keep the process in the failing frame. Once it exits, the launcher kills the other ranks."""
        state = self._agent.state
        if not isinstance(error, Exception) or state.is_worker or self._is_known(error):
            return
        # Scripts probe with `python -c "import x" || ...`, and mean that to fail.
        is_probe = sys.argv[:1] == ["-c"] and not identity.is_started_by_multiprocessing()
        if state.rank is not None and not is_probe:
            with guard("Stopping at an exception"):
                endings.tell_of_failure(self._agent, error)
                if state.stops_on("uncaught"):
                    self._agent.debugger().stop_after(error)

    def _is_known(self, error: BaseException) -> bool:
        """Whether it was the last failure too. Keeping that would keep its frames, and ids get reused."""
        links = [(id(link), link.tb_frame.f_code, link.tb_lasti) for link in traceback_of(error)]
        mark = (id(error), type(error), links[-1:])
        known, self._last_failure = self._last_failure, mark
        return mark == known

    def _hold_at_exit(self) -> None:
        """For a program that has replaced our excepthook, as rich and absl do."""
        error = getattr(sys, "last_value", None)
        if error is not None and error.__traceback__ and error.__traceback__.tb_frame.f_back is None:
            self.hold_after(error)

    def guarded(self, function: Function) -> Function:
        """For a rank's main function, where its caller catches what it raises, as multiprocessing does."""

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.hold_after(error)
                raise

        return run


def _is_debugger(frame: FrameType) -> bool:
    code = frame.f_code
    in_module = frame.f_globals.get("__name__") in _DEBUGGER_MODULES
    return is_hidden(code.co_filename) or in_module or code.co_name == "set_trace"


def _without_torchs_advice(original: Function, pdb: Any, message: str, *args: Any, **kwargs: Any) -> None:
    if "dist.breakpoint(rank=" not in str(message):  # it says to type `up`, and we stop there already
        original(pdb, message, *args, **kwargs)
