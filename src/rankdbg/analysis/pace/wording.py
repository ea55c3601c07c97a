"""About slow steps. Times arrive in microseconds."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter

from rankdbg.analysis.pace.lateness import MOSTLY, Lateness
from rankdbg.analysis.wording.phrases import spot, subject
from rankdbg.common.domain.sizes import duration
from rankdbg.common.formats.snapshots import Cause, users_frames
from rankdbg.common.protocol.messages import Frame
from rankdbg.common.protocol.pace import StepTime

WITH_A_LINE = ("slow-line", "slow-loader", "recompilation")
NOBODY_IS_LATE = "No rank keeps the others waiting step after step, and none waits long for its input."
NO_CAUSE = (
    "Some ranks were late, but no cause stands out. A busy machine or a pipeline's stages may explain it."
)
MAY_BE_A_SYNC = "If that line only waits for the device, the time goes to the kernels before it."
_RECOMPILING = "TORCH_LOGS=recompiles says which guard fails."


def keeps_waiting(ranks: Collection[int], lateness: Lateness) -> str:
    share, steps = f"{min(lateness.delay / lateness.total, 1):.0%}", len(lateness.steps)
    if lateness.regulars():
        return f"{subject(ranks, 'keeps', 'keep')} the others waiting for {share} of each step."
    turns = "keeps" if len(ranks) == 1 else "take turns to keep"
    often = (
        "each step"
        if len(lateness.late) >= MOSTLY * steps
        else f"the time, in {len(lateness.late)} of {steps} steps"
    )
    return f"{subject(ranks)} {turns} the others waiting, for {share} of {often}."


def because(
    cause: Cause,
    ranks: Collection[int],
    lateness: Lateness,
    frames: list[Frame],
    in_its_line: int,
    hosts: list[str],
) -> list[str]:
    def more(microseconds: int) -> str:
        return f"{_time(microseconds / len(lateness.late))} more"

    def more_of(part: str) -> str:
        return more(lateness.extra(attrgetter(part)))

    it, named = "It" if len(ranks) == 1 else "The latest", ", ".join(hosts[:4])
    match cause:
        case "slow-line":
            return [f"{it} spends {more(in_its_line)} {_in(frames)}."]
        case "slow-loader":
            return [f"{it} waits {more_of('loading')} for its DataLoader{_at(frames)}."]
        case "recompilation":
            return [f"{it} spends {more_of('compiling')} in compiling again{_at(frames)}.", _RECOMPILING]
        case "garbage-collection":
            advice = "Call gc.freeze() once the job is set up, or collect on all ranks in the same step."
            return [f"{it} spends {more_of('collecting')} in Python's garbage collection.", advice]
        case "uneven-batches":
            own = sum(step.time.elements for step in lateness.late)
            times = own / sum(step.peers_time.elements for step in lateness.late)
            return [
                f"{it} works {more(lateness.delay)}, on a batch {times:.2g} times as large as its peers'.",
                "Balance the batches by their length, or pack them.",
            ]
        case "busy-host":
            return [
                f"{it} waits {more_of('queued')} for a core, on {named}.",
                "Other threads or processes use its cores. Look at `top` there, and at OMP_NUM_THREADS.",
            ]
        case _:
            has_seen_batches = all(step.time.elements for step in lateness.late)
            work = "for batches that are no larger" if has_seen_batches else "in the same code"
            return [
                f"{it} takes {more(lateness.delay)} {work}, and no line stands out.",
                f"If the work is the same, its device or processor is slower. Check the clocks on {named}.",
            ]


def all_alike(
    cause: Cause, ranks: Collection[int], spent: int, row: list[StepTime], frames: list[Frame]
) -> list[str]:
    share = f"{min(spent / sum(each.total for each in row), 1):.0%}"
    if cause == "recompilation":
        return [
            f"{subject(ranks, 'spends', 'spend')} {share} of the time in compiling again{_at(frames)}.",
            _RECOMPILING,
        ]
    waits = subject(ranks, "waits for its", "wait for their")
    return [f"{waits} DataLoader for {share} of each step, or {_time(spent / len(row))}{_at(frames)}."]


def worker(frame: Frame | None) -> str:
    return f"The loader's workers are mostly {_in([frame])}." if frame else ""


def slow_link(ranks: Collection[int], call: str, own: int, usual: int, step: int) -> list[str]:
    return [
        f"{subject(ranks)} spend {_time(own)} of each step of {_time(step)} in {call}.",
        f"Other groups take {_time(usual)} for it. None of them is late, so a link between them is slower.",
    ]


def too_few_steps(count: int) -> str:
    return f"Only {count} step{'s were' if count != 1 else ' was'} timed, which is too few for a verdict."


def _time(microseconds: float) -> str:
    return duration(microseconds / 1000)


def _in(frames: list[Frame]) -> str:
    """The user's innermost line, and the library's below it."""
    shown = [*users_frames(frames)[-1:], *(each for each in frames[-1:] if each["library"])]
    return ", and there ".join(
        f"at {spot(each)}" if each["function"] == "<module>" else f"in {each['function']} ({spot(each)})"
        for each in shown
    )


def _at(frames: list[Frame]) -> str:
    users = users_frames(frames)
    return f", {_in(users)}" if users else ""
