"""About GPUs that do not finish their work."""

from __future__ import annotations

from rankdbg.analysis.snapshot_index import SnapshotIndex, top_of
from rankdbg.analysis.waits import WaitGroup, ranks_in
from rankdbg.analysis.wording import hangs
from rankdbg.analysis.wording.phrases import NO_MAJORITY, first_few, odd_ones, subject, waits_for_gpu

UNSEEN_CALL = (
    "No logged collective is pending. The GPUs may be in one that bypasses torch.distributed, as those of "
    "pynccl, DeepEP and a CUDA graph's replay do, or in a kernel that does not end."
)
_CHECK_THE_HARDWARE = "check the links between the GPUs, and the GPUs themselves: NCCL_DEBUG=WARN, and dmesg."


def unfinished_call(index: SnapshotIndex, groups: list[WaitGroup], silent: set[int]) -> list[str]:
    ranks = ranks_in(groups)
    waits = [*hangs.all_waits(index, groups), *hangs.waits_for(index, ranks)]
    if silent:
        return [
            "All ranks of a call have made it, and it does not finish.",
            *waits,
            f"{subject(silent, 'holds', 'hold')} the GIL and cannot answer, so the call may not have begun "
            f"there. Look there first. Then {_CHECK_THE_HARDWARE}",
        ]
    return [
        "All ranks of a call have begun it on their GPUs, and it does not finish.",
        *waits,
        f"No rank is missing, so the evidence names no culprit. Next, {_CHECK_THE_HARDWARE}",
    ]


def may_be_slow(index: SnapshotIndex, groups: list[WaitGroup]) -> str:
    doubt = "No rank is missing, and this look was short, so it may only be slow."
    return " ".join([*hangs.all_waits(index, groups), doubt, f"If it lasts, {_CHECK_THE_HARDWARE}"])


def after_a_mismatch(index: SnapshotIndex, group: WaitGroup) -> str:
    effect = "NCCL does not compare calls, so those finished, and a later one hangs."
    return f"{effect} {hangs.waits(index, group)}"


def waits_at(index: SnapshotIndex, sides: list[set[int]]) -> list[str]:
    return first_few([waits_for_gpu(ranks, top_of(index.of_rank[min(ranks)]["stack"])) for ranks in sides])


def may_be_a_long_kernel(waiting: list[str]) -> str:
    return " ".join([*waiting, hangs.TOO_EARLY])


def unseen_call(index: SnapshotIndex, sides: list[set[int]], odd: list[set[int]]) -> list[str]:
    if not odd:
        doubt = "No rank stands elsewhere, so the evidence names no culprit."
    elif len(odd) == len(sides):
        doubt = NO_MAJORITY
    else:
        doubt = odd_ones(set().union(*odd))
    return [*waits_at(index, sides), doubt, UNSEEN_CALL]
