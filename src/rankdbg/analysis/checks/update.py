"""Compares the factors by which the ranks have scaled their shards of a gradient."""

from __future__ import annotations

from rankdbg.analysis.findings import finding
from rankdbg.analysis.wording.checks import update as words
from rankdbg.common.formats.snapshots import Finding
from rankdbg.common.protocol.agent import UpdateSample

_TOLERANCE = 0.02  # a factor is measured on rounded values, and bfloat16 has 8 bits


class UnevenScaling:
    """Of one world. The names of its sets of ranks only tell those apart, so they need no labels."""

    def note(self, rank: int, sample: UpdateSample) -> None:
        pass

    def judge(self, row: dict[int, UpdateSample]) -> Finding | None:
        gradients: dict[tuple[str, str], dict[int, float]] = {}
        for rank, sample in sorted(row.items()):
            for holders, by_name in sample["factors"].items():
                for name, factor in by_name.items():
                    gradients.setdefault((holders, name), {})[rank] = factor
        uneven = {
            key: factors
            for key, factors in gradients.items()
            if min(factors.values()) < max(factors.values()) * (1 - _TOLERANCE)
        }
        if not uneven:
            return None
        ranks = sorted({rank for factors in uneven.values() for rank in factors})
        (_, name), factors = next(iter(uneven.items()))
        step, others = row[ranks[0]]["step"], len({name for _, name in uneven}) - 1
        scaler = min(factors, key=factors.__getitem__)  # a rank that has not clipped has no line for it
        sentences = words.uneven_scaling(name, others, factors, step)
        return finding("update", "uneven-scaling", ranks, sentences, row[scaler]["where"], step)
