"""`memory`: what each rank holds, and under which names."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column, Table

from rankdbg.analysis.wording.memory import USES, contents, place_of
from rankdbg.api.client import Answer
from rankdbg.common.domain.members import merged, who
from rankdbg.common.domain.sizes import size
from rankdbg.common.protocol.memory import HOST, Census, Pool
from rankdbg.common.protocol.requests import CENSUS
from rankdbg.errors import RankdbgError
from rankdbg.frontends.console import charts
from rankdbg.frontends.console.context import Context, PromptCommand
from rankdbg.frontends.console.reply import CommandReply, group_json, table_with, text

_MAX_RANKS, _MAX_ROWS, _HOLDERS, _BAR = 256, 16, 8, 8
_LEAST_BYTES = 10_000
_HEADS = "params", "grads", "optim", "saved", "other", "unnamed", "total"


async def _memory(context: Context, argument: str) -> CommandReply:
    """Show what each rank's memory is used for, and the largest holders on the rank in focus, by name."""
    client, focused = context.client, await context.client.focused()
    peers = [
        each.id
        for each in (await client.live_status()).threads
        if each.state not in ("exited", "lost") and not each.within and each.id != focused.id
    ]
    answers = await client.ask([focused.id, *peers[: _MAX_RANKS - 1]], CENSUS({}))
    if (own := answers[0].result) is None:
        raise RankdbgError(answers[0].error, code=answers[0].code)
    counted = sorted(((each, each.result) for each in answers if each.result), key=lambda each: each[0].rank)
    reply = CommandReply([_totals(counted), text(""), *_holders(who(answers[:1]), own)])
    reply.groups = [group_json([answer], **census) for answer, census in counted]
    remarks = [
        f"Left out: {who(same)} ({same[0].error})."
        for same in merged(answers, lambda each: each.error)
        if same[0].error
    ]
    if unread := [answer for answer, census in counted if not census["has_graphs"]]:
        remarks.append(f"What is saved for backward is unnamed on {who(unread)}, for lack of a stop there.")
    if hurried := [answer for answer, census in counted if not census["is_whole"]]:
        remarks.append(f"The time ran out on {who(hurried)}, so the most deeply nested values are unnamed.")
    if len(peers) >= _MAX_RANKS:
        remarks.append(f"Only the first {_MAX_RANKS} ranks were asked.")
    reply.shown += [text(each, "dim") for each in remarks]
    return reply


def _totals(counted: list[tuple[Answer[Census], Census]]) -> Table:
    rows = [(answer, pool) for answer, census in counted for pool in census["pools"]]
    largest = {
        pool["place"] == HOST: pool["used"] for _, pool in sorted(rows, key=lambda each: each[1]["used"])
    }
    table = table_with("", "", *(Column(each, justify="right") for each in _HEADS), "")
    table.padding = 0, 0, 0, 1
    for is_host in (True, False):
        some = [(answer, pool) for answer, pool in rows if (pool["place"] == HOST) == is_host]
        by_size = sorted(some, key=lambda each: -each[1]["used"])
        shown = some if len(some) <= _MAX_ROWS else [*by_size[: _MAX_ROWS - 1], by_size[-1]]
        for answer, pool in shown:
            bar = charts.bar(pool["used"] / max(largest[is_host], 1), _BAR)
            table.add_row(*map(text, (who([answer]), pool["place"], *_sizes(pool), bar)))
        table.caption = table.caption if shown is some else "The largest ranks, and the smallest."
    return table


def _sizes(pool: Pool) -> list[str]:
    named = [pool["uses"].get(use, 0) for use in USES]
    total = max(pool["used"], sum(named))  # the host lends no page that was never written
    return [size(each) if each else "-" for each in (*named, total - sum(named), total)]


def _holders(owner: str, census: Census) -> Iterator[RenderableType]:
    for pool in census["pools"]:
        holders = [each for each in census["holders"] if each["place"] == pool["place"]][:_HOLDERS]
        if not holders:
            continue
        holders[1:] = [each for each in holders[1:] if each["size"] >= _LEAST_BYTES]
        spare = pool["reserved"] - pool["used"]
        cached = f", of which torch has reserved {size(spare)}" if spare > 0 else ""
        yield text(f"Largest of {owner} on {place_of(pool)} ({size(pool['free'])} free{cached}):", "dim")
        table = Table.grid(
            Column(justify="right", no_wrap=True),
            Column(no_wrap=True),
            Column(overflow="fold"),
            padding=(0, 1),
        )
        for each in holders:
            about = filter(None, [USES[each["use"]] * (each["use"] != "other"), contents(each)])
            name = text(each["name"], "bold") + text(f" of {each['scope']}: {', '.join(about)}", "not bold")
            table.add_row(
                text(size(each["size"])), text(charts.bar(each["size"] / holders[0]["size"], _BAR)), name
            )
        yield table


COMMANDS = [PromptCommand(("memory",), "", _memory, is_new=True)]
