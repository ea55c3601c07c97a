"""Asks Docker or Podman, with the same global options as the user's call."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
from typing import Any, Mapping, Sequence
from urllib.parse import urlsplit

from rankdbg.common.domain.containers import Call

_PODMANS_REMOTE_OPTIONS = ("-r", "--remote", "--url", "-c", "--connection")
_THIS_HOST = ("localhost", "127.0.0.1", "::1")


class Engine:
    def __init__(self, program: str, call: Call, environment: Mapping[str, str]) -> None:
        self.name = call.tool
        self.environment = environment
        self.command = [program, *call.global_options]

    def ask(self, *words: str) -> str | None:
        """None if it fails."""
        done = subprocess.run(
            [*self.command, *words], env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        return None if done.returncode else os.fsdecode(done.stdout)

    async def ask_later(self, *words: str) -> str | None:
        process = await asyncio.create_subprocess_exec(
            *self.command, *words, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        return None if process.returncode else os.fsdecode(output)

    def inspect(self, kind: str, name: str) -> Any:
        """None if there is no such image or container."""
        text = self.ask(kind, "inspect", "--", name)
        return json.loads(text)[0] if text else None

    def pull(self, options: Sequence[str], image: str, is_quiet: bool) -> bool:
        """Progress goes to stderr, as when `run` pulls. Podman may ask a terminal which registry is meant."""
        screen, keyboard = subprocess.DEVNULL if is_quiet else 2, None if os.isatty(0) else subprocess.DEVNULL
        command = [*self.command, "pull", *options, "--", image]
        return not subprocess.call(
            command, env=self.environment, stdin=keyboard, stdout=screen, stderr=screen
        )

    def remote_daemon(self) -> str | None:
        """Its address, if it runs on another machine. Nothing is sent to it."""
        address = (
            self.ask("context", "inspect", "-f", "{{.Endpoints.docker.Host}}")
            if self.name == "docker"
            else None
        )
        if address is None:  # also where `docker` is Podman
            address = self.environment.get("CONTAINER_HOST") or self.environment.get(
                "CONTAINER_CONNECTION", ""
            )
            if any(word.partition("=")[0] in _PODMANS_REMOTE_OPTIONS for word in self.command):
                address = address or "its remote connection"
        parts = urlsplit(address.strip())
        is_here = not address or parts.scheme == "unix" or parts.hostname in _THIS_HOST
        return None if is_here else address.strip()


def is_running(container: Any) -> bool:
    return bool(container["State"]["Running"] or container["State"]["Status"] == "stopping")  # Podman's


def binds_of(container: Any) -> list[tuple[str, str]]:
    mounts = container.get("Mounts") or ()
    return [
        (os.path.realpath(each["Source"]), each["Destination"]) for each in mounts if each["Type"] == "bind"
    ]
