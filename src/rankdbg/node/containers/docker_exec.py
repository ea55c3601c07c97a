"""`docker exec`. Nothing can be mounted now, so a second `exec` brings our code, and carries the link."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any, Mapping

from rankdbg.common.system import paths
from rankdbg.common.system.bundle import bundle
from rankdbg.errors import RankdbgError
from rankdbg.node.containers import folder, variables
from rankdbg.node.containers.container import Container, Serve
from rankdbg.node.containers.engine import Engine, binds_of
from rankdbg.node.containers.options import Options

_START_SECONDS = 60
_END_SECONDS = 2


class RunningContainer(Container):
    def __init__(
        self, engine: Engine, options: Options, program: str, inspected: Any, theirs: Mapping[str, str]
    ) -> None:
        self.title = f"the container {options.target}"
        self.is_detached = options.is_on("--detach")
        self._engine = engine
        self._options = options
        self._program = program
        self._inspected = inspected
        self._theirs = theirs

    async def open(self, serve: Serve) -> list[str]:
        token, code, (ours, far_end) = os.urandom(6).hex(), bundle(), socket.socketpair()
        with far_end:
            self._relay = await asyncio.create_subprocess_exec(
                *self._command_of_the_relay(str(len(code)), token),
                env=self._engine.environment,
                stdin=far_end.fileno(),
                stdout=far_end.fileno(),
                stderr=subprocess.PIPE,
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(code)
        answer = b""
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            answer = await asyncio.wait_for(reader.readline(), _START_SECONDS)
        if not answer.startswith(b"{"):
            writer.transport.abort()
            raise await self._failure(answer)
        serve(reader, writer)
        relay = json.loads(answer)
        return variables.as_options(
            variables.with_agent(self._theirs, relay["folder"], token, relay["socket"])
        )

    async def mounts(self) -> list[tuple[str, str]]:
        return [] if self._engine.remote_daemon() else binds_of(self._inspected)

    async def tidy_up(self, is_in_use: bool) -> None:
        """The relay takes our code away. If it must wait for ranks, it outlasts the engine's client."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._relay.wait(), 0 if is_in_use else _END_SECONDS)
        if self._relay.returncode is None:
            self._relay.kill()

    def _command_of_the_relay(self, *arguments: str) -> list[str]:
        """As the same user, and with the same PATH to find a Python by."""
        same = [
            f"{each.name}={each.value}"
            for each in self._options.given
            if each.name in ("--user", "--privileged")
        ]
        same += variables.as_options({name: self._theirs[name] for name in self._theirs.keys() & {"PATH"}})
        finder = Path(paths.PYTHON_FINDER).read_text()
        loader = Path(__file__).with_name("loader.py").read_text()
        script = ["sh", "-c", finder, "rankdbg", loader, os.path.dirname(self._program) or "/nowhere"]
        return [*self._engine.command, "exec", "-i", *same, self._inspected["Id"], *script, *arguments]

    async def _failure(self, answer: bytes) -> RankdbgError:
        errors = b""
        with contextlib.suppress(asyncio.TimeoutError):
            _, errors = await asyncio.wait_for(self._relay.communicate(), _END_SECONDS)
        if answer.startswith(b"rankdbg:failed"):
            return RankdbgError(
                "It has no Python 3.8 or newer on its PATH.",
                "If it has one elsewhere, give the command's full path.",
            )
        complaint = (answer or errors).decode(errors="replace").strip().rpartition("\n")[2]
        return RankdbgError(
            f"Our relay, which needs `sh` and Python, does not start there: {complaint or 'no answer'}"
        )


def prepare(engine: Engine, words: list[str], options: Options) -> Container | None:
    """None if the engine is about to refuse the call, and will say why."""
    found = engine.inspect("container", options.target)
    if not found or not found["State"]["Running"] or found["State"]["Paused"]:
        return None
    for source, target in binds_of(found):
        if target == folder.MOUNT_POINT:
            folder.note_a_visit(source)
    theirs = variables.of_the_user(words, options, variables.of_the_config(found), engine)
    return RunningContainer(engine, options, "".join(words[options.end + 1 : options.end + 2]), found, theirs)
