"""Stacks, variables and the debug console."""

from __future__ import annotations

from itertools import count
from typing import Generic, NamedTuple, TypeVar

from rankdbg.api.client import Answer, Client
from rankdbg.common.domain import stack_views
from rankdbg.common.domain.members import who
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.messages import Frame, Value
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.console import expressions, interpreter
from rankdbg.frontends.console.context import Context
from rankdbg.frontends.dap import across, advice, arguments
from rankdbg.frontends.dap.paths import PathMap
from rankdbg.frontends.dap.protocol import Body
from rankdbg.frontends.dap.threads import Threads

T = TypeVar("T")


class _FrameId(NamedTuple):
    """A frame of a thread."""

    thread: str
    level: int


class _Remote(NamedTuple):
    """A value that an agent holds."""

    frame: _FrameId
    handle: int


class _AcrossRanks(NamedTuple):
    """The scope of that name or, with `variable`, one of its rows."""

    frame: _FrameId
    variable: str = ""


class _Handles(Generic[T]):
    """Numbers are never reused, so one from before a step cannot name something else."""

    def __init__(self) -> None:
        self.things: dict[int, T] = {}
        self._numbers = count(1)

    def add(self, thing: T) -> int:
        number = next(self._numbers)
        self.things[number] = thing
        return number

    def get(self, number: int | None) -> T:
        if number is None or number not in self.things:
            raise RankdbgError("The job has run since this was read.", code="not-found")
        return self.things[number]


class InspectionRequests:
    def __init__(
        self, client: Client, threads: Threads, paths: PathMap, editor: arguments.Initialize
    ) -> None:
        self._client = client
        self._threads = threads
        self._paths = paths
        self._editor = editor
        self._console = Context(client, waits_for_stops=False)
        self._frames: _Handles[_FrameId] = _Handles()
        self._values: _Handles[_Remote | _AcrossRanks | list[Body]] = _Handles()

    def forget(self) -> None:
        self._frames.things.clear()
        self._values.things.clear()

    async def frame_of(self, frame_id: int | None) -> tuple[str, Frame]:
        """With its thread."""
        thread, level = self._frames.get(frame_id)
        frames = await self._client.whole_stack(thread)
        return thread, frames[stack_views.at_level(frames, level)]

    async def on_stackTrace(self, given: arguments.StackTrace) -> Body:
        thread = self._threads.find(given.thread_id)
        frames = await self._client.ask_one(thread.id, requests.STACK({"libraries": False, "named": True}))
        frames = [{"level": level, **frame} for level, frame in enumerate(frames)]  # if read from outside
        if thread.reason not in ("exception", "finding"):  # only a failure opens inside the model
            frames = frames[stack_views.at_level(frames, 0) :] if frames else []
        frames = frames if self._console.shows_libraries else stack_views.folded(frames)
        start = given.start_frame or 0
        shown = frames[start : start + (given.levels or len(frames))]
        return {
            "stackFrames": [await self._describe(_FrameId(thread.id, each["level"]), each) for each in shown],
            "totalFrames": len(frames),
        }

    async def _describe(self, which: _FrameId, frame: Frame) -> Body:
        described: Body = {
            "id": self._frames.add(which),
            "name": frame.get("name", frame["function"]),
            "line": frame["line"] - self._editor.line_shift,
            "column": self._editor.first_column,
        }
        if frame["library"] and frame.get("role") != "model":
            described["presentationHint"] = "subtle"
        if "revision" in frame:
            described["source"] = self._paths.to_old_text(frame["file"], frame["revision"])
        elif not frame["file"].startswith("<"):
            described["source"] = await self._paths.to_editor(frame["file"])
        return described

    async def on_source(self, given: arguments.GetSource) -> Body:
        source = given.source or given
        if (old := self._paths.old_texts.get(source.source_reference)) is not None:
            return {"content": await self._client.running_source(*old), "mimeType": "text/x-python"}
        return {
            "content": await self._client.source(await self._paths.to_job(source)),
            "mimeType": "text/x-python",
        }

    async def on_exceptionInfo(self, given: arguments.OfThread) -> Body:
        thread = self._threads.find(given.thread_id)
        if thread.reason != "exception":
            raise RankdbgError("This thread did not stop at an exception.", code="refused")
        name, _, description = thread.detail.partition(": ")
        mode = "unhandled" if thread.fatal else "always"
        return {"exceptionId": name, "description": description, "breakMode": mode}

    async def on_scopes(self, given: arguments.InFrame) -> Body:
        frame = self._frames.get(given.frame_id)
        handles = await self._client.ask_one(frame.thread, requests.SCOPES({"level": frame.level}))

        def scope(name: str, content: _Remote | _AcrossRanks, **more: object) -> Body:
            return {"name": name, "variablesReference": self._values.add(content), "expensive": False, **more}

        return {
            "scopes": [
                scope("Locals", _Remote(frame, handles["locals"]), presentationHint="locals"),
                scope("Globals", _Remote(frame, handles["globals"])),
                # Editors leave an expensive scope closed until the user opens it.
                scope("Across ranks", _AcrossRanks(frame), expensive=True),
            ]
        }

    async def on_variables(self, given: arguments.GetVariables) -> Body:
        parent = self._values.get(given.variables_reference)
        if isinstance(parent, list):
            return {"variables": parent}
        if isinstance(parent, _AcrossRanks):
            return {"variables": await self._across_ranks(parent)}
        values = await self._client.ask_one(
            parent.frame.thread,
            requests.VARIABLES(
                {
                    "handle": parent.handle,
                    "only": given.filter,
                    "start": given.start or 0,
                    "limit": given.count or 0,
                }
            ),
        )
        return {"variables": [self._variable(parent.frame, value) for value in values]}

    async def _across_ranks(self, parent: _AcrossRanks) -> list[Body]:
        def row(name: str, value: str, reference: int = 0) -> Body:
            return {"name": name, "value": value, "variablesReference": reference}

        if parent.variable:
            return [row(*each) for each in await across.details(self._client, *parent.frame, parent.variable)]
        differing, compared = await across.differing_locals(self._client, *parent.frame)
        return [
            row(name, value, self._values.add(_AcrossRanks(parent.frame, name)))
            for name, value in differing.items()
        ] or [row("(none)", f"no local differs on {compared}")]

    def _variable(self, frame: _FrameId, value: Value) -> Body:
        reference = self._values.add(_Remote(frame, value["handle"])) if "handle" in value else 0
        variable: Body = {"name": value["name"], "value": value["text"], "variablesReference": reference}
        optional = {"type": "type", "evaluateName": "expression", "indexedVariables": "indexed"}
        return variable | {theirs: value.get(ours) for theirs, ours in optional.items() if value.get(ours)}

    async def on_setVariable(self, given: arguments.SetVariable) -> Body:
        parent = self._values.get(given.variables_reference)
        if not isinstance(parent, _Remote):
            raise RankdbgError("This row cannot be assigned to.", code="refused")
        value = await self._client.ask_one(
            parent.frame.thread,
            requests.ASSIGN(
                {
                    "handle": parent.handle,
                    "name": given.name,
                    "source": given.value,
                    "level": parent.frame.level,
                }
            ),
        )
        return self._variable(parent.frame, value)

    async def on_setExpression(self, given: arguments.SetExpression) -> Body:
        target = given.expression
        return await self._evaluate(given, f"{target} = ({given.value})\n{target}", "plain")

    async def on_completions(self, given: arguments.Completions) -> Body:
        frame, lines = await self._frame_of(given), given.text.split("\n")
        number = max((given.line or 0) + self._editor.line_shift, 1)
        if number > len(lines):
            raise UsageError(f"The text has no line {given.line}.")
        typed = lines[number - 1][: given.column - self._editor.first_column]
        if typed.startswith(":") and " " not in typed:
            prefix, names = typed[1:], interpreter.names_starting_with(typed[1:])
        else:
            prefix, names = await self._client.ask_one(
                frame.thread, requests.COMPLETE({"text": typed, "level": frame.level})
            )
        return {"targets": [{"label": name, "length": len(prefix)} for name in names]}

    async def on_evaluate(self, given: arguments.Evaluate) -> Body:
        if given.context == "repl":
            return await self._in_console(given.expression, given.frame_id)
        style: requests.Style = "copy" if given.context == "clipboard" else "glance"
        return _as_result(await self._evaluate(given, given.expression, style))

    async def _evaluate(self, given: arguments.InFrame, source: str, style: requests.Style) -> Body:
        frame = await self._frame_of(given)
        value = await self._client.ask_one(
            frame.thread, requests.EVALUATE({"source": source, "level": frame.level, "style": style})
        )
        if value is None:
            raise UsageError("That is a statement, and has no value.")
        return self._variable(frame, value)

    async def _in_console(self, source: str, frame_id: int | None) -> Body:
        if frame_id is not None:
            frame = self._frames.get(frame_id)
            self._console.level = frame.level
            await self._client.focus(frame.thread)
        if source.lstrip().startswith(":"):
            reply = await interpreter.execute(self._console, source.lstrip())
            if error := reply.error:
                raise RankdbgError(error.cause, advice.with_colons(error.fix), code=error.code)
            return {"result": advice.shown_in(reply), "variablesReference": 0}

        answers = await self._client.evaluate(source.removeprefix("!"), self._console.level)
        reply = expressions.reply_to(answers, hide_none=True)
        shown = advice.shown_in(reply)
        if all(answer.error for answer in answers):
            first = answers[0]
            raise RankdbgError(first.error if len(reply.groups) == 1 else shown, code=first.code)
        rows = [self._row_for(answer, answer.result) for answer in answers if answer.result]
        if len(answers) == 1 and rows and not answers[0].output:
            return _as_result(rows[0])
        expandable = any(row["variablesReference"] for row in rows)
        return {"result": shown, "variablesReference": self._values.add(rows) if expandable else 0}

    def _row_for(self, answer: Answer[Value | None], value: Value) -> Body:
        return self._variable(_FrameId(answer.thread, self._console.level), {**value, "name": who([answer])})

    async def _frame_of(self, given: arguments.InFrame) -> _FrameId:
        if given.frame_id is not None:
            return self._frames.get(given.frame_id)
        return _FrameId((await self._client.focused()).id, 0)


def _as_result(variable: Body) -> Body:
    kept: Body = {
        key: variable[key] for key in ("type", "variablesReference", "indexedVariables") if key in variable
    }
    return {"result": variable["value"], **kept}
