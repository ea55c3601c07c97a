"""Shows source."""

from __future__ import annotations

import ast
import contextlib
import os
from dataclasses import replace
from functools import lru_cache

from rich.console import RenderableType
from rich.syntax import Syntax
from rich.text import Text

from rankdbg.api.results import Location
from rankdbg.common.protocol.messages import Frame, Place
from rankdbg.common.protocol.requests import DEFINITION, Definition
from rankdbg.errors import RankdbgError
from rankdbg.frontends.console.context import Context, PromptCommand, needs_expression, number_in
from rankdbg.frontends.console.reply import CommandReply, printable, short_path, text

_AROUND_A_STOP = 2
_LIST_LENGTH = 11


def location_of(frame: Place) -> Location:
    return Location(frame["file"], frame["line"], frame["function"], frame.get("revision"))


def describe_frame(frame: Frame) -> Text:
    if frame.get("role") == "native":
        return Text.assemble(
            text(os.path.basename(frame["file"]), "magenta"), text(f" in {frame['function']}")
        )
    return describe_place(replace(location_of(frame), function=frame.get("name", frame["function"])))


def describe_place(place: Location) -> Text:
    return Text.assemble(
        text(f"{short_path(place.file)}:{place.line}", "cyan"),
        text(place.function and f" in {place.function}"),
        text("" if place.revision is None else " (before the reload)", "dim"),
    )


async def excerpt(context: Context, place: Location) -> list[RenderableType]:
    line = place.line
    try:
        return [await _show(context, place, line - _AROUND_A_STOP, line + _AROUND_A_STOP)]
    except RankdbgError:
        return []


@lru_cache(maxsize=8)
def _highlighted(source: str) -> list[Text]:
    plain = printable(source.replace("\f", " ")).expandtabs(4)
    return list(Syntax("", "python", theme="ansi_dark", background_color="default").highlight(plain).split())


async def _show(context: Context, place: Location, first: int, last: int) -> Text:
    client = context.client
    lines = _highlighted(await client.running_source(place.file, place.revision))
    is_latest = place.revision is None
    marked = {each.line for each in await client.breakpoints() if each.file == place.file and is_latest}
    rows = []
    for number in range(max(first, 1), min(last, len(lines)) + 1):
        is_here = number == place.line
        rows.append(
            Text.assemble(
                ("B" if number in marked else " ", "red"),
                (f"{'->' if is_here else '  '}{number:>5}  ", "bold yellow" if is_here else "dim"),
                lines[number - 1],
            )
        )
    return Text("\n").join(rows) if rows else Text("(end of file)")


async def _list(context: Context, argument: str) -> CommandReply:
    """Show source around the current line, or around FIRST. Again, to go on."""
    frame = await context.frame()
    usage = "Use `list`, `list 40` or `list 40, 60`."
    start, _, end = (part.strip() for part in argument.partition(","))
    if end:
        first, last = number_in(start, usage), number_in(end, usage)
        last += first if last < first else 0  # as in pdb, a small second number is a count
    elif not argument and context.listed_to and context.listed_to[0] == frame["file"]:
        first, last = context.listed_to[1] + 1, context.listed_to[1] + _LIST_LENGTH
    else:
        middle = frame["line"] if start == "." else number_in(start, usage, frame["line"])
        first = max(middle - _LIST_LENGTH // 2, 1)
        last = first + _LIST_LENGTH - 1
    context.listed_to = (frame["file"], last)
    return await _listed(context, location_of(frame), first, last)


async def _long_list(context: Context, argument: str) -> CommandReply:
    """Show the whole of this function."""
    frame, facts = await context.frame(), await context.client.frame_facts(context.level)
    return await _listed(context, location_of(frame), *facts["lines"])


async def _source(context: Context, argument: str) -> CommandReply:
    """Show the source of a function, a class or a module, or that of an object's class."""
    query = DEFINITION({"source": needs_expression(argument, "source"), "level": context.level})
    found = await context.client.ask_one((await context.client.focused()).id, query)
    first, last = _extent(await context.client.running_source(found["file"]), found)
    reply = await _listed(context, Location(found["file"], 0, ""), first, last)
    reply.shown.insert(0, text(short_path(found["file"]), "cyan"))
    reply.extra["line"] = first
    return reply


def _extent(source: str, found: Definition) -> tuple[int, int]:
    with contextlib.suppress(SyntaxError, ValueError):  # the job's Python may be newer than ours
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                first = min(each.lineno for each in (node, *node.decorator_list))
                if node.name == found["name"] and found["line"] in (0, first):
                    return first, node.end_lineno or first
    return (found["line"], found["line"]) if found["line"] else (1, source.count("\n") + 1)


async def _listed(context: Context, place: Location, first: int, last: int) -> CommandReply:
    shown = await _show(context, place, first, last)
    return CommandReply([shown], extra={"file": place.file, "line": place.line, "source": shown.plain})


COMMANDS = [
    PromptCommand(("list", "l"), "[FIRST[, LAST]]", _list, repeats=True),
    PromptCommand(("longlist", "ll"), "", _long_list, is_new=True),
    PromptCommand(("source",), "EXPR", _source, is_new=True),
]
