"""The line editor: history and completion."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import AsyncGenerator, Callable, Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from rankdbg.common.protocol.requests import COMPLETE
from rankdbg.common.system import paths
from rankdbg.errors import RankdbgError
from rankdbg.frontends.console import interpreter
from rankdbg.frontends.console.context import Context


def line_editor(context: Context, suspend: Callable[[], None] | None) -> PromptSession[str]:
    keys = KeyBindings()
    if suspend is not None:
        keys.add("c-z")(lambda _: run_in_terminal(suspend))
    output = create_output(sys.stderr)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # an answer that came late would be typed into the job
    return PromptSession(
        history=_history(),
        completer=_Completer(context),
        complete_while_typing=False,
        output=output,
        key_bindings=keys,
    )


class _ForgivingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):  # a full home folder is common on clusters
            super().store_string(string)


def _history() -> History:
    path = Path(paths.state_folder(), "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError:
        return InMemoryHistory()
    return _ForgivingHistory(str(path))


class _Completer(Completer):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._paths = PathCompleter(file_filter=lambda path: path.endswith(".py") or os.path.isdir(path))

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        word = document.text_before_cursor.lstrip().removeprefix("help ")
        return [Completion(name, -len(word)) for name in interpreter.names_starting_with(word)]

    async def get_completions_async(
        self, document: Document, complete_event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        typed = document.text_before_cursor
        command, argument = interpreter.parse(typed) if " " in typed.lstrip() else (None, typed)
        found = list(self.get_completions(document, complete_event))
        if command is not None and "PLACE" in command.arguments and " if " not in typed:
            found += self._paths.get_completions(Document(argument), complete_event)
        elif command is None or "EXPR" in command.arguments:
            found += await self._names(typed)
        for completion in found:
            yield completion

    async def _names(self, typed: str) -> list[Completion]:
        context = self._context
        try:
            thread = (await context.client.focused()).id
            prefix, names = await context.client.ask_one(
                thread, COMPLETE({"text": typed, "level": context.level})
            )
        except RankdbgError:
            return []
        return [Completion(name, -len(prefix)) for name in names]
