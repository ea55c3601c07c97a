"""Finds a group in which a collective takes longer than the same one takes in other groups."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import median_low

from rankdbg.analysis.findings import finding
from rankdbg.analysis.pace import wording as words
from rankdbg.analysis.pace.lateness import LEAST_MICROSECONDS, LEAST_SHARE, Table
from rankdbg.common.domain import ranksets
from rankdbg.common.formats.snapshots import Finding
from rankdbg.common.protocol.pace import Timings

_SLOWER = 3


def slow_link(timings: Mapping[int, Timings], table: Table) -> Finding | None:
    """A group's last rank to arrive waits for nobody, so the least wait of all is the transfer itself."""
    waits: dict[str, dict[str, list[int]]] = {}
    for timing in timings.values():
        for each in timing["transfers"]:
            waits.setdefault(each["call"], {}).setdefault(each["ranks"], []).append(each["quickest"])
    row = next(iter(table.values()))
    step = median_low(each.total for each in row)
    for call, groups in waits.items():
        members = {ranks: ranksets.parse(ranks) for ranks in groups}
        times = {
            members[ranks]: min(all_) for ranks, all_ in groups.items() if len(all_) == len(members[ranks])
        }
        for group, own in sorted(times.items(), key=lambda each: -each[1])[:1]:
            others = [
                time for each, time in times.items() if len(each) == len(group) and each.isdisjoint(group)
            ]
            usual = median_low(others) if others else own
            if own >= _SLOWER * usual and own - usual >= max(LEAST_SHARE * step, LEAST_MICROSECONDS):
                sentences = words.slow_link(group, call, own, usual, step)
                return finding("slow", "slow-link", group, sentences, [], row[-1].step)
    return None
