"""What is worth showing of a snapshot, at any number of ranks. The terminal and the page share it."""

from __future__ import annotations

from dataclasses import dataclass

from rankdbg.analysis import mismatch, stacktree, timeline
from rankdbg.analysis.snapshot_index import SnapshotIndex, ranks_of
from rankdbg.analysis.waits import logged_position
from rankdbg.analysis.wording.phrases import who
from rankdbg.common.formats.snapshots import Cohort, Report, users_frames
from rankdbg.common.protocol.messages import Frame, LoggedOp

_MAX_STACKS = 40


@dataclass
class StackOwner:
    """Ranks, or one thread or worker of each of them."""

    ranks: frozenset[int]
    within: str
    state: str


@dataclass
class GridRow:
    label: str
    cells: list[LoggedOp | None]
    is_first_mismatch: bool


@dataclass
class Grid:
    heads: list[str]
    rows: list[GridRow]
    left_out: int  # ranks


def culprits_in(report: Report) -> set[int]:
    return {rank for finding in report["findings"] for rank in finding["ranks"]}


def names_of(members: list[StackOwner]) -> str:
    ranks: dict[str, set[int]] = {}
    for member in members:
        ranks.setdefault(member.within, set()).update(member.ranks)
    return ", ".join(" / ".join(filter(None, [who(each), within])) for within, each in ranks.items())


def state_of(cohort: Cohort) -> str:
    ending, wait = cohort["ending"], cohort["wait"]
    if ending is not None:
        return ending["text"].partition(":")[0] or "exited"
    if wait is not None:
        return f"waiting in {wait['op']}"
    return (
        cohort["state"] if cohort["state"] != "running" else "moving" if cohort["is_moving"] else "not moving"
    )


def stack_tree(index: SnapshotIndex, culprits: set[int]) -> stacktree.StackNode[StackOwner]:
    """The user's frames, and the innermost one. Only culprits show their threads and workers."""
    alike: dict[tuple[str, str, str], tuple[set[int], list[Frame]]] = {}
    for cohort in sorted(index.cohorts, key=lambda each: culprits.isdisjoint(ranks_of(each))):
        parts = [("", state_of(cohort), cohort["stack"])]
        if not culprits or not culprits.isdisjoint(ranks_of(cohort)):
            parts += [
                (each["name"], "", each["stack"])
                for each in (*cohort["threads"], *cohort["workers"])
                if users_frames(each["stack"])
            ]
        for within, state, stack in parts:
            shown = [frame for frame in stack if not frame["library"] or frame is stack[0]]
            alike.setdefault((within, state, str(shown)), (set(), shown))[0].update(ranks_of(cohort))
    first = list(alike.items())[:_MAX_STACKS]
    return stacktree.merge(
        (StackOwner(frozenset(ranks), within, state), shown)
        for (within, state, _), (ranks, shown) in first
        if shown
    )


def _call_like(op: LoggedOp, index: SnapshotIndex, ranks: set[int]) -> LoggedOp | None:
    log = index.of_rank[min(ranks)]["ops"] if op["track"] else []
    return next((each for each in log if logged_position(each) == logged_position(op)), None)


def grid(index: SnapshotIndex, culprits: set[int], columns: int, rows: int) -> Grid:
    marked = {each.position for each in mismatch.unfinished(index) or mismatch.finished_on_a_device(index)}
    alike: dict[str, tuple[set[int], list[LoggedOp]]] = {}
    tracks = {op["track"] for _, cohort in index.cohorts_of(culprits) for op in cohort["ops"]}

    def distance(cohort: Cohort) -> tuple[bool, bool]:
        return culprits.isdisjoint(ranks_of(cohort)), not any(op["track"] in tracks for op in cohort["ops"])

    for cohort in sorted(index.cohorts, key=distance):
        ops = cohort["ops"]
        end = next((at + 2 for at, op in enumerate(ops) if logged_position(op) in marked), len(ops))
        if latest := ops[:end][-rows:]:
            alike.setdefault(str(latest), (set(), latest))[0].update(ranks_of(cohort))
    everybody = list(alike.values())
    # Those that differ from the culprits need a column too.
    shown = (
        everybody
        if len(everybody) <= columns
        else [*everybody[: columns - 1], max(everybody[columns - 1 :], key=lambda each: len(each[0]))]
    )
    table = []
    for cells in timeline.align([ops for _, ops in shown]):
        op = next(filter(None, cells))
        # A blank would say that a rank has skipped the call, where it has only made more since.
        cells = [cell or _call_like(op, index, ranks) for cell, (ranks, _) in zip(cells, shown, strict=True)]
        table.append(GridRow(timeline.label_of(op), cells, logged_position(op) in marked))
    left_out = sum(len(ranks) for ranks, _ in everybody) - sum(len(ranks) for ranks, _ in shown)
    return Grid(
        [who(ranks) for ranks, _ in shown],
        [row for at, row in enumerate(table) if row.is_first_mismatch or at >= len(table) - 2 * rows],
        left_out,
    )
