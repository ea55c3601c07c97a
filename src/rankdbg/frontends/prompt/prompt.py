"""The loop of a person at a terminal: wait for a stop, then take commands."""

from __future__ import annotations

import asyncio
import codeop
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable

from prompt_toolkit.formatted_text import FormattedText

from rankdbg.api.client import Client
from rankdbg.common.client.events import Event
from rankdbg.common.domain import ranksets
from rankdbg.common.system.tasks import BackgroundTasks, first_of
from rankdbg.errors import JobEndedError, RankdbgError
from rankdbg.frontends.console import interpreter, movement
from rankdbg.frontends.console.context import Context
from rankdbg.frontends.console.reply import CommandReply, text
from rankdbg.frontends.prompt import editing, keyboard
from rankdbg.frontends.prompt.screen import Screen

_SECOND_CONTROL_C_SECONDS = 3.0


class _JobMovedError(Exception):
    """The job ended, or another front end let it run, while a line was being typed."""


class Prompt:
    def __init__(
        self,
        client: Client,
        screen: Screen,
        to_job: Callable[[bytes], None] | None,
        suspend: Callable[[], None] | None,
    ) -> None:
        """`to_job` takes keystrokes for the job. It is None after `attach`: then the job is not ours."""
        self._client = client
        self._screen = screen
        self._to_job = to_job
        self._context = Context(client, can_restart=to_job is not None)
        self._editor = editing.line_editor(self._context, suspend)
        self._editor.app.key_processor.before_key_press += lambda _: self._start(client.touch())
        self._group = ""
        self._line_to_repeat = ""
        self._idle_control_c_at = 0.0
        self._is_idle = asyncio.Event()  # the prompt is open with no stop, since no rank was running
        self._tasks = BackgroundTasks("The prompt")

    async def run(self) -> list[str] | None:
        """Returns when the job has ended or the user has left. After `restart`, with the breakpoints."""
        client, context = self._client, self._context
        client.listeners.append(self._on_event)
        try:
            await self._carry_out(movement.await_stop(context), gives_job_the_keys=True)
            if client.is_stopped:
                self._screen.show([text("`help` lists the commands.", "dim")])
            while not client.ended.is_set() and not context.has_left:
                try:
                    await self._take_a_command()
                except _JobMovedError:
                    await self._carry_out(movement.await_stop(context), gives_job_the_keys=True)
        finally:
            client.listeners.remove(self._on_event)
        return context.restart_with

    async def _take_a_command(self) -> None:
        try:
            line = await self._read_statement() or self._line_to_repeat
        except KeyboardInterrupt:
            if self._is_idle.is_set():
                self._is_idle.clear()
                await self._on_control_c()
            return
        except EOFError:
            line = await self._what_control_d_means()
        command, argument = await interpreter.resolve(self._context, line)
        self._line_to_repeat = f":{command.names[0]}" if command is not None and command.repeats else ""
        if command is movement.QUIT and not await self._may_quit():
            return
        if line:
            await self._carry_out(
                interpreter.run(self._context, command, argument), command is movement.CONTINUE
            )

    async def _may_quit(self) -> bool:
        """It asks before it ends another terminal's job. One that we have not started is only left."""
        with contextlib.suppress(JobEndedError):
            if self._to_job is None and not (await self._client.describe()).get("guest_of"):
                return await self._ask("End the job? [y/N] ") == "y"
        return True

    async def _read_statement(self) -> str:
        """Python that is not complete goes on in further lines. An empty one ends a block."""
        lines = [(await self._read(self._message)).strip()]
        is_python = self._context.is_interacting or interpreter.parse(lines[0])[0] is None
        while is_python and _is_incomplete("\n".join(lines).removeprefix("!")):
            lines.append(await self._read(lambda: FormattedText([("bold ansimagenta", "... ")])))
        return "\n".join(lines)

    async def _what_control_d_means(self) -> str:
        if self._context.is_interacting:
            self._context.is_interacting = False
            return ""
        if self._to_job is None:
            return ":detach"
        answer = await self._ask("End the job (y), detach and let it run (d), or stay (N)? ")
        return {"y": ":quit", "d": ":detach"}.get(answer, "")

    async def _ask(self, question: str) -> str:
        try:
            return (await self._read(lambda: FormattedText([("bold", question)]))).strip().lower()[:1]
        except (KeyboardInterrupt, EOFError):
            return ""

    async def _read(self, message: Callable[[], FormattedText]) -> str:
        await self._refresh_group()
        if self._client.is_stopped == self._is_idle.is_set() or self._client.ended.is_set():
            raise _JobMovedError
        with self._screen.prompting(self._editor.app):
            return await self._editor.prompt_async(message, handle_sigint=False)

    def _message(self) -> FormattedText:
        name = "python" if self._context.is_interacting else "rankdbg"
        return FormattedText([("bold ansimagenta", f"({name}{self._group}) ")])

    async def _refresh_group(self) -> None:
        self._group = ""
        with contextlib.suppress(RankdbgError):
            ranks = ranksets.spell(thread.rank for thread in await self._client.group())
            within = (await self._client.focused()).within
            self._group = f" {ranks} / {within}" if within else f" {ranks}"
        self._editor.app.invalidate()

    async def _carry_out(self, work: Awaitable[CommandReply], gives_job_the_keys: bool) -> None:
        # During a step the keys stay ours, so that typing ahead works.
        to_job = self._to_job if gives_job_the_keys else None
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGINT, lambda: self._start(self._on_control_c())
        )
        with keyboard.passed_to(to_job) if to_job else contextlib.nullcontext():
            if gives_job_the_keys:
                self._is_idle.clear()
            reply = await (first_of(work, self._until_idle()) if gives_job_the_keys else work)
        if not self._client.ended.is_set():
            self._screen.show(reply.shown)

    async def _until_idle(self) -> CommandReply:
        await self._is_idle.wait()
        return CommandReply()

    async def _on_control_c(self) -> None:
        self._screen.after_control_c()
        if self._client.is_stopped:
            await self._client.interrupt()
        elif (await self._client.describe())["ranks"]:
            await self._client.pause()
        elif time.monotonic() - self._idle_control_c_at < _SECOND_CONTROL_C_SECONDS:
            self._context.has_left = True
            await (self._client.close() if self._to_job is None else self._client.terminate())
            await self._client.ended.wait()
        else:
            self._idle_control_c_at = time.monotonic()
            next_time = "leaves" if self._to_job is None else "ends the job"
            self._screen.note(
                f"No rank is running at the moment. Another Ctrl-C {next_time}, `continue` waits on, "
                "and `detach` returns to the shell."
            )
            self._is_idle.set()

    def _on_event(self, event: Event) -> None:
        app = self._editor.app
        if not app.is_running or app.is_done:
            return
        if event["event"] in ("stopped" if self._is_idle.is_set() else "resumed", "exited"):
            app.exit(exception=_JobMovedError())
        elif event["event"] in ("joined", "changed"):
            self._start(self._refresh_group())

    def _start(self, work: Awaitable[None]) -> None:
        async def run() -> None:
            with contextlib.suppress(RankdbgError):
                await work

        self._tasks.start(run())


def _is_incomplete(source: str) -> bool:
    try:
        return codeop.compile_command(source) is None
    except (SyntaxError, ValueError, OverflowError):
        return False  # the ranks will say what is wrong with it
