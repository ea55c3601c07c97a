"""Python, run on the group."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from rich.console import RenderableType

from rankdbg.api.client import Answer, value_groups
from rankdbg.common.domain.members import RankThread, who
from rankdbg.common.protocol.messages import Value
from rankdbg.common.protocol.requests import Style
from rankdbg.errors import UsageError
from rankdbg.frontends.console.context import Context, PromptCommand, needs_expression
from rankdbg.frontends.console.reply import CommandReply, Hint, group_json, labelled, text


async def _answer(
    context: Context, source: str, style: Style = "plain", hide_none: bool = False
) -> CommandReply:
    return reply_to(await context.client.evaluate(source, context.level, style), hide_none=hide_none)


async def _glance_at(context: Context, source: str) -> CommandReply:
    return _grouped(await context.client.evaluate(source, context.level, "glance"), prefix=f"{source} = ")


def reply_to(answers: Sequence[Answer[Value | None]], *, hide_none: bool = False) -> CommandReply:
    """Says so where a shared line could be taken for equal values."""
    reply = _grouped(answers, hide_none=hide_none)
    summaries = [each.result["text"] for each in answers if each.result and each.result.get("is_summary")]
    if len(set(summaries)) < len(summaries):
        reply.extra["compared"] = False
        reply.shown.append(Hint("Only this text is the same. `compare` checks the content.", "dim"))
    return reply


def _grouped(
    answers: Sequence[Answer[Value | None]], *, hide_none: bool = False, prefix: str = ""
) -> CommandReply:
    groups = value_groups(answers)
    reply = CommandReply(ok=not any(group.error for group in groups))
    members = [[RankThread(rank, group.within) for rank in group.ranks] for group in groups]
    width = max(len(who(each)) for each in members)
    for group, rows in zip(groups, members, strict=True):
        fields = {"error": group.error, "code": group.code} if group.error else {"value": group.value}
        reply.groups.append(group_json(rows, **fields, **({"output": group.output} if group.output else {})))
        label = f"{who(rows)}:".ljust(width + 2)
        if group.output:
            reply.shown.append(labelled(label, text(group.output.removesuffix("\n"))))
        if group.value is None:
            reply.shown.append(labelled(label, text(prefix + group.error, "red")))
        elif group.value != "None" or not hide_none:
            reply.shown.append(labelled(label, text(prefix + group.value)))
    return reply


async def run_python(context: Context, source: str) -> CommandReply:
    return await _answer(context, source, hide_none=True)


async def show_displays(context: Context) -> list[RenderableType]:
    return [line for source in context.displays for line in (await _glance_at(context, source)).shown]


async def _print(context: Context, argument: str) -> CommandReply:
    """Evaluate on the group. Ranks with the same answer share a line."""
    return await _answer(context, needs_expression(argument, "p"))


async def _pretty_print(context: Context, argument: str) -> CommandReply:
    """Like `p`, with one item a line where it is long."""
    return await _answer(context, needs_expression(argument, "pp"), "pretty")


async def _display(context: Context, argument: str) -> CommandReply:
    """Show an expression at every stop. Without one, show them all now."""
    if not argument:
        return CommandReply(await show_displays(context), extra={"displays": context.displays})
    if argument not in context.displays:
        context.displays.append(argument)
    return await _glance_at(context, argument)


async def _undisplay(context: Context, argument: str) -> CommandReply:
    """Stop showing an expression, or all of them."""
    if argument and argument not in context.displays:
        raise UsageError(f"{argument} is not being displayed.", "`display` lists what is.")
    context.displays = [source for source in context.displays if argument and source != argument]
    return CommandReply()


async def _each_of(context: Context, names: list[str], nothing: str) -> CommandReply:
    if not names:
        return CommandReply.saying(nothing, variables={})
    replies = await asyncio.gather(*(_glance_at(context, name) for name in names))
    variables = {name: reply.groups for name, reply in zip(names, replies, strict=True)}
    return CommandReply([line for reply in replies for line in reply.shown], extra={"variables": variables})


async def _args(context: Context, argument: str) -> CommandReply:
    """Show this function's arguments."""
    facts = await context.client.frame_facts(context.level)
    return await _each_of(context, facts["arguments"], "This frame has no arguments.")


async def _locals(context: Context, argument: str) -> CommandReply:
    """Show this frame's variables."""
    facts = await context.client.frame_facts(context.level)
    return await _each_of(context, facts["locals"], "This frame has no variables.")


async def _what_is(context: Context, argument: str) -> CommandReply:
    """Show the type of an expression's value."""
    source = f"({needs_expression(argument, 'whatis')}\n).__class__"
    return _grouped(await context.client.evaluate(source, context.level))


async def _interact(context: Context, argument: str) -> CommandReply:
    """Take every line as Python, until Ctrl-D."""
    if context.is_a_script or not context.waits_for_stops:
        raise UsageError("`interact` needs a terminal.", "Here, a line that starts with `!` is Python.")
    context.is_interacting = True
    return CommandReply.saying("Each line now runs as Python on the group. Ctrl-D comes back.")


COMMANDS = [
    PromptCommand(("p",), "EXPR", _print),
    PromptCommand(("pp",), "EXPR", _pretty_print),
    PromptCommand(("display",), "[EXPR]", _display),
    PromptCommand(("undisplay",), "[EXPR]", _undisplay),
    PromptCommand(("args", "a"), "", _args, is_new=True),
    PromptCommand(("locals",), "", _locals, is_new=True),
    PromptCommand(("whatis",), "EXPR", _what_is, is_new=True),
    PromptCommand(("interact",), "", _interact, is_new=True),
]
