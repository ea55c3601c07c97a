"""What a command has to work with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rankdbg.api.client import Client
from rankdbg.common.protocol.messages import Frame
from rankdbg.errors import UsageError
from rankdbg.frontends.console.reply import CommandReply


@dataclass
class Context:
    client: Client
    waits_for_stops: bool = True  # an editor hears of the next stop by itself
    is_a_script: bool = False  # what `-x` has always done stays as it is
    level: int = 0  # the frame that `up` and `down` have gone to; see `Frame`
    shows_libraries: bool = False
    is_interacting: bool = False  # each line is Python
    displays: list[str] = field(default_factory=list)
    listed_to: tuple[str, int] | None = None  # where a second `list` goes on
    has_left: bool = False
    can_restart: bool = False
    restart_with: list[str] | None = None  # the breakpoints for the next run, as they are typed

    def look_at_top(self) -> None:
        self.level, self.listed_to = 0, None

    async def frame(self) -> Frame:
        return await self.client.frame(self.level)


Handler = Callable[[Context, str], Awaitable[CommandReply]]


@dataclass(frozen=True)
class PromptCommand:
    names: tuple[str, ...]
    arguments: str  # as `help` shows them; empty if it takes none
    handler: Handler
    repeats: bool = False  # an empty line runs it again
    is_new: bool = False  # since the first release, so a script's variable of this name wins

    @property
    def summary(self) -> str:
        return " ".join((self.handler.__doc__ or "").split())


def number_in(argument: str, usage: str, default: int | None = None) -> int:
    if not argument and default is not None:
        return default
    if not argument.isdecimal():
        raise UsageError(f"{argument!r} is not a number." if argument else "A number is needed.", usage)
    return int(argument)


def needs_expression(argument: str, command: str) -> str:
    if not argument:
        raise UsageError(
            f"`{command}` needs an expression.", f"For a variable named {command}, type !{command}"
        )
    return argument
