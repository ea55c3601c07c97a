"""Our advice names commands as the prompt takes them. The debug console needs a colon in front."""

from __future__ import annotations

import re

from rankdbg.frontends.console import interpreter
from rankdbg.frontends.console.reply import CommandReply, Hint, plain, text


def with_colons(advice: str) -> str:
    """Never for text that may hold a value of the job's."""

    def respell(quoted: re.Match[str]) -> str:
        command, _ = interpreter.parse(quoted[1])
        is_ours = command is not None and command.names[0] != "source"  # in advice, that is the shell's
        return f"`:{quoted[1].removeprefix(':')}`" if is_ours else quoted[0]

    return re.sub(r"`([^`]*)`", respell, advice)


def shown_in(reply: CommandReply) -> str:
    return plain(text(with_colons(each.plain)) if isinstance(each, Hint) else each for each in reply.shown)
