"""Setting, listing and clearing breakpoints."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable

from rankdbg.api.results import Breakpoint
from rankdbg.api.spec import exception_class
from rankdbg.common.protocol.messages import BreakpointSpec
from rankdbg.common.protocol.requests import EVALUATE, FIND_FUNCTION, MODULE_PATHS, Bindings
from rankdbg.errors import RankdbgError, UsageError
from rankdbg.frontends.console.context import Context, PromptCommand, number_in
from rankdbg.frontends.console.reply import CommandReply, Json, short_path, text

_HITS = {
    0: "No rank has stopped there.",
    1: "A rank has stopped there once.",
    2: "Ranks have stopped there {} times in all.",
}


def as_typed(point: Breakpoint, shorten: Callable[[str], str] = str) -> str:
    where = f"{shorten(point.file)}:{point.line}" if point.file else point.function
    where = where or (f"step {point.step}" if point.module is None else f"module {point.module}")
    return f"{where} if {point.condition}" if point.condition else where


def _describe(point: Breakpoint) -> str:
    kind = "Temporary breakpoint" if point.temporary else "Breakpoint"
    return f"{kind} {point.id} at {as_typed(point, short_path)}{' (disabled)' * point.disabled}"


def _as_json(point: Breakpoint) -> Json:
    keys = ("id", "file", "line", "function", "module", "step", "condition", "disabled")
    return {key: value for key in keys if (value := getattr(point, key)) is not None and value is not False}


async def _add(context: Context, typed: str, temporary: bool) -> CommandReply:
    if not typed:
        return await _show_all(context)
    client = context.client
    point = await client.add_breakpoint({**await client.locate(typed, context.level), "temporary": temporary})
    reply = CommandReply.saying(_describe(point), breakpoint=_as_json(point))
    with contextlib.suppress(RankdbgError):  # no rank may be there to ask
        if outlook := await _outlook(context, point, reply):
            reply.shown.append(text(outlook, "dim"))
    return reply


async def _outlook(context: Context, point: Breakpoint, reply: CommandReply) -> str:
    """What the rank in focus makes of a breakpoint that names no line."""
    if point.file:
        return ""
    client, thread = context.client, (await context.client.focused()).id
    if point.function:
        found = await client.ask_one(thread, FIND_FUNCTION({"name": point.function}))
        reply.extra["bound"] = found["places"]
        return _binding(point.function, found)
    if point.module:
        return _matches(point.module, await client.ask_one(thread, MODULE_PATHS({})))
    step = await client.ask_one(thread, EVALUATE({"source": "STEP", "level": 0, "style": "glance"}))
    now = step["text"] if step else ""
    return (
        f"That has passed: the job is at step {now}."
        if now.isdecimal() and int(now) > (point.step or 0)
        else ""
    )


def _matches(name: str, paths: list[str]) -> str:
    if matching := [path for path in paths if f".{path}".endswith(f".{name}")]:
        longest = [each for each in matching if not any(other.endswith(f".{each}") for other in matching)]
        return f"It matches {', '.join(longest[:3])}{', and more' * (len(longest) > 3)}."
    parts = name.count(".") + 1
    nearest = difflib.get_close_matches(name, {".".join(path.split(".")[-parts:]) for path in paths})
    said = (
        "No module in this rank's frames has such a path."
        if paths
        else "No model is in this rank's frames yet."
    )
    return f"{said} The nearest: {', '.join(nearest)}." if nearest else said


def _binding(name: str, found: Bindings) -> str:
    places = [f"{short_path(each['file'])}:{each['line']}" for each in found["places"]]
    if places:
        return f"It is bound at {', '.join(places[:3])}{', and more' * (len(places) > 3)}."
    if not found["has_owner"]:
        return "No such function is loaded yet, unless it is inside another."
    *_, owner, method = name.split(".")
    if method in found["similar"]:
        return f"{owner} only inherits {method}. Name the class that defines it."
    nearest = f" The nearest: {', '.join(found['similar'])}." if found["similar"] else ""
    return f"The loaded class {owner} has no {method}.{nearest}"


async def _show_all(context: Context) -> CommandReply:
    points = await context.client.breakpoints()
    if not points:
        return CommandReply.saying("There are no breakpoints.", breakpoints=[])
    return CommandReply(
        [text(f"{_describe(each)}. {_HITS.get(each.hits, _HITS[2]).format(each.hits)}") for each in points],
        extra={"breakpoints": [{**_as_json(each), "hits": each.hits} for each in points]},
    )


async def _break(context: Context, argument: str) -> CommandReply:
    """Stop at FILE:LINE, LINE, a function, `module NAME` or `step N`. Alone, it lists breakpoints."""
    return await _add(context, argument, temporary=False)


async def _temporary_break(context: Context, argument: str) -> CommandReply:
    """Like `break`, for one stop only."""
    return await _add(context, argument, temporary=True)


async def _clear(context: Context, argument: str) -> CommandReply:
    """Remove breakpoints, by number or by place. Alone, it removes them all."""
    points = await context.client.breakpoints()
    if argument[:1].isdecimal() and ":" not in argument:
        ids = {number_in(word, "Use `clear 1 2`.") for word in argument.split()}
        points = [each for each in points if each.id in ids]
    elif argument:
        wanted = await context.client.locate(argument, context.level)
        keys = ("function", "file", "line", "module", "step")
        points = [each for each in points if all(getattr(each, key) == wanted.get(key) for key in keys)]
    if argument and not points:
        raise UsageError(f"There is no breakpoint {argument}.", "`break` lists them.", code="not-found")
    await context.client.remove_breakpoints([each.id for each in points])
    return CommandReply.saying(
        "\n".join(f"{_describe(each)} is removed." for each in points) or "There are no breakpoints."
    )


async def _change(context: Context, numbers: str, usage: str, changes: BreakpointSpec) -> CommandReply:
    ids = [number_in(word, usage) for word in numbers.split() or [""]]
    points = [await context.client.change_breakpoint({**changes, "id": each}) for each in ids]
    return CommandReply.saying("\n".join(map(_describe, points)), breakpoints=list(map(_as_json, points)))


async def _condition(context: Context, argument: str) -> CommandReply:
    """Give a breakpoint a condition, or take its condition away."""
    number, _, condition = argument.partition(" ")
    return await _change(context, number, "Use `condition 1 RANK == 0`.", {"condition": condition.strip()})


async def _disable(context: Context, argument: str) -> CommandReply:
    """Keep breakpoints, but do not stop at them."""
    return await _change(context, argument, "Use `disable 1 2`.", {"disabled": True})


async def _enable(context: Context, argument: str) -> CommandReply:
    """Undo `disable`."""
    return await _change(context, argument, "Use `enable 1 2`.", {"disabled": False})


async def _ignore(context: Context, argument: str) -> CommandReply:
    """Let each rank pass a breakpoint COUNT times."""
    usage = "Use `ignore 1 10`."
    number, _, count = argument.partition(" ")
    passes = number_in(count.strip(), usage, 0)
    reply = await _change(context, number, usage, {"hit_condition": f">{passes}"})
    reply.shown.append(text(f"Each rank passes it {passes} {'time' if passes == 1 else 'times'}."))
    return reply


async def _catch(context: Context, argument: str) -> CommandReply:
    """Stop where TYPE is raised, even if it is caught. Alone, at any exception. `catch off` ends all that."""
    caught = []
    if argument != "off":
        added = exception_class(argument or "Exception")
        caught = [*(name for name in await context.client.caught() if name != added), added]
    await context.client.configure({"catch": caught})
    said = f"The job stops where it raises {' or '.join(caught)}."
    return CommandReply.saying(said if caught else "Caught exceptions stop nothing.", catch=caught)


COMMANDS = [
    PromptCommand(("break", "b"), "[PLACE [if EXPR]]", _break),
    PromptCommand(("tbreak",), "PLACE [if EXPR]", _temporary_break),
    PromptCommand(("clear", "cl"), "[NUMBER | PLACE]", _clear),
    PromptCommand(("condition",), "NUMBER [EXPR]", _condition, is_new=True),
    PromptCommand(("disable",), "NUMBER...", _disable, is_new=True),
    PromptCommand(("enable",), "NUMBER...", _enable, is_new=True),
    PromptCommand(("ignore",), "NUMBER [COUNT]", _ignore, is_new=True),
    PromptCommand(("catch",), "[TYPE | off]", _catch, is_new=True),
]
