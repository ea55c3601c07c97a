"""Answers the hub's questions about a thread, whether it is stopped, blocked or running."""

from __future__ import annotations

import os
import sys
from functools import partial
from types import FrameType
from typing import Any, Callable

from rankdbg.agent import completion, evaluation, rendering, threads
from rankdbg.agent.debugger import Debugger
from rankdbg.agent.errands import Errand
from rankdbg.agent.standing import Standing
from rankdbg.agent.variables import Child, Scope, Variables
from rankdbg.wire.framing import MAX_MESSAGE_BYTES, Message, encode
from rankdbg.wire.messages import Frame, Value


class Requests:
    def __init__(self, standing: Standing, debugger: Debugger) -> None:
        self._standing = standing
        self._debugger = debugger
        self._variables = Variables()
        self._errands: dict[int, Errand] = {}
        # These run none of the job's code, so the agent's thread answers them itself.
        self._quick: dict[str, Callable[..., Any]] = {
            "stack": self._stack,
            "scopes": self._scopes,
            "find_file": self._find_file,
            "interrupt": lambda thread: self.abandon(),
        }
        self._slow: dict[str, Callable[..., Any]] = {
            "evaluate": self._evaluate,
            "variables": self._children,
            "assign": self._assign,
            "complete": self._complete,
        }

    def serve(self, request: Message) -> None:
        number, method, thread = request["id"], request["method"], request["thread"]
        if method in self._quick:
            self._answer(number, partial(self._quick[method], thread, **request["params"]))
            return
        errand = self._errands[number] = Errand(partial(self._slow[method], thread, **request["params"]))
        task = partial(self._answer, number, errand.run)
        suspension = self._debugger.suspended.get(thread)
        if suspension is None:
            threads.start_hidden(task)
        else:
            suspension.submit(task)

    def abandon(self) -> None:
        for errand in list(self._errands.values()):
            errand.interrupt()

    def forget_values(self) -> None:
        self._variables.forget()

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        reply: Message = {"type": "reply", "id": number}
        try:
            reply["result"] = work()
        except BaseException as error:  # `exit()` typed at the prompt must not end the rank
            reply["error"] = evaluation.describe_error(error)
        errand = self._errands.pop(number, None)
        if errand is not None and errand.output:
            reply["output"] = errand.output
        data = encode(reply)
        if len(data) > MAX_MESSAGE_BYTES // 2:
            data = encode({"type": "reply", "id": number, "error": "the answer is too large to send"})
        self._standing.channel.send_encoded(data)

    def _frame(self, thread: int, level: int) -> FrameType:
        entries = self._debugger.stack(thread)
        if not entries:
            raise LookupError("this thread is running no Python code")
        return entries[min(level, len(entries) - 1)].frame

    def _is_stopped(self, thread: int) -> bool:
        return thread in self._debugger.suspended

    def _stack(self, thread: int, libraries: bool = False) -> list[Frame]:
        return [entry.describe() for entry in self._debugger.stack(thread, libraries)]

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
        modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
        loaded = [os.path.abspath(vars(module).get("__file__") or "") for module in modules]
        importable = [os.path.join(folder, name) for folder in sys.path]
        found = [path for path in loaded if path.endswith(ending)] or filter(os.path.isfile, importable)
        return sorted({os.path.realpath(path) for path in found})

    def _evaluate(self, thread: int, source: str, level: int, style: str) -> Value | None:
        frame, rank = self._frame(thread, level), self._standing.rank
        if style in ("glance", "copy"):
            value = Child("", evaluation.peek(source, frame, rank), source)
            return self._variables.describe(value, rendering.SHORT if style == "glance" else rendering.LONG)
        results = evaluation.run(source, frame, rank, may_assign=self._is_stopped(thread))
        if not results:
            return None
        return self._variables.describe(
            Child("", results[0], source), rendering.LONG, pretty=style == "pretty"
        )

    def _children(self, thread: int, handle: int, only: str | None, start: int, limit: int) -> list[Value]:
        return self._variables.children(handle, only, start, limit)

    def _assign(self, thread: int, handle: int, name: str, source: str, level: int) -> Value:
        if not self._is_stopped(thread):
            raise evaluation.ReadOnlyError(f"cannot assign to {name}: this rank is not stopped")
        value = evaluation.peek(source, self._frame(thread, level), self._standing.rank)
        return self._variables.assign(handle, name, value)

    def _complete(self, thread: int, text: str, level: int) -> tuple[str, list[str]]:
        return completion.complete(
            text, evaluation.namespace(self._frame(thread, level), self._standing.rank)
        )
