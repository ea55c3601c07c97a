"""Gives the shell back while the session goes on, as `ssh -f` does: it forks, and the parent exits."""

from __future__ import annotations

import asyncio
import os
import selectors
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# A Mac's default, kqueue, is not inherited by a child.
_Selector = selectors.SelectSelector if sys.platform == "darwin" else selectors.DefaultSelector


class Runner:
    """Like `asyncio.run`. An event loop survives a fork only while it stands still, so this one can."""

    _wanted: asyncio.Future[tuple[str, Callable[[], None], asyncio.Future[None]]]

    def run(self, work: Coroutine[None, None, T]) -> T:
        loop = asyncio.SelectorEventLoop(_Selector())
        task, self._wanted = loop.create_task(work), loop.create_future()
        try:
            events: list[asyncio.Future[Any]] = [task, self._wanted]
            loop.run_until_complete(asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED))
            if self._wanted.done():
                self._fork(loop, *self._wanted.result())
            return loop.run_until_complete(task)
        finally:
            if left := asyncio.all_tasks(loop):
                for each in left:
                    each.cancel()
                loop.run_until_complete(asyncio.wait(left))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()

    async def leave_the_terminal(self, output: str, announce: Callable[[], None]) -> None:
        """Returns in the child, whose stdout and stderr are that file. Set signal handlers again.

        `announce` runs while the loop stands still, so what it prints is the last thing on the terminal.
        """
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._wanted.set_result((output, announce, done))
        await done

    @staticmethod
    def _fork(
        loop: asyncio.AbstractEventLoop, output: str, announce: Callable[[], None], done: asyncio.Future[None]
    ) -> None:
        try:
            with open(os.devnull) as nothing, open(output, "ab") as file:
                announce()
                has_left, sign = os.pipe()
                if os.fork():
                    os.close(sign)
                    os.read(has_left, 1)  # the end of a session's leader hangs up on all that is still in it
                    os._exit(0)
                os.setsid()
                for descriptor, source in enumerate((nothing, file, file)):
                    os.dup2(source.fileno(), descriptor)
                os.close(sign)
                os.close(has_left)
        except OSError as error:
            done.set_exception(error)
        else:
            loop.set_default_executor(ThreadPoolExecutor())  # the threads of the old one stayed behind
            done.set_result(None)
