"""From a snapshot to its findings. A live job and a saved file are the same here."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rankdbg.analysis import crashes, devices, hangs, histories, mismatch, rendezvous, standstill
from rankdbg.analysis.findings import Note, Results
from rankdbg.analysis.snapshot_index import SnapshotIndex
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import FORMAT, Finding, Report, Snapshot

# In each world, the first rule that has something to say decides. So the ranks that wait for one that has
# failed are no second finding, and a rule may rely on those above it having found nothing.
RULES: list[Callable[[SnapshotIndex], Results]] = [
    crashes.first_failure,
    mismatch.calls_that_cannot_meet,
    hangs.wait_cycle,
    devices.unfinished_call,
    standstill.lock_held_in_a_call,
    hangs.missing_ranks,
    hangs.no_rank_missing,
    hangs.stuck_loader,
    devices.unseen_call,
    standstill.nobody_waits,
    rendezvous.missing_nodes,
]


def diagnose(snapshot: Snapshot) -> Report:
    results = [
        each if isinstance(each, Note) else with_world_and_task(each, snapshot, world.of_rank)
        for world in SnapshotIndex(snapshot).by_world()
        for each in _first_results(world)
    ]
    notes = [each for each in results if isinstance(each, Note)]
    return {
        "format": FORMAT,
        "findings": [each for each in results if not isinstance(each, Note)],
        "notes": [note.text for note in notes],
        "note_codes": [note.code for note in notes],
        "snapshot": snapshot,
    }


def with_world_and_task(finding: Finding, snapshot: Snapshot, world: Iterable[int] = ()) -> Finding:
    """The task is that of a Slurm array. `world` serves for a finding that has no culprit."""
    ranks = set(finding["ranks"] or world)
    names = [name for name, its in snapshot.get("names", {}).items() if ranks & ranksets.parse(its)]
    finding = {**finding, "world": names[0]} if len(names) == 1 else finding
    tasks = [task for task, its in snapshot.get("tasks", {}).items() if ranks & ranksets.parse(its)]
    return {**finding, "task": tasks[0]} if len(tasks) == 1 else finding


def _first_results(index: SnapshotIndex) -> list[Finding | Note]:
    results = next(filter(None, (list(rule(index)) for rule in RULES)), [])
    if all(isinstance(each, Note) for each in results):
        return [*results, *histories.hidden_exceptions(index)]
    return [
        each if isinstance(each, Note) else histories.with_earlier_events(index, each) for each in results
    ]
