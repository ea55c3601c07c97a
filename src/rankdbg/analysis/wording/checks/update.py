"""About shards of a gradient. Of the other findings of `--check update`, each rank tells its own story."""

from __future__ import annotations

from collections.abc import Mapping

from rankdbg.analysis.majority import sides_of
from rankdbg.analysis.wording.phrases import subject, who

_MAX_FACTORS = 4


def uneven_scaling(name: str, others: int, factors: Mapping[int, float], step: int) -> list[str]:
    sides = sides_of({rank: f"{factor:.3g}" for rank, factor in factors.items()})
    listed = [f"{factor} on {who(ranks)}" for factor, ranks in sides.items()]
    listed[_MAX_FACTORS:] = ["and so on"] * (len(listed) > _MAX_FACTORS)
    return [
        f"{subject(factors.keys())} scaled their shards of the gradient of {name} by different factors, "
        f"at step {step}: {'; '.join(listed)}.",
        f"The same holds for {others} more." if others else "",
        "Clip by the norm of the whole gradient: all-reduce the shards' squared norms, "
        "or use the clip_grad_norm_ that knows of the shards.",
    ]
