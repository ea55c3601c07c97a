"""Answers the hub's questions about a thread, whether it is stopped, blocked or running."""

from __future__ import annotations

import os
import signal
import sys
import time
from functools import partial
from itertools import count
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

from rankdbg.common.protocol import requests
from rankdbg.common.protocol.framing import MAX_MESSAGE_BYTES, encode
from rankdbg.common.protocol.messages import Fingerprint, Frame, Value
from rankdbg.common.system import signal_errors
from rankdbg.errors import RankdbgError
from rankdbg.job.agent.collective_guard import GuardClient
from rankdbg.job.agent.debugger import Debugger
from rankdbg.job.agent.edits import Edits
from rankdbg.job.agent.hooks import Hooks
from rankdbg.job.agent.state import AgentState
from rankdbg.job.collectives import gate
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.engine import frame_locals
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.errors import describe_error
from rankdbg.job.runtime.frames import real_path
from rankdbg.job.runtime.modules import loaded_files
from rankdbg.job.values import (
    comparing,
    completion,
    definitions,
    evaluation,
    inspection,
    parameters,
    rendering,
    tokens,
)
from rankdbg.job.values.comparing import Comparison
from rankdbg.job.values.interruptible import Interrupted, InterruptibleCall
from rankdbg.job.values.variables import Child, Scope, StaleHandleError, Variables

if TYPE_CHECKING:
    from rankdbg.common.protocol.agent import Ask, Reply

_STUCK_AFTER_SECONDS = 1.0


class Requests:
    def __init__(self, state: AgentState, debugger: Debugger, hooks: Hooks) -> None:
        self._hooks = hooks
        self._state = state
        self._debugger = debugger
        self._variables = Variables()
        self._calls: dict[int, InterruptibleCall] = {}
        self._guards: dict[int, GuardClient] = {}
        self._comparisons: dict[int, Comparison] = {}
        self._comparison_handles = count(1)
        edits = Edits(debugger, hooks)
        self._handlers: dict[object, Callable[..., Any]] = {
            requests.SCOPES: self._scopes,
            requests.FIND_FUNCTION: lambda thread, name: definitions.bindings_of(name),
            requests.MODULE_PATHS: lambda thread: parameters.module_paths(self._all_frames(thread)),
            requests.DEFINITION: self._definition,
            requests.PARAMETERS: self._parameters,
            requests.DECODE: self._decode,
            requests.CENSUS: self._census,
            requests.JUMP: debugger.jump,
            requests.PREPARE_RELOAD: edits.prepare,
            requests.COMMIT_RELOAD: edits.commit,
            requests.RETRY_POINT: lambda thread: hooks.retries and hooks.retries.point(thread),
            requests.RETRY: lambda thread, stops: hooks.retries.arm(thread, stops),
            requests.FIND_FILE: self._find_file,
            requests.COLLECTIVES: lambda thread, count: oplog.latest(count, with_origins=True),
            requests.INTERRUPT: lambda thread: self.abandon(),
            requests.EVALUATE: self._evaluate,
            requests.VARIABLES: self._children,
            requests.ASSIGN: self._assign,
            requests.COMPLETE: self._complete,
            requests.FINGERPRINT: self._fingerprint,
            requests.FINGERPRINT_LOCALS: self._fingerprint_locals,
            requests.DIGESTS: partial(self._compared, Comparison.digests),
            requests.LEAF: partial(self._compared, Comparison.leaf),
            requests.CHUNK: partial(self._compared, Comparison.chunk),
            requests.DIFFERENCE: partial(self._compared, Comparison.difference),
        }

    def serve(self, request: Ask) -> None:
        number, kind, thread = request["id"], requests.BY_NAME[request["method"]], request["thread"]
        handle = partial(self._handlers[kind], thread, **request["params"])
        if not kind.runs_user_code:
            self._answer(number, handle)
            return
        guard = self._guards[number] = GuardClient(self._state, number)

        def work() -> Any:
            with gate.guarded(guard.judge(self._is_stopped(thread))):
                return handle()

        call = self._calls[number] = InterruptibleCall(work)
        task = partial(self._answer, number, call.run)
        suspension = self._debugger.suspended.get(thread)
        if suspension is None:
            threads.start_hidden(task)
        else:
            suspension.submit(task)

    def on_verdict(self, number: int, refusal: str | None) -> None:
        if guard := self._guards.get(number):
            guard.verdicts.put(refusal)

    def abandon(self) -> None:
        for call in list(self._calls.values()):
            call.interrupt()

    def abandon_if_stuck(self) -> None:
        """The user has told a thread to run on, which it cannot while it is in one of these."""
        if any(time.monotonic() - call.made_at > _STUCK_AFTER_SECONDS for call in list(self._calls.values())):
            self.abandon()

    def forget_values(self) -> None:
        self._variables.forget()
        self._comparisons.clear()

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        reply: Reply = {"type": "reply", "id": number}
        try:
            reply["result"] = work()
        except BaseException as error:  # `exit()` typed at the prompt must not end the rank
            reply["error"] = RankdbgError(describe_error(error), code="exception").as_failure()
            if _is_the_jobs(error):
                raise
        finally:
            self._reply(reply)

    def _reply(self, reply: Reply) -> None:
        number = reply["id"]
        self._guards.pop(number, None)
        call = self._calls.pop(number, None)
        if call is not None and call.output:
            reply["output"] = call.output
        data = encode(reply)
        if len(data) > MAX_MESSAGE_BYTES // 2:
            failure = RankdbgError("the answer is too large to send", code="too-large").as_failure()
            data = encode({"type": "reply", "id": number, "error": failure})
        self._state.channel.send_encoded(data)

    def _frame(self, thread: int, level: int) -> FrameType:
        return self._debugger.frame_at(thread, level)

    def _is_stopped(self, thread: int) -> bool:
        return thread in self._debugger.suspended

    def _scopes(self, thread: int, level: int) -> dict[str, int]:
        frame, suspension = self._frame(thread, level), self._debugger.suspended.get(thread)
        returned = suspension.hit.returned if suspension and level == 0 else ()
        scopes = {
            "locals": Scope(frame, False, suspension is not None, returned),
            "globals": Scope(frame, True, suspension is not None),
        }
        return {name: self._variables.handle_for(Child(name, scope)) for name, scope in scopes.items()}

    def _find_file(self, thread: int, name: str) -> list[str]:
        """Files of this process whose path ends in `name`: those it has loaded, or else could import."""
        ending = os.sep + os.path.normpath(name)
        loaded = map(os.path.abspath, loaded_files())
        importable = [os.path.join(folder, name) for folder in sys.path]
        found = [path for path in loaded if path.endswith(ending)] or filter(os.path.isfile, importable)
        return sorted({real_path(os.path.abspath(path)) for path in found})

    def _results(self, thread: int, source: str, frame: FrameType, style: str) -> list[Any]:
        """Only what the user typed may assign, or call a collective."""
        with inspection.evaluating(source, self._is_stopped(thread)):
            if style in ("glance", "copy"):
                return [evaluation.peek(source, frame, self._state.names)]
            return evaluation.run(source, frame, self._state.names, may_assign=self._is_stopped(thread))

    def _evaluate(self, thread: int, source: str, level: int, style: str) -> Value | None:
        results = self._results(thread, source, self._frame(thread, level), style)
        if not results:
            return None
        limit = rendering.SHORT if style == "glance" else rendering.LONG
        with inspection.read_only():
            return self._variables.describe(Child("", results[0], source), limit, pretty=style == "pretty")

    def _peek(self, thread: int, source: str, level: int) -> Any:
        return evaluation.peek(source, self._frame(thread, level), self._state.names)

    def _all_frames(self, thread: int) -> list[FrameType]:
        return [entry.frame for entry in self._debugger.stack(thread, libraries=True)]

    def _definition(self, thread: int, source: str, level: int) -> requests.Definition:
        return definitions.definition_of(self._peek(thread, source, level))

    def _parameters(self, thread: int, source: str, level: int) -> list[requests.ParameterRow]:
        with inspection.read_only():
            if source:
                return parameters.rows(parameters.of(self._peek(thread, source, level)))
            return parameters.rows(parameters.of_the_largest_model(self._all_frames(thread)))

    def _decode(self, thread: int, source: str, level: int) -> requests.Decoded:
        with inspection.read_only():
            batch = self._peek(thread, source, level) if source else tokens.batch_in(self._all_frames(thread))
            return tokens.decode(batch)

    def _census(self, thread: int) -> object:
        if (take := self._hooks.answers.get(requests.CENSUS.name)) is None:
            raise LookupError("this process has not imported torch")
        return take(self._all_frames(thread))

    def _children(self, thread: int, handle: int, only: str | None, start: int, limit: int) -> list[Value]:
        with inspection.read_only():
            return self._variables.children(handle, only, start, limit)

    def _assign(self, thread: int, handle: int, name: str, source: str, level: int) -> Value:
        if not self._is_stopped(thread):
            raise evaluation.ReadOnlyError(f"cannot assign to {name}: this rank is not stopped")
        value = self._peek(thread, source, level)
        with inspection.read_only():
            return self._variables.assign(handle, name, value)

    def _frame_like(self, thread: int, like: Frame) -> FrameType | None:
        """This thread's call of the function that another rank stands in."""
        entries = self._debugger.stack(thread, like["library"])
        same = [each for each in entries if each.is_in(like["file"], like["function"])]
        return min(same, key=lambda each: each.line != like["line"]).frame if same else None

    def _fingerprint(self, thread: int, source: str, like: Frame, style: str) -> requests.HeldFingerprint:
        results = self._results(
            thread, source, self._frame_like(thread, like) or self._frame(thread, 0), style
        )
        if not results:
            raise SyntaxError("`compare` needs an expression, and this is a statement")
        handle = next(self._comparison_handles)
        with inspection.read_only():
            comparison = self._comparisons[handle] = Comparison(results[0])
            return {**comparison.fingerprint(), "handle": handle}

    def _fingerprint_locals(self, thread: int, like: Frame) -> dict[str, Fingerprint]:
        frame = self._frame_like(thread, like)
        if frame is None:
            raise LookupError(f"this rank is not in {like['function']}")
        with inspection.read_only():
            return comparing.fingerprints(frame_locals.read(frame))

    def _compared(self, part: Callable[..., Any], thread: int, handle: int, **details: Any) -> Any:
        if handle not in self._comparisons:
            raise StaleHandleError
        with inspection.read_only():
            return part(self._comparisons[handle], **details)

    def _complete(self, thread: int, text: str, level: int) -> tuple[str, list[str]]:
        return completion.complete(text, evaluation.namespace(self._frame(thread, level), self._state.names))


def _is_the_jobs(error: BaseException) -> bool:
    """A signal during an expression is the job's, but for an alarm: the job's own is suspended."""
    if isinstance(error, Interrupted) or get_ident() != threads.main_ident():
        return False
    number = signal_errors.signal_behind(error)
    if number == signal.SIGALRM:
        return False
    return number is not None or type(error) is KeyboardInterrupt
