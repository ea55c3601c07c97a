"""Of the gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from rankdbg.analysis.majority import sides_of
from rankdbg.analysis.wording.diff.common import in_each, number, some_of
from rankdbg.analysis.wording.phrases import who

WORLD_SIZES = "the world sizes"
PASSES = "the accumulated passes"
BOTH = "the passes on all ranks"
SKIPS = "the steps that the gradient scaler has skipped"
EQUAL_AFTER_BACKWARD = "The gradients were still equal after backward."
UNEVEN = "All shards need the same factor. Clipping by each shard's own norm gives them different ones."


def what(name: str) -> str:
    return f"the gradient of {name}"


def what_is_given(name: str) -> str:
    return f"the gradient that the optimizer gets for {name}"


def missing(having: str, lacking: str) -> str:
    return f"It has a gradient in {having}, and none in {lacking}."


def _is_close(first: float, second: float, noise: float) -> bool:
    return math.isclose(first, second, rel_tol=min(max(noise, 1e-4), abs(first - 1) / 10))


def _ratio_of(factor: float, ratios: Mapping[str, float], noise: float) -> str:
    for name, ratio in ratios.items():
        if _is_close(factor, ratio, noise) or _is_close(factor, 1 / ratio, noise):
            return f"the {'inverse ' * (not _is_close(factor, ratio, noise))}ratio of {name}"
    return ""


def scaled(factor: float, ratios: Mapping[str, float], names: Sequence[str], noise: float) -> str:
    ratio = _ratio_of(factor, ratios, noise)
    return f"Every gradient is {number(factor)} times {names[0]}'s{f', which is {ratio}' if ratio else ''}."


def losses(factor: float, values: Sequence[float], ratios: Mapping[str, float], noise: float) -> str:
    if not all(values):
        return ""
    if _is_close(factor, values[1] / values[0], noise):
        is_whole = _is_close(large := max(factor, 1 / factor), round(large), noise)
        guess = (
            ", as when one run sums what the other averages"
            if is_whole and not _ratio_of(factor, ratios, noise)
            else ""
        )
        return f"So is the loss that goes to backward{guess}."
    is_equal = math.isclose(*values, rel_tol=max(noise, 1e-4))
    return (
        "The mean of the ranks' losses is equal, so the factor arises in backward or in the reduction."
        * is_equal
    )


def unreduced(run: str, adds_up: bool) -> str:
    ending = ", though together they give the other run's gradient. So a reduction is missing" * adds_up
    return f"The ranks of {run} differ from each other{ending}."


def origin(were_outputs_equal: bool, is_first: bool) -> str:
    if not is_first:
        return "The gradients that backward makes before this one are equal."
    if were_outputs_equal:
        return (
            "The modules' outputs were equal, and this is the first gradient that backward makes. "
            "Look at the loss and its targets."
        )
    return "No output could be compared, so the cause may be in forward."


def splits(counts: Sequence[int], names: Sequence[str]) -> str:
    if counts[0] == counts[1]:
        return ""
    return (
        f"The number of passes that share the batch is {in_each(counts, names)}. "
        "If their lengths are uneven, a mean over each pass's tokens is not the mean over all tokens."
    )


def factors(by_rank: Mapping[int, float], run: str) -> str:
    alike = sides_of({rank: f"{factor:.3g}" for rank, factor in by_rank.items()})
    if list(alike) == ["1"]:
        return f"In {run}, they reach the optimizer unchanged."
    parts = [f"{factor}{f' on {who(ranks)}' * (len(alike) > 1)}" for factor, ranks in alike.items()]
    return f"In {run}, they are then multiplied by {some_of(parts)}."


def skips(counts: Sequence[int], names: Sequence[str]) -> str:
    return (
        f"Their number is {in_each(counts, names)}, so the batches no longer line up. "
        "Give the scaler of both runs an `init_scale` at which it skips none."
    )


def unscaled(factor: float) -> str:
    is_a_scale = factor > 0 and abs(power := math.log2(factor)) > 6 and abs(power - round(power)) < 0.05
    return "That is a scaler's factor. Call `scaler.unscale_(optimizer)` before clipping." * is_a_scale
