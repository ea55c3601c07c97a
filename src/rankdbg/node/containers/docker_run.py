"""`docker run` and `podman run`: one more mount and a few variables bring the agent in."""

from __future__ import annotations

import asyncio
import contextlib
import json
import signal
import socket
from typing import Any, Mapping

from rankdbg.common.domain import launchers
from rankdbg.errors import RankdbgError
from rankdbg.node.command import tree
from rankdbg.node.containers import folder, variables
from rankdbg.node.containers.container import Container, Serve
from rankdbg.node.containers.engine import Engine, binds_of, is_running
from rankdbg.node.containers.folder import MOUNT_POINT, MountedFolder
from rankdbg.node.containers.options import Options

# Those of `run` that choose which image is pulled, or how.
_PULL_OPTIONS = (
    "--platform",
    "--arch",
    "--os",
    "--variant",
    "--authfile",
    "--tls-verify",
    "--disable-content-trust",
)
_DETACH_AND_EXEC = "start the container with -d, and type `rankdbg run -- {} exec CONTAINER COMMAND`."


class NewContainer(Container):
    def __init__(
        self, engine: Engine, options: Options, mounted: MountedFolder, theirs: Mapping[str, str]
    ) -> None:
        self.title = f"the container of {options.target}"
        self.is_detached = options.is_on("--detach")
        self.crash_buffers = mounted.listen(folder.CRASH_BUFFERS, socket.SOCK_DGRAM)
        self._listener = mounted.listen(folder.LINK, socket.SOCK_STREAM)
        self._engine = engine
        self._folder = mounted
        self._id_file = options.last("--cidfile") or mounted.id_file
        self._variables = variables.with_agent(theirs, MOUNT_POINT, mounted.token)
        self._known_id = ""
        self._was_stopped = False
        self._is_mount_readable: bool | None = None
        self._status: asyncio.Future[int | None] | None = None

    @property
    def _id(self) -> str:
        """Empty until the engine has made the container."""
        with contextlib.suppress(OSError), open(self._id_file) as file:
            self._known_id = self._known_id or file.read().strip()
        return self._known_id

    async def _inspect(self) -> Any:
        """None until the engine has made the container, and once it has removed it."""
        text = self._id and await self._engine.ask_later("container", "inspect", "--", self._id)
        return json.loads(text)[0] if text else None

    async def open(self, serve: Serve) -> list[str]:
        await asyncio.start_unix_server(serve, sock=self._listener)
        id_file = [f"--cidfile={self._id_file}"] * (self._id_file == self._folder.id_file)
        return [
            f"--volume={self._folder.path}:{MOUNT_POINT}:ro",
            *id_file,
            *variables.as_options(self._variables),
        ]

    async def mounts(self) -> list[tuple[str, str]]:
        binds = binds_of(await self._inspect() or {})
        return [each for each in binds if each[1] != MOUNT_POINT]

    def status(self) -> asyncio.Future[int | None]:
        async def wait() -> int | None:
            text = self._id and await self._engine.ask_later("wait", self._id)
            return int(text) if text and text.strip().isdecimal() else None

        self._status = self._status or asyncio.ensure_future(wait())
        return self._status

    async def why_a_python_is_missing(self) -> str | None:
        header, *rows = ((self._id and await self._engine.ask_later("top", self._id)) or "").split("\n")
        commands = (row.split()[len(header.split()) - 1 :] for row in rows if row)
        python = next((words for words in commands if words and launchers.is_python(words[0])), None)
        if python is None:
            return None
        lead = f"{python[0]} runs without the debugger in {self.title}"
        if self._is_mount_readable is None:
            check = f"test -r {MOUNT_POINT}/rankdbg/__init__.py || echo no"
            self._is_mount_readable = not await self._engine.ask_later("exec", self._id, "sh", "-c", check)
        if not self._is_mount_readable:
            return (
                f"{lead}, which cannot read the mounted {self._folder.path}. Under SELinux, add "
                f"`--security-opt label=disable`. Or {_DETACH_AND_EXEC.format(self._engine.name)}"
            )
        return (
            f"{lead}. It must be 3.8 or newer, have no -I, -E or -S flag, and get the container's variables, "
            "which `su -`, `sudo` and `env -i` drop."
        )

    def why_nothing_joined(self, still_runs: bool) -> str | None:
        if not self._id:
            return None  # the engine has said why there is no container
        if self._folder.was_visited:
            return None  # it is only there for `exec`
        if still_runs:
            return (
                f"No Python has started in {self.title} so far, and the session does not wait for one. "
                f"To wait, leave out -d. To start one, type `rankdbg run -- {self._engine.name} exec "
                f"{self._id[:12]} COMMAND`."
            )
        return super().why_nothing_joined(still_runs)

    async def freeze_its_first_process(self, is_noisy: bool) -> None:
        found = await self._inspect()
        if found and (is_noisy or not tree.catches_or_ignores(found["State"]["Pid"], signal.SIGTERM)):
            await self._engine.ask_later("kill", "--signal=STOP", self._id)

    async def stop(self, seconds: float) -> bool:
        found = await self._inspect()
        if not (found and is_running(found)):
            return False
        self._was_stopped = True
        await self._engine.ask_later(*(["stop", "-t", str(int(seconds))] if seconds else ["kill"]), self._id)
        return True

    async def tidy_up(self, is_in_use: bool) -> None:
        if is_in_use:
            self._folder.shut()
            return
        found = await self._inspect()
        if found and not (found["HostConfig"]["AutoRemove"] and (self._was_stopped or not is_running(found))):
            self._folder.empty()
            return
        self._folder.remove()
        if found and self._was_stopped:  # Podman's own clean-up may have been killed with the job
            await self._engine.ask_later("rm", "--force", "--volumes", self._id)


def prepare(engine: Engine, words: list[str], options: Options, py_spy: str | None) -> Container | None:
    """None if the engine is about to refuse the call, and will say why."""
    if address := engine.remote_daemon():
        raise RankdbgError(
            f"Its daemon is on another machine ({address}), which cannot mount our files.",
            f"Type `rankdbg run --ssh HOST -- {engine.name} run ...`. "
            f"Or {_DETACH_AND_EXEC.format(engine.name)}",
        )
    inherited = _variables_of_the_image(engine, options)
    if inherited is None:
        return None
    theirs = variables.of_the_user(words, options, inherited, engine)
    mounted = MountedFolder(options.is_on("--rm") and not options.is_on("--detach"), py_spy)
    return NewContainer(engine, options, mounted, theirs)


def _variables_of_the_image(engine: Engine, options: Options) -> Mapping[str, str] | None:
    if options.is_on("--rootfs"):
        return {}
    policy, name = options.last("--pull"), options.target
    image = None if policy in ("always", "newer") else engine.inspect("image", name)
    if image is None and policy != "never":  # `run` is about to pull it anyway
        chosen = [f"{each.name}={each.value}" for each in options.given if each.name in _PULL_OPTIONS]
        if engine.pull(chosen, name, options.is_on("--quiet")):
            # Podman also takes names such as `oci-archive:FILE`. What it prints is the id.
            image = engine.inspect("image", name) or engine.inspect(
                "image", (engine.ask("pull", "-q", name) or "").strip()
            )
    return None if image is None else variables.of_the_config(image)
