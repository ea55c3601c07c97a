"""About ranks that wait, and the ranks that they wait for."""

from __future__ import annotations

import re
from collections.abc import Collection, Set
from itertools import takewhile

from rankdbg.analysis.snapshot_index import SnapshotIndex, top_of
from rankdbg.analysis.stalls import Excuse, HelperAt, Stall, stall_of
from rankdbg.analysis.waits import WaitGroup, ranks_in
from rankdbg.analysis.wording import blockers
from rankdbg.analysis.wording.phrases import (
    NO_MAJORITY,
    at,
    first_few,
    odd_ones,
    spot,
    spot_in,
    spot_with_caller,
    subject,
    waits_for_gpu,
    where_hosts_block,
    who,
)
from rankdbg.common.domain.collectives import JAX_SHUTDOWN, TRANSFERS, WORLD_GROUP
from rankdbg.common.protocol.messages import Frame, LoggedOp

NOBODY_WAITS = "No rank waits for another, so the evidence names no culprit."
TOO_EARLY = "That may only be a long kernel, since this look was short."

_EXCUSES = {"paused-rank": "paused", "lost-rank": "cut off", "slow-rank": "slow but moving"}


def waits(index: SnapshotIndex, group: WaitGroup) -> str:
    whom = f" for {who(group.missing)}" if group.missing else ""
    call = f"{subject(group.ranks, 'waits', 'wait')} in {_call_of(index, group)}{whom}."
    return " ".join([call, *where_hosts_block(index, group.ranks, is_named=False)])


def waits_for(index: SnapshotIndex, ranks: Set[int]) -> list[str]:
    """All that lack a peer, and first those that lack one of `ranks`."""
    blocked = [group for group in index.graph.groups if group.missing]
    blocked.sort(key=lambda group: (ranks.isdisjoint(group.missing), min(group.ranks)))
    more = sum(len(group.ranks) for group in blocked[3:])
    return [*(waits(index, group) for group in blocked[:3]), f"{more} more wait behind them." * bool(more)]


def all_waits(index: SnapshotIndex, groups: list[WaitGroup]) -> list[str]:
    return first_few([waits(index, group) for group in sorted(groups, key=lambda each: len(each.ranks))])


def cycle(index: SnapshotIndex, groups: list[WaitGroup], odd: Set[int]) -> list[str]:
    ordered = sorted(groups, key=lambda group: (len(group.ranks), min(group.ranks)))
    everybody = ranks_in(groups)
    return [
        f"{subject(everybody)} wait for each other in a cycle, so none can go on.",
        *(waits(index, group) for group in ordered[:6]),
        "And so on." * (len(groups) > 6),
        NO_MAJORITY if odd == everybody else odd_ones(odd),
    ]


def never_joined(index: SnapshotIndex, ranks: Set[int]) -> list[str]:
    verdict = f"{subject(ranks)} never joined. Check the world size, and each node's launch."
    started = len(index.of_rank)
    count = f"The world size is {started + len(ranks)}, and {started} of its processes started."
    is_in_setup = all(group.wait["op"] == "init_process_group" for group in index.graph.groups)
    return [verdict, count if is_in_setup else "", *waits_for(index, ranks)]


def extra_call(index: SnapshotIndex, ranks: Set[int], group: WaitGroup, gone: Set[int]) -> list[str]:
    verdict = f"{subject(ranks)} called {_call_of(index, group)}, but {who(gone)} ended without it."
    return [verdict, *where_hosts_block(index, ranks)]


def early_exit(ranks: Set[int], top: Frame | None, last: LoggedOp | None) -> str:
    where = f", at {spot(top)}" if top else ""
    when = f"after {last['op']} ({spot(last)})" if last else "before any collective"
    return f"{subject(ranks)} exited early{where}, {when}."


def early_end(ranks: Set[int]) -> str:
    return f"{subject(ranks)} ended early, and {'waits' if len(ranks) == 1 else 'wait'} in {JAX_SHUTDOWN}."


def failed_in(index: SnapshotIndex, ranks: Set[int], group: WaitGroup) -> str:
    return f"{subject(ranks)} failed in {_call_of(index, group)} for that reason."


def different_calls(index: SnapshotIndex, groups: list[WaitGroup], culprits: Set[int]) -> list[str]:
    verdict = "Every rank waits, in different calls." if ranks_in(groups) <= culprits else odd_ones(culprits)
    return [verdict, *all_waits(index, groups)]


def slow_call(index: SnapshotIndex) -> str:
    first = all_waits(index, index.graph.groups)[0]
    return f"{first} All have made that call, and are busy, so it may only be slow."


def no_rank_missing(index: SnapshotIndex, has_tags: bool) -> list[str]:
    advice = "Check that their tags agree." if has_tags else "Check the arguments, and the network."
    verdict = f"No rank is missing, so the evidence names no culprit. {advice}"
    return [*all_waits(index, index.graph.groups), verdict]


def excuse(index: SnapshotIndex, code: Excuse, ranks: Set[int], waiting: str) -> str:
    top, waiting = top_of(index.of_rank[min(ranks)]["stack"]), waiting or waits_for(index, ranks)[0]
    if code == "busy-device":
        return f"{waits_for_gpu(ranks, top)} {TOO_EARLY} {waiting}"
    if code == "busy-holder":
        return f"{stall(ranks, stall_of(index, index.of_rank[min(ranks)]))} That may only be slow. {waiting}"
    if code == "remote-work":
        return f"{subject(ranks, 'waits', 'wait')} for Ray{at(top)}, whose work may only be slow. {waiting}"
    state = f"{subject(ranks, 'is', 'are')} {_EXCUSES[code]}" + (f", at {spot(top)}." if top else ".")
    is_ruled_out = code == "slow-rank" and index.occasion != "timeout"  # a paused one may have hung before
    return f"{state} {waiting}" + " That is no hang." * is_ruled_out


def stalls(found: list[tuple[set[int], Stall]]) -> list[str]:
    return first_few([stall(ranks, each) for ranks, each in found])


def stall(ranks: Collection[int], facts: Stall) -> str:
    stands, waiting = subject(ranks, "stands", "stand"), subject(ranks, "waits", "wait")
    if facts.top is None:
        return f"{stands} still, and its stack cannot be read."
    here = spot_in(facts.top)
    if facts.cause == "stuck-loader":
        return f"{waiting} for a batch at {here}. {_whereabouts('Its DataLoader', facts.helpers)}"
    if facts.cause == "stuck-kernel":
        return f"{waits_for_gpu(ranks, facts.top)} Work that was launched before that line does not end."
    if facts.cause == "gil":
        holding = f"{subject(ranks, 'is', 'are')} in native code that holds the GIL"
        return f"{holding}, at {here}.{_native(facts.native)}"
    if facts.cause == "lock":
        others = _whereabouts("Its thread", facts.helpers) or "No other thread runs code of yours."
        return f"{waiting} for a lock or another thread at {here}. {others}"
    if facts.op:
        return f"{waiting} in {facts.op} at {here}."
    inside = f", inside {facts.inside['function']} ({spot(facts.inside)})" if facts.inside else ""
    if facts.blocker and (awaited := blockers.awaited(facts.blocker)):
        return (
            f"{waiting} for {awaited}, at {here}{inside}. {blockers.state_of(facts.blocker, ranks)}".rstrip()
        )
    return f"{stands} still at {here}{inside}.{_native(facts.native)}"


def _native(frames: list[Frame]) -> str:
    """The outermost call into the C library, and who has made it."""
    system = list(takewhile(lambda each: re.search(r"/lib(c|pthread)[.-]", each["file"]), frames))
    callers = [each for each in frames[len(system) :] if not re.search("ffi|_ctypes", each["file"])]
    names = [
        f"{each['function']} ({each['file'].rpartition('/')[2]})" for each in (*system[-1:], *callers[:2])
    ]
    return f" Its native code is in {', called from '.join(names)}." if names else ""


def rendezvous(launcher: str, hosts: list[str], nodes: int, missing: list[int]) -> list[str]:
    where = ", ".join(sorted(set(hosts)))
    verdict = f"{launcher} on {where} waits at its rendezvous, and has started no rank."
    if nodes <= len(hosts):
        return [verdict, "Check that all nodes name the same address and port, and can reach it."]
    count = f"It wants {nodes} nodes, and only {len(hosts)} can be seen. Was each of the others started?"
    return [verdict, count, f"{subject(missing)} would run there." if missing else ""]


def _call_of(index: SnapshotIndex, group: WaitGroup) -> str:
    wait, stack = group.wait, index.of_rank[min(group.ranks)]["stack"]
    place = f" ({spot_with_caller(wait['called_at'], stack)})" if wait["called_at"] else ""
    names_its_group = wait["group"] not in ("", WORLD_GROUP) and wait["op"] not in TRANSFERS
    return wait["op"] + place + f" on {wait['group']}" * names_its_group


def _whereabouts(kind: str, helpers: list[HelperAt]) -> str:
    return " ".join(f"{kind} {name} is at {spot_in(top)}." for name, top in helpers)
