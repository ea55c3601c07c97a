"""`why`: the verdict, and then the evidence."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column
from rich.text import Text

from rankdbg.analysis.snapshot_index import SnapshotIndex
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import Finding, Report
from rankdbg.frontends.console.across import cell_of
from rankdbg.frontends.console.context import Context, PromptCommand
from rankdbg.frontends.console.overview import describe_tasks, describe_worlds
from rankdbg.frontends.console.reply import CommandReply, Json, short_path, table_with, text
from rankdbg.frontends.console.trees import draw_tree
from rankdbg.report import view
from rankdbg.report.view import StackOwner

_COLUMNS, _ROWS = 4, 3


def verdict(finding: Finding, sources: dict[str, dict[str, str]]) -> Iterator[Text]:
    first, *rest = finding["message"].split("\n")
    task = f" in Slurm job {finding['task']}" if "task" in finding else ""
    world = f" in {finding['world']}" if "world" in finding else ""
    yield Text.assemble(text(f"{finding['kind']}{world}{task}: ", "bold red"), text(first, "bold"))
    yield from map(text, rest)
    for place in finding["where"][:3]:
        source = sources.get(place["file"], {}).get(str(place["line"]), "")
        yield text(f"  {short_path(place['file'])}:{place['line']}", "cyan") + text(
            f"  {source.strip()}".rstrip()
        )


def describe(report: Report) -> list[RenderableType]:
    snapshot, culprits = report["snapshot"], view.culprits_in(report)
    shown: list[RenderableType] = []
    for finding in report["findings"]:
        shown += verdict(finding, snapshot["sources"] if snapshot else {})
    shown += map(text, report["notes"] or ([] if shown else ["No hang and no crash was found."]))
    if snapshot is None:
        return shown
    index = SnapshotIndex(snapshot)
    if tree := list(draw_tree(view.stack_tree(index, culprits), view.names_of, _states)):
        shown += [text(""), *tree]
    grid = view.grid(index, culprits, _COLUMNS, _ROWS)
    if grid.rows and report["findings"]:
        table = table_with("", *(Column(text(head)) for head in grid.heads))
        for row in grid.rows:
            label = text(row.label + " ≠" * row.is_first_mismatch, "dim")
            table.add_row(label, *map(cell_of, row.cells), style="red" if row.is_first_mismatch else "")
        shown += [text(""), table]
    if names := snapshot.get("names"):
        shown.append(describe_worlds({name: ranksets.parse(ranks) for name, ranks in names.items()}))
    if tasks := snapshot.get("tasks"):
        shown.append(describe_tasks({task: ranksets.parse(ranks) for task, ranks in tasks.items()}))
    return [*shown, *(text(each, "dim") for each in snapshot["unseen"])]


def _states(ends: list[StackOwner], are_all: bool) -> Iterator[Text]:
    for state in dict.fromkeys(member.state for member in ends if member.state):
        members = [member for member in ends if member.state == state]
        yield text("" if are_all and members == ends else f"{view.names_of(members)} ", "bold") + text(
            state, "yellow"
        )


async def _why(context: Context, argument: str) -> CommandReply:
    """Name the rank and the line behind a hang or a crash."""
    report = await context.client.why()
    groups: list[Json] = [{"ranks": each["ranks"], "value": each["message"]} for each in report["findings"]]
    return CommandReply(
        describe(report),
        groups,
        extra={
            "findings": report["findings"],
            "notes": report["notes"],
            "note_codes": report.get("note_codes", []),
        },
    )


COMMANDS = [PromptCommand(("why",), "", _why)]
