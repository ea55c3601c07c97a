"""The commands that look across ranks: `compare` and `collectives`."""

from __future__ import annotations

from rich.table import Column
from rich.text import Text

from rankdbg.analysis import timeline
from rankdbg.analysis.wording.phrases import spot
from rankdbg.common.client.calls import ComparedValues, EqualValues
from rankdbg.common.domain.members import merged, who
from rankdbg.common.protocol.messages import LoggedOp
from rankdbg.common.protocol.requests import COLLECTIVES
from rankdbg.frontends.console import charts
from rankdbg.frontends.console.context import Context, PromptCommand, needs_expression, number_in
from rankdbg.frontends.console.reply import CommandReply, group_json, labelled, short_path, table_with, text

_MAX_COLUMNS = 6
_DEFAULT_ROWS = 8


async def _compare(context: Context, argument: str) -> CommandReply:
    """Group the ranks by the exact content of a value, and show how they differ."""
    compared = await context.client.compare(needs_expression(argument, "compare"), context.level)
    groups = compared["groups"]
    reply = CommandReply(ok=not any(group["code"] for group in groups))
    width = max(len(who(group["members"])) for group in groups) + 2
    for group in groups:
        members, label = group["members"], f"{who(group['members'])}:".ljust(width)
        if group["code"]:
            reply.groups.append(group_json(members, error=group["text"], code=group["code"]))
            reply.shown.append(labelled(label, text(group["text"], "red")))
            continue
        more = {"differences": group["differences"], "paths": group["paths"]} if group["differences"] else {}
        reply.groups.append(group_json(members, value=group["text"], **more))
        reply.shown.append(labelled(label, text(group["text"])))
        if lines := difference_lines(group):
            reply.shown.append(text(f"  differs from {who(compared['reference'])}:", "yellow"))
            reply.shown += [text(f"    {line}") for line in lines]
    _add_verdict(reply, compared)
    if compared["running"]:
        reply.shown.append(text(f"Left out, since still running: {who(compared['running'])}.", "dim"))
    return reply


def difference_lines(group: EqualValues) -> list[str]:
    """There are none for a number, whose text says it all."""
    if group["number"] is not None:
        return []
    lines = [f"{each['path']}: {each['text']}".removeprefix(": ") for each in group["differences"]]
    if rest := group["paths"][len(lines) :]:
        lines.append(f"and {len(rest)} more: {', '.join(rest[:20])}{', ...' if len(rest) > 20 else ''}")
    return lines


def _add_verdict(reply: CommandReply, compared: ComparedValues) -> None:
    groups, skipped = compared["groups"], compared["skipped"]
    reply.extra["identical"] = is_identical = (
        reply.ok and not skipped and len(groups) == 1 and len(groups[0]["members"]) > 1
    )
    if skipped:
        reply.extra["skipped"] = skipped
        reply.shown.append(text(f"Not compared: {'; '.join(skipped[:5])}.", "yellow"))
    elif is_identical:
        reply.shown.append(text("Identical on all of them.", "green"))
    if len(groups) > 1 and all(group["number"] for group in groups):
        numbers = sorted((member, group["number"] or "") for group in groups for member in group["members"])
        reply.extra["sparkline"] = line = charts.across_ranks([float(number) for _, number in numbers])
        everybody = who(member for member, _ in numbers)
        reply.shown.append(Text.assemble((line, "cyan"), (f"  across {everybody}", "dim")))


async def _collectives(context: Context, argument: str) -> CommandReply:
    """Show each rank's latest collectives side by side."""
    count = number_in(argument, "Use `collectives` or `collectives 20`.", _DEFAULT_ROWS)
    threads = (await context.client.live_status()).threads
    ranks = [each.id for each in threads if not each.within and each.state not in ("exited", "lost")]
    answers = await context.client.ask(ranks, COLLECTIVES({"count": count}))
    groups = merged(answers, lambda answer: str(answer.error or answer.result))
    reply = CommandReply(ok=not any(answer.error for answer in answers))
    for group in groups:
        first = group[0]
        if first.result is None:
            reply.groups.append(group_json(group, error=first.error, code=first.code))
            reply.shown.append(text(f"{who(group)}: {first.error}", "red"))
        else:
            ops = [{key: value for key, value in op.items() if key != "track"} for op in first.result]
            reply.groups.append(group_json(group, collectives=ops))

    columns = [group for group in groups if not group[0].error]
    if not any(group[0].result for group in columns):
        reply.shown.append(text("No rank has called a torch.distributed collective."))
        return reply
    for start in range(0, len(columns), _MAX_COLUMNS):
        part = columns[start : start + _MAX_COLUMNS]
        table = table_with("", *(Column(text(who(group))) for group in part))
        for row in timeline.align([group[0].result or [] for group in part]):
            call, is_mismatched = next(filter(None, row)), timeline.is_mismatched(row)
            label = text(f"{timeline.label_of(call)}{' ≠' if is_mismatched else ''}", "dim")
            table.add_row(label, *map(cell_of, row), style="red" if is_mismatched else "")
        reply.shown.append(table)
    return reply


def cell_of(op: LoggedOp | None) -> Text:
    if op is None:
        return Text("")
    shapes = " ".join(map(str, op["shapes"]))
    cell = text(" ".join(filter(None, [op["op"], shapes, op["dtype"]])))
    cell += text(f" {spot(op)}", "cyan")
    cell += text("" if op["finished"] else " unfinished", "yellow")
    caller = f"from {short_path(op['caller']['file'])}:{op['caller']['line']}" if "caller" in op else ""
    origin = ", ".join(filter(None, (op.get("purpose"), caller)))
    return cell + Text("\n") + text(origin, "dim") if origin else cell


COMMANDS = [
    PromptCommand(("compare",), "EXPR", _compare),
    PromptCommand(("collectives",), "[COUNT]", _collectives),
]
