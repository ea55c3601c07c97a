"""The commands about a model and its batch: `params` and `decode`."""

from __future__ import annotations

from dataclasses import asdict

from rich.table import Column
from rich.text import Text

from rankdbg.analysis import parameters
from rankdbg.analysis.parameters import Measure, Parameter
from rankdbg.common.domain.members import merged, who
from rankdbg.common.protocol.requests import DECODE, PARAMETERS, Decoded
from rankdbg.errors import RankdbgError
from rankdbg.frontends.console.context import Context, PromptCommand
from rankdbg.frontends.console.reply import CommandReply, group_json, labelled, table_with, text


async def _params(context: Context, argument: str) -> CommandReply:
    """Show the norms of a model's parameters and gradients, with shards added up and odd rows first."""
    client, focused = context.client, await context.client.focused()
    peers = [each for each in (await client.live_status()).threads if each.state in ("stopped", "waiting")]
    threads = [focused.id, *(each.id for each in peers if each.id != focused.id and not each.within)]
    answers = await client.ask(threads, PARAMETERS({"source": argument, "level": context.level}))
    if answers[0].error:
        raise RankdbgError(answers[0].error, code=answers[0].code)
    found = parameters.combine(each.result for each in answers if each.result)
    odd = parameters.oddities(found)
    names = ("", "shape", "dtype", "trains", "norm", "gradient", *[""] * bool(odd))
    table = table_with(*(Column(name, overflow="fold") for name in names))
    for each in (each for each in found if each.name in odd):
        table.add_row(*_cells([each]), text(odd[each.name]), style="red")
    for alike in parameters.folded(each for each in found if each.name not in odd):
        table.add_row(*_cells(alike))
    rows = [{**asdict(each), "odd": odd.get(each.name)} for each in found]
    reply = CommandReply(
        [table], [group_json([each for each in answers if each.result])], extra={"parameters": rows}
    )
    for group in merged([each for each in answers if each.error], lambda each: each.error):
        reply.shown.append(text(f"Left out: {who(group)} ({group[0].error}).", "yellow"))
    return reply


def _cells(alike: list[Parameter]) -> list[Text]:
    first = alike[0]
    name = f"{parameters.without_numbers(first.name)} ({len(alike)})" if len(alike) > 1 else first.name
    norms = _span([each.value for each in alike]), _span([each.gradient for each in alike])
    return list(
        map(text, (name, str(list(first.shape)), first.dtype, "yes" if first.trainable else "no", *norms))
    )


def _span(measures: list[Measure]) -> str:
    norms = sorted(each.norm for each in measures if each.norm is not None)
    span = " to ".join(dict.fromkeys(f"{norm:.3g}" for norm in norms[:1] + norms[-1:]))
    remarks = ", ".join(dict.fromkeys(each.remark for each in measures if each.remark))
    return f"{span} ({remarks})" if span and remarks else span or remarks or "-"


async def _decode(context: Context, argument: str) -> CommandReply:
    """Show the batch's token ids as text, or those of EXPR, and which are masked out of the loss."""
    threads = [thread.id for thread in await context.client.group()]
    answers = await context.client.ask(threads, DECODE({"source": argument, "level": context.level}))
    reply = CommandReply(ok=not any(each.error for each in answers))
    for group in merged(answers, lambda each: str(each.error or each.result)):
        first = group[0]
        if first.result is None:
            reply.groups.append(group_json(group, error=first.error, code=first.code))
        else:
            reply.groups.append(group_json(group, **first.result))
        shown = text(first.error, "red") if first.result is None else _batch(first.result)
        reply.shown.append(labelled(f"{who(group)}: ", shown))
    if decoded := next((each.result for each in answers if each.result), None):
        legend = (
            "⟦This⟧ is masked out of the loss."
            if decoded["has_labels"]
            else "It has no label for each token."
        )
        reply.shown.append(text(f"Decoded with {decoded['tokenizer']}. {legend}", "dim"))
    return reply


def _batch(decoded: Decoded) -> Text:
    def run(content: str, is_masked: bool) -> Text:
        escaped = content.replace("\n", "\\n")
        return text(f"⟦{escaped}⟧", "dim") if is_masked else text(escaped)

    rows = [
        Text.assemble(f"[{at}] ", *(run(*each) for each in row))
        for at, row in enumerate(decoded["sequences"])
    ]
    return Text("\n").join(rows + [text(f"and {decoded['more']} more", "dim")] * bool(decoded["more"]))


COMMANDS = [
    PromptCommand(("params",), "[EXPR]", _params, is_new=True),
    PromptCommand(("decode",), "[EXPR]", _decode, is_new=True),
]
