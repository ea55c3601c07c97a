"""What a gateway needs to know of its container, whichever tool starts it."""

from __future__ import annotations

import abc
import asyncio
import socket
from typing import Callable

Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]


class Container(abc.ABC):
    """The defaults suit one that cannot be asked, and needs no ending but that of its processes."""

    title: str
    is_detached = False  # the user's command returns at once
    crash_buffers: socket.socket | None = None

    @abc.abstractmethod
    async def open(self, serve: Serve) -> list[str]:
        """Returns the options that the user's command needs. `serve` gets the link of each relay in there."""

    @abc.abstractmethod
    async def mounts(self) -> list[tuple[str, str]]:
        """Folders of the host, each with its name inside."""

    def status(self) -> asyncio.Future[int | None] | None:
        """Of its first process, once that has started. None if the container is not the job's own."""
        return None

    async def why_a_python_is_missing(self) -> str | None:
        """While no agent has come. None unless a Python runs in it."""
        return None

    def why_nothing_joined(self, still_runs: bool) -> str | None:
        return f"Nothing was debugged in {self.title}: no Python 3.8 or newer in it has loaded the agent."

    async def freeze_its_first_process(self, is_noisy: bool) -> None:  # noqa: B027
        """If SIGTERM would not end that. A script would go on to its next line once its ranks are gone."""

    async def stop(self, seconds: float) -> bool:
        """With that long between SIGTERM and SIGKILL. False if it was not running."""
        return True

    async def tidy_up(self, is_in_use: bool) -> None:  # noqa: B027
        """`is_in_use` if the session has ended first. The container may even have yet to start."""
