"""Turns a typed line into a command, or into Python."""

from __future__ import annotations

import ast
import contextlib
import re

from rich.table import Table

from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.console import (
    across,
    breakpoints,
    expressions,
    frames,
    listing,
    memory,
    mending,
    model,
    movement,
    overview,
    slow,
    why,
)
from rankdbg.frontends.console.context import Context, PromptCommand
from rankdbg.frontends.console.reply import CommandReply, text

# `n = 5` and `rank == 0` are Python, though they start with the name of a command.
_GOES_ON_AS_PYTHON = re.compile(r"(?:[-+*/%@&|^<>!=]|//|\*\*|<<|>>)?=|[-+*/%@&|^<>] ")


async def _help(context: Context, argument: str) -> CommandReply:
    """List the commands, or explain one."""
    if argument and argument not in _BY_NAME:
        raise UsageError(f"There is no command {argument}.", f"For Python's help, type !help({argument})")
    commands = [_BY_NAME[argument]] if argument else COMMANDS
    table = Table.grid(padding=(0, 2))
    for command in commands:
        table.add_row(text(f"{', '.join(command.names)} {command.arguments}", "bold"), text(command.summary))
    footer = text(
        "\nThe group is the ranks stopped at the same line as the one in focus.\n"
        "Any other line runs as Python on the group, and so does one that starts with `!`.\n"
        "If a variable has a command's name, a colon in front means the command, as in `:n`.",
        "dim",
    )
    return CommandReply(
        [table] if argument else [table, footer], extra={"commands": [each.names[0] for each in commands]}
    )


COMMANDS = [
    *movement.COMMANDS,
    *mending.COMMANDS,
    *breakpoints.COMMANDS,
    *overview.COMMANDS,
    *listing.COMMANDS,
    *frames.COMMANDS,
    *expressions.COMMANDS,
    *across.COMMANDS,
    *model.COMMANDS,
    *why.COMMANDS,
    *slow.COMMANDS,
    *memory.COMMANDS,
    PromptCommand(("help", "h"), "[COMMAND]", _help),
]
_BY_NAME = {name: command for command in COMMANDS for name in command.names}


def names_starting_with(prefix: str) -> list[str]:
    return [command.names[0] for command in COMMANDS if command.names[0].startswith(prefix)]


def parse(line: str) -> tuple[PromptCommand | None, str]:
    """A command and its argument, or None and Python source."""
    line = line.strip()
    if line.startswith("!"):
        return None, line[1:]
    line = line.removeprefix(":")
    name, argument = [*line.split(maxsplit=1), "", ""][:2]
    command = _BY_NAME.get(name)
    if command is None or (argument and (not command.arguments or _GOES_ON_AS_PYTHON.match(argument))):
        return None, line
    return command, argument


async def resolve(context: Context, line: str) -> tuple[PromptCommand | None, str]:
    """Like `parse`, but a variable may win over the command of its name, unless a colon is in front."""
    command, argument = (None, line) if context.is_interacting else parse(line)
    if command is None or line.lstrip().startswith(":"):
        return command, argument
    name = line.split()[0]
    # A script has meant a command all along, unless that is new. A person may well have slipped.
    if command.is_new if context.is_a_script else not argument:
        with contextlib.suppress(RankdbgError):
            facts = await context.client.frame_facts(context.level)
            is_a_variable = name in facts["locals"] or (command.is_new and name in facts["globals"])
            if is_a_variable and _is_python(line):
                return None, line
    return command, argument


def _is_python(line: str) -> bool:
    try:
        ast.parse(line.strip())
    except (SyntaxError, ValueError):
        return False
    return True


async def run(context: Context, command: PromptCommand | None, argument: str) -> CommandReply:
    try:
        if command is not None:
            return await command.handler(context, argument)
        name = argument.strip()
        if name not in _BY_NAME or context.is_interacting:
            return await expressions.run_python(context, argument)
        return await _show_variable(context, name)
    except RankdbgError as error:
        return CommandReply.failure(error)


async def _show_variable(context: Context, name: str) -> CommandReply:
    reply = await expressions.run_python(context, name)
    if not context.is_a_script:
        reply.shown.append(text(f"That is the variable {name}. For the command, type :{name}", "dim"))
    return reply


async def execute(context: Context, line: str) -> CommandReply:
    return await run(context, *await resolve(context, line))
