"""`apptainer exec`, `run` and `shell`, and Singularity's.

A container sources the scripts in /.singularity.d/env as it starts. Ours is bound in as the last, so it
extends whichever PYTHONPATH has won by then, also under --cleanenv or --no-eval.
"""

from __future__ import annotations

import asyncio
import os
import socket
from typing import Mapping

from rankdbg.common.domain.containers import binds_in
from rankdbg.errors import RankdbgError
from rankdbg.node.containers import folder, variables
from rankdbg.node.containers.container import Container, Serve
from rankdbg.node.containers.folder import MOUNT_POINT, MountedFolder
from rankdbg.node.containers.options import Options

_LAST_SCRIPT = "/.singularity.d/env/99-zz-rankdbg.sh"
_PREFIXES = ("SINGULARITY", "APPTAINER")
_CLEANING = ("CLEANENV", "CONTAINALL", "COMPAT")  # each keeps the host's variables out
_BIND_VARIABLES = [f"{tool}_{name}" for tool in _PREFIXES for name in ("BIND", "BINDPATH")]


class ApptainerContainer(Container):
    def __init__(self, options: Options, environment: Mapping[str, str], mounted: MountedFolder) -> None:
        self.title = f"the container of {options.target}"
        self._options = options
        self._environment = environment
        self._folder = mounted

    async def open(self, serve: Serve) -> list[str]:
        await asyncio.start_unix_server(serve, sock=self._folder.listen(folder.LINK, socket.SOCK_STREAM))
        is_clean = self._options.is_on(*(f"--{each.lower()}" for each in _CLEANING)) or any(
            self._environment.get(f"{tool}_{each}") for tool in _PREFIXES for each in _CLEANING
        )
        ours = variables.with_agent({}, MOUNT_POINT, self._folder.token)
        text = variables.as_a_script(ours, {} if is_clean else self._environment)
        script = self._folder.write("environment.sh", text)
        return ["--bind", f"{self._folder.path}:{MOUNT_POINT}:ro,{script}:{_LAST_SCRIPT}:ro"]

    async def mounts(self) -> list[tuple[str, str]]:
        return _mounts_of(self._environment, self._options)

    async def tidy_up(self, is_in_use: bool) -> None:
        (self._folder.shut if is_in_use else self._folder.remove)()


def prepare(environment: Mapping[str, str], options: Options, py_spy: str | None) -> Container:
    if options.target.startswith("instance://"):
        raise RankdbgError("Nothing can be bound into an instance.", "Name the image in its place.")
    if options.is_on("--writable"):
        raise RankdbgError(
            "Under --writable, no mount point can be added.", "Use --writable-tmpfs or --overlay."
        )
    return ApptainerContainer(options, environment, MountedFolder(True, py_spy))


def _mounts_of(environment: Mapping[str, str], options: Options) -> list[tuple[str, str]]:
    lists = [*(environment.get(name, "") for name in _BIND_VARIABLES), *options.values("--bind", "--home")]
    binds = binds_in(",".join(lists))
    for text in options.values("--mount"):
        fields = dict(field.partition("=")[::2] for field in text.split(","))
        source, target = (
            fields.get("source") or fields.get("src"),
            fields.get("destination") or fields.get("dst"),
        )
        if source and target:
            binds.append((source, target))
    return [(os.path.realpath(source), os.path.abspath(target)) for source, target in binds]
