"""Who waits for whom. The step rules ask this of live processes, and the diagnosis of a snapshot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rankdbg.common.domain import ranksets
from rankdbg.common.domain.collectives import parse_key, signature
from rankdbg.common.protocol.messages import LoggedOp, Wait

Position = tuple[str, int]  # a track and a count: the same for all calls that belong together


class RankState(NamedTuple):
    wait: Wait | None
    issued: Mapping[str, int]
    started: Mapping[str, int]  # only the counts in which its device lags behind
    has_exited: bool

    def has_arrived_at(self, call: Wait) -> bool:
        if self.has_exited and call.get("on_device"):
            return False  # what it had enqueued has ended with it
        return self.started.get(call["key"], self.issued.get(call["key"], 0)) >= call["seq"]

    def has_queued(self, op: str, key: str, seq: int) -> bool:
        """Whether this call of its own still stands behind other work on its device."""
        return bool(self.started) and self.started.get(parse_key(key).of_caller(op), seq) < seq


@dataclass(eq=False)
class WaitGroup:
    """Ranks that wait in the same call, or in the same batch of calls."""

    wait: Wait  # of a batch, the first call that lacks a peer
    ranks: set[int] = field(default_factory=set)
    missing: dict[int, Wait] = field(default_factory=dict)  # each with the call that it has yet to begin
    needs: set[WaitGroup] = field(default_factory=set)  # the groups that the missing ranks are in


class WaitGraph:
    """A picture of one moment. Make a new one when anything has changed.

    A wait with no count, as in MPI or for a store, may be for any rank of its world that does not wait. If
    the waits `have_lasted`, that includes ranks that have exited, and beside counted calls such a wait is
    only where a missing rank stands.
    """

    def __init__(
        self,
        states: Mapping[int, RankState],
        worlds: Iterable[Collection[int]] = (),
        have_lasted: bool = False,
    ) -> None:
        self._states = states
        self._have_lasted = have_lasted
        self._world_of = {rank: world for world in worlds for rank in world}
        self._signatures: dict[Position, set[str]] = {}
        self.group_of: dict[int, WaitGroup] = {}
        self.groups = self._form_groups()
        for group in self.groups:
            self._find_missing(group)

    def missing(self, rank: int) -> Collection[int]:
        group = self.group_of.get(rank)
        return () if group is None else group.missing.keys()

    def mismatched_call(self, rank: int) -> Wait | None:
        """The call that `rank` waits in, if another rank waits in one that does not fit it."""
        wait = self._states[rank].wait
        calls = _calls_in(wait) if wait else ()
        return next((call for call in calls if len(self._signatures.get(position_of(call), ())) > 1), None)

    def is_blocked(self, rank: int) -> bool:
        """False in a collective that all have entered: that one is only taking its time."""
        return rank in self.group_of and bool(self.missing(rank) or self.mismatched_call(rank))

    def roots(self) -> set[int]:
        """The ranks that others wait for, and that lack no peer themselves."""
        awaited = {rank for group in self.groups for rank in group.missing}
        return {rank for rank in awaited if not self.missing(rank)}

    def cycles(self) -> list[WaitGroup]:
        """What is left after peeling off the groups that need nobody, and those that nobody needs."""
        needed_by: dict[WaitGroup, set[WaitGroup]] = {group: set() for group in self.groups}
        for group in self.groups:
            for needed in group.needs:
                needed_by[needed].add(group)
        left = dict.fromkeys(_peel({group: group.needs for group in self.groups}, needed_by))
        inwards = {group: set(filter(left.__contains__, needed_by[group])) for group in left}
        return _peel(inwards, {group: group.needs for group in left})

    def _form_groups(self) -> list[WaitGroup]:
        waits = {
            rank: wait
            for rank, state in self._states.items()
            if (wait := state.wait) and not state.has_queued(wait["op"], wait["key"], wait["seq"])
        }
        if self._have_lasted and any(wait["key"] for wait in waits.values()):
            waits = {rank: wait for rank, wait in waits.items() if wait["key"]}
        groups: dict[object, WaitGroup] = {}
        for rank, wait in waits.items():
            alike: object
            if wait["key"]:
                alike = tuple((call["key"], call["seq"], call["peers"]) for call in _calls_in(wait))
                for call in _calls_in(wait):
                    fit = call.get("signature") or str(signature(call["op"]))
                    self._signatures.setdefault(position_of(call), set()).add(fit)
            else:
                place = str(wait["called_at"] or wait["place"])
                alike = (wait["op"], place, wait["peers"], id(self._world_of.get(rank)))
            group = self.group_of[rank] = groups.get(alike) or groups.setdefault(alike, WaitGroup(wait))
            group.ranks.add(rank)
        return list(groups.values())

    def _find_missing(self, group: WaitGroup) -> None:
        world = self._world_of.get(min(group.ranks), self._states.keys())
        for call in _calls_in(group.wait):
            for peer in ranksets.parse(call["peers"]) if call["peers"] else world:
                if peer not in group.ranks and self._is_behind(peer, call):
                    group.missing.setdefault(peer, call)
        group.wait = next(iter(group.missing.values()), group.wait)
        group.needs = {self.group_of[rank] for rank in group.missing if rank in self.group_of}

    def _is_behind(self, peer: int, call: Wait) -> bool:
        state = self._states.get(peer)
        if state is None:
            return bool(call["peers"])
        if call["key"]:
            return not state.has_arrived_at(call)
        return peer not in self.group_of and (self._have_lasted or not state.has_exited)


def position_of(call: Wait) -> Position:
    return parse_key(call["key"]).track, call["seq"]


def logged_position(op: LoggedOp) -> Position:
    return op["track"], op["seq"]


def ranks_in(groups: Iterable[WaitGroup]) -> set[int]:
    return {rank for group in groups for rank in group.ranks}


def _calls_in(wait: Wait) -> list[Wait]:
    return [wait, *wait.get("batch", ())]


def _peel(
    edges: dict[WaitGroup, set[WaitGroup]], reverse: dict[WaitGroup, set[WaitGroup]]
) -> list[WaitGroup]:
    counts = Counter({group: len(ends) for group, ends in edges.items()})
    loose = [group for group in edges if not counts[group]]
    for group in loose:
        for other in filter(edges.__contains__, reverse[group]):
            counts[other] -= 1
            if not counts[other]:
                loose.append(other)
    return [group for group in edges if counts[group]]
