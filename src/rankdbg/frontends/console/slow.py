"""`slow`: who keeps the others waiting, and where that time goes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column, Table

from rankdbg.analysis.pace.lateness import WINDOW
from rankdbg.analysis.wording.phrases import spot, who
from rankdbg.common.client.calls import Slowness
from rankdbg.common.domain import ranksets
from rankdbg.common.domain.sizes import duration
from rankdbg.common.protocol.pace import FlameBox, Pace
from rankdbg.errors import JobEndedError, RankdbgError, UsageError
from rankdbg.frontends.console import charts, movement
from rankdbg.frontends.console.context import Context, PromptCommand, number_in
from rankdbg.frontends.console.reply import CommandReply, Json, table_with, text
from rankdbg.frontends.console.why import verdict

_STEPS, _LEAST_STEPS = 20, 5
_BAR, _SPARKS, _LINES = 10, 24, 4
_USAGE = f"Use `slow`, or `slow STEPS` with {_LEAST_STEPS} to {WINDOW}."


async def _slow(context: Context, argument: str) -> CommandReply:
    """Let the job run for 20 steps, or STEPS, and say who keeps the others waiting, and in which line."""
    client, steps = context.client, number_in(argument, _USAGE, _STEPS)
    if not _LEAST_STEPS <= steps <= WINDOW:
        raise UsageError(f"`slow` cannot watch {steps} steps.", _USAGE)
    worlds, stop = await client.slow(steps, watches=False), CommandReply()
    if not any(each["findings"] or len(each["pace"]["steps"]) >= steps for each in worlds):
        worlds, stop = await _watch(context, steps)
    if not worlds:
        raise RankdbgError(
            "No whole training step was timed"
            + (", and the job has ended." if client.ended.is_set() else "."),
            "`slow` needs a job that trains with torch. A breakpoint ends the watch. For a hang, use `why`.",
            code="refused",
        )
    findings = [found for each in worlds for found in each["findings"]]
    groups: list[Json] = [{"ranks": each["ranks"], "value": each["message"]} for each in findings]
    shown = [item for each in worlds for item in await _describe(context, each)]
    extra: Json = {"findings": findings, "pace": [each["pace"] for each in worlds]}
    return CommandReply([*shown, *stop.shown], groups, extra=extra)


async def _watch(context: Context, steps: int) -> tuple[list[Slowness], CommandReply]:
    """A job that was stopped is stopped again."""
    client, was_stopped = context.client, context.client.is_stopped
    if any(each.fatal for each in (await client.live_status()).threads):
        raise RankdbgError("The program has failed, so it has no more steps to watch.", code="refused")
    worlds: list[Slowness] = []
    with contextlib.suppress(JobEndedError):
        if was_stopped:
            await client.resume()
        worlds = await client.slow(steps, watches=True)
        if was_stopped and not client.is_stopped:
            await client.pause()
    return worlds, await movement.await_stop(context) if was_stopped else CommandReply()


async def _describe(context: Context, world: Slowness) -> list[RenderableType]:
    shown: list[RenderableType] = [text(world["remark"])] if world["remark"] else []
    for finding in world["findings"]:
        sources: dict[str, dict[str, str]] = {}
        for file in {each["file"] for each in finding["where"]}:
            with contextlib.suppress(RankdbgError):
                lines = (await context.client.running_source(file)).split("\n")
                sources[file] = {str(number): line for number, line in enumerate(lines, 1)}
        shown += verdict(finding, sources)
    return [*shown, text(""), _waits(world["pace"]), *_lines(world["pace"]), text("")]


def _waits(pace: Pace) -> Table:
    steps = pace["steps"][-_SPARKS:]
    heads = "ranks", Column("step", justify="right"), "waiting", "", f"steps {steps[0]} to {steps[-1]}"
    table = table_with(*heads)
    late = ranksets.parse(pace["late"]) if pace["late"] else frozenset()
    for row in pace["rows"]:
        share, sparks = row["waited_ms"] / max(row["step_ms"], 1e-6), row["waited"][-_SPARKS:]
        cells = (
            row["ranks"],
            duration(row["step_ms"]),
            charts.bar(share, _BAR),
            f"{share:4.0%}",
            charts.sparkline(each / 100 for each in sparks),
        )
        table.add_row(*map(text, cells), style="red" if ranksets.parse(row["ranks"]) <= late else "")
    return table


def _lines(pace: Pace) -> Iterator[RenderableType]:
    own = _own_times(pace["flame"])
    if not own:
        return
    whose = f"Extra time of {who(ranksets.parse(pace['late']))}" if pace["late"] else "Time of the first rank"
    yield text(f"\n{whose} in a step, without its waits:", "dim")
    longest = sorted(own.items(), key=lambda each: -each[1])[:_LINES]
    for name, ms in (each for each in longest if each[1] >= longest[0][1] / 20):
        yield text(f"{duration(ms):>8} {charts.bar(ms / sum(own.values()), _BAR)} {name}")


def _own_times(flame: list[FlameBox]) -> dict[str, float]:
    """For each line of the user's, with the libraries that it calls."""
    times: dict[str, float] = {}
    callers: list[tuple[int, str]] = []
    for each in (each for each in flame if not each["frame"]["library"]):
        name = f"{spot(each['frame'])} in {each['frame']['function']}"
        callers = [caller for caller in callers if caller[0] < each["depth"]]
        for _, caller in callers[-1:]:
            times[caller] -= each["ms"]
        times[name] = times.get(name, 0) + each["ms"]
        callers.append((each["depth"], name))
    return {name: ms for name, ms in times.items() if ms > 0}


COMMANDS = [PromptCommand(("slow",), "[STEPS]", _slow, is_new=True)]
