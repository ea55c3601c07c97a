"""About the data that ranks train on."""

from __future__ import annotations

from collections.abc import Collection

from rankdbg.analysis.wording.phrases import at, spot, subject, who
from rankdbg.common.protocol.agent import SamplerPadding
from rankdbg.common.protocol.messages import Place


def same_batches(ranks: Collection[int], since: int) -> list[str]:
    return [
        f"{subject(ranks)} train on identical batches, from step {since} on.",
        "Give each rank its own part of the data, as DistributedSampler does.",
    ]


def different_inputs(group: Collection[int], culprits: Collection[int], groups: int, since: int) -> list[str]:
    odd = [rank for rank in culprits if rank in group]
    others = f", and so do those of {groups - 1} more such group{'s' * (groups > 2)}" * (groups > 1)
    return [
        f"{subject(group)} are tensor-parallel, but get different inputs from step {since} on{others}.",
        f"{subject(odd, 'differs', 'differ')} from the rest." * (len(odd) < len(group)),
        "Split the data and seed it by the data-parallel rank, and not by the global one.",
    ]


def same_streams(ranks: Collection[int], generators: list[str], seeded_at: Place | None) -> str:
    seed = f" torch's seed was last set in the call at {spot(seeded_at)}." if seeded_at else ""
    return (
        f"{subject(ranks)} draw the same random numbers in each step, from {' and '.join(generators)}. "
        f"So their samples get the same noise or dropout.{seed} "
        "Unless that is meant, seed with the rank added, there or later."
    )


def padding(facts: SamplerPadding, ranks: Collection[int]) -> str:
    whom = f" on {who(ranks)}" if ranks else ""
    repeats = f"{facts['repeats']} of {facts['samples']} samples"
    return (
        f"The DistributedSampler{at(facts['place'])} repeats {repeats}{whom}, in a pass without gradients. "
        "A metric counts the repeats too, unless you leave them out."
    )
