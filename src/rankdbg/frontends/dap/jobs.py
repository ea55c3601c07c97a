"""Starts the job that an editor's `launch` describes, or finds the one that its `attach` means."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import os
import subprocess
import sys
import tempfile

from rankdbg.api import directory
from rankdbg.api.client import Client
from rankdbg.common.system.link import Link
from rankdbg.errors import RankdbgError
from rankdbg.frontends.dap.arguments import Initialize, SessionKeys
from rankdbg.frontends.dap.protocol import Body, Connection
from rankdbg.frontends.ide import entry

_JobLink = Link[entry.OrderResult, entry.Order | entry.SharesTheConsole]

_TERMINAL_SECONDS = 60
_SUMMARY_SECONDS = 5
_OUTPUT_POLL_SECONDS = 0.1
_TERMINALS = {"integratedTerminal": "integrated", "externalTerminal": "external"}


class Jobs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._output: _Output | None = None
        self._to_job: _JobLink | None = None  # the job stops waiting for us when this closes

    async def connect(self, launch: Body | None, keys: SessionKeys, editor: Initialize) -> Client:
        if launch is None:
            wanted = None if keys.job is None else str(keys.job)
            return await directory.connect(await directory.find(wanted, for_editor=True))
        order = entry.read(launch)
        terminal = _TERMINALS.get(keys.console or "") if editor.supports_run_in_terminal_request else None
        link = self._to_job = await self._start(order, terminal, keys.name)
        link.send(order)
        answer = await link.receive()
        if answer is None:
            raise RankdbgError("rankdbg ended before the job began.", "Its output says why.")
        if "error" in answer:
            raise RankdbgError.from_failure(answer["error"])
        client = await directory.connect_to_folder(answer["folder"])
        if (output := self._output) is not None:
            client.listeners.append(lambda _: output.pass_on())  # what was printed before a stop comes first
            link.send({"shares_the_console": True})
        return client

    async def pass_on_the_summary(self) -> None:
        """`run` prints it after the job has ended, and then hangs up."""
        if self._output is not None and self._to_job is not None:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._to_job.receive(), _SUMMARY_SECONDS)
            self._output.pass_on()

    async def _start(self, order: entry.Order, terminal: str | None, title: object) -> _JobLink:
        arrivals: asyncio.Queue[_JobLink] = asyncio.Queue()
        with tempfile.TemporaryDirectory(dir=directory.private_folder()) as folder:
            socket = os.path.join(folder, "dap")
            server = await asyncio.start_unix_server(
                lambda *streams: arrivals.put_nowait(Link(*streams)), socket
            )
            command = [sys.executable, "-m", "rankdbg", "launched", socket]
            try:
                if terminal is None:
                    self._output = _Output(self._connection, command)
                else:
                    await self._connection.request(
                        "runInTerminal",
                        kind=terminal,
                        title=str(title or "rankdbg"),
                        cwd=order["cwd"],
                        args=command,
                    )
                return await asyncio.wait_for(arrivals.get(), _TERMINAL_SECONDS)
            except asyncio.TimeoutError:
                raise RankdbgError(
                    f"The job did not start within {_TERMINAL_SECONDS} s.",
                    'See whether the terminal is busy, or set "console": "internalConsole".',
                    code="no-answer",
                ) from None
            finally:
                server.close()


class _Output:
    """Runs a command, and shows its output in the debug console. A file, unlike a pipe, outlives us."""

    def __init__(self, connection: Connection, command: list[str]) -> None:
        self._connection = connection
        self._file = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._read_up_to = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self._file, stderr=self._file, start_new_session=True
        )
        self._following = asyncio.create_task(self._follow())

    def pass_on(self) -> None:
        while data := os.pread(self._file.fileno(), 1 << 16, self._read_up_to):
            self._read_up_to += len(data)
            self._connection.event("output", category="stdout", output=self._decoder.decode(data))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_OUTPUT_POLL_SECONDS)
            self.pass_on()
