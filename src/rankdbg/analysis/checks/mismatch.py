"""Compares the calls that ranks have made in the same position, and which have finished all the same."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import combinations, islice

from rankdbg.analysis.call_sites import are_in_sequence, parting
from rankdbg.analysis.findings import finding
from rankdbg.analysis.majority import odd_ones_out
from rankdbg.analysis.snapshot_index import line_of
from rankdbg.analysis.wording.checks import mismatch as words
from rankdbg.common.domain.collectives import TRANSFERS, signature
from rankdbg.common.formats.snapshots import Cause, Finding
from rankdbg.common.protocol.pairings import CallBlock, CallFacts

# A rank weighs 1 in each open block, and so does a call. Some tens of megabytes in all.
_MAX_WEIGHT = 500_000
_WEIGHT_OF_FACTS = 50
_CALLS_IN_A_PATTERN = 2
_MAX_PAIRS = 32  # of different calls in one position


@dataclass(eq=False)
class _Version:
    """A block, and the ranks that have all sent just that."""

    block: CallBlock
    ranks: set[int] = field(default_factory=set)

    def at(self, index: int) -> CallFacts | None:
        which = self.block["order"][index]
        return None if which is None else self.block["distinct"][which]

    @property
    def weight(self) -> int:
        return len(self.block["order"]) + _WEIGHT_OF_FACTS * len(self.block["distinct"])


@dataclass
class _Row:
    versions: dict[int, _Version] = field(default_factory=dict)  # by a hash of their calls
    latest: dict[int, int] = field(default_factory=dict)  # for each rank, such a hash
    complete: int = 0  # how many ranks will not send it again
    weight: int = 0

    def add(self, rank: int, block: CallBlock) -> bool:
        """Says whether there is anything new to compare."""
        digest, earlier = hash(json.dumps([block["distinct"], block["order"]])), self.latest.get(rank)
        self.complete += block["is_complete"]
        if digest == earlier:
            return False
        is_news = earlier is None or digest not in self.versions
        if digest not in self.versions:
            self.versions[digest] = _Version(block)
            self.weight += self.versions[digest].weight
        self.versions[digest].ranks.add(rank)
        self.latest[rank] = digest
        if earlier is None:
            self.weight += 1
            return is_news
        self.versions[earlier].ranks.remove(rank)
        if self.versions[earlier].ranks:
            return is_news
        self.weight -= self.versions.pop(earlier).weight
        return True


class Pairings:
    """Of one world. Ranks that agree share one copy of a block, and the oldest blocks make room."""

    def __init__(self) -> None:
        self.weight = 0
        self._rows: dict[tuple[str, int], _Row] = {}
        self._spoilt: set[str] = set()  # tracks, on which all that comes later may follow from the first
        self._found: set[str] = set()  # many groups may share one bug

    def add(self, rank: int, block: CallBlock) -> Finding | None:
        if block["track"] in self._spoilt:
            return None
        key = block["track"], block["first"]
        row = self._rows.pop(key, None) or _Row()
        self.weight -= row.weight
        is_news = row.add(rank, block)
        if row.complete < block["size"]:
            self._rows[key] = row
            self.weight += row.weight
        while self.weight > _MAX_WEIGHT:
            self.weight -= self._rows.pop(next(iter(self._rows))).weight
        is_due = is_news and len(row.latest) == block["size"] and len(row.versions) > 1
        if not is_due or (found := _judge(list(row.versions.values()))) is None:
            return None
        self._spoilt.add(block["track"])
        bug = repr([found["cause"], sorted(map(line_of, found["where"]))])
        is_new = bug not in self._found
        self._found.add(bug)
        return found if is_new else None


def _judge(versions: list[_Version]) -> Finding | None:
    cleared: set[Hashable] = set()  # a loop repeats the same few pairs
    for index in range(min(len(each.block["order"]) for each in versions)):
        pairing = tuple(each.block["order"][index] for each in versions)
        if pairing in cleared or None in pairing:
            continue
        cleared.add(pairing)
        calls = {version: call for version in versions if (call := version.at(index))}
        for cause, aspect in _causes(calls, index):
            known = {version: call for version, call in calls.items() if aspect(call) not in (None, ())}
            return _explain(cause, aspect, known, index)
    return None


_Aspect = Callable[[CallFacts], Hashable]


def _op(call: CallFacts) -> Hashable:
    return signature(call["op"]).op


def _root(call: CallFacts) -> Hashable:
    return call["root"]


def _size(call: CallFacts) -> Hashable:
    """Where sizes may differ, as in a gather, the dtype still may not."""
    return signature(call["op"], call["shapes"]).sizes, call["dtype"]


def _shape(call: CallFacts) -> Hashable:
    return tuple(tuple(size for size in shape if size != 1) for shape in call["shapes"])


def _reduction(call: CallFacts) -> Hashable:
    return call["reduction"]


def _name(call: CallFacts) -> Hashable:
    return call["name"] and call["name"]["text"]


def _stack(call: CallFacts) -> Hashable:
    return tuple((site["file"], site["statement"]) for site in call["sites"])


def _causes(calls: dict[_Version, CallFacts], index: int) -> Iterator[tuple[Cause, _Aspect]]:
    """The plainest first."""

    def differ(aspect: _Aspect) -> bool:
        return len(set(map(aspect, calls.values()))) > 1

    if differ(_op):
        yield "op-mismatch", _op
    # Lightning puts a barrier before each metric, and the metric's own call says more.
    if _are_names_mixed(calls) and not any("barrier" in call["op"] for call in calls.values()):
        yield "name-mismatch", _name
    if differ(_root):
        yield "root-mismatch", _root
    if differ(_size) and all(any(map(math.prod, call["shapes"])) for call in calls.values()):
        yield "size-mismatch", _size
    if differ(_shape) and all(map(_has_a_layout, calls.values())):
        yield "size-mismatch", _shape
    if differ(_reduction) and all(map(_reduction, calls.values())):
        yield "reduction-mismatch", _reduction
    examples = {_stack(call): version for version, call in calls.items() if call["sites"]}
    for one, other in islice(combinations(examples.values(), 2), _MAX_PAIRS):
        if _is_out_of_step(one, other, index) or _are_swapped(one, other, index):
            yield "call-site-mismatch", _stack


def _has_a_layout(call: CallFacts) -> bool:
    """A flat tensor may stand for any other, and a receiver may look at its buffer as it likes."""
    must_agree = signature(call["op"], call["shapes"]).sizes and call["op"] not in (*TRANSFERS, "broadcast")
    return bool(must_agree) and all(sum(size > 1 for size in shape) > 1 for shape in call["shapes"])


def _are_names_mixed(calls: dict[_Version, CallFacts]) -> bool:
    """Each rank may have keys of its own, such as the names of its files. So one must have another's too."""
    names = [call["name"] for call in calls.values() if call["name"]]
    kinds, texts = {name["kind"] for name in names}, {name["text"] for name in names}
    if len(kinds) > 1 or len(texts) < 2:
        return False
    return kinds != {"key"} or any(len(texts & set(map(_name, each.block["distinct"]))) > 1 for each in calls)


def _is_out_of_step(one: _Version, other: _Version, index: int) -> bool:
    """The two calls follow each other in the code, and a rank was seen to make both."""
    first, second = one.at(index), other.at(index)
    assert first is not None
    assert second is not None
    both = {_stack(first), _stack(second)}
    makes_both = any(both <= set(map(_stack, each.block["distinct"])) for each in (one, other))
    return makes_both and are_in_sequence(first["sites"], second["sites"])


def _are_swapped(one: _Version, other: _Version, index: int) -> bool:
    """Two branches have the same two statements, in opposite orders."""
    if index + 1 >= min(len(each.block["order"]) for each in (one, other)):
        return False
    partings = []
    for at in (index, index + 1):
        ours, theirs = one.at(at), other.at(at)
        # Ranks that take turns as the root do swap their statements.
        if not (ours and theirs) or ours["root"] is not None:
            return False
        if (parted := parting(ours["sites"], theirs["sites"])) is None:
            return False
        partings += [parted[0][0], parted[1][0]]
    a, b, c, d = partings
    are_four = len({(each["file"], each["statement"]) for each in partings}) == len(partings)
    is_straight = a["branches"] == c["branches"] and b["branches"] == d["branches"]
    return are_four and is_straight and a["text"] == d["text"] != b["text"] == c["text"]


def _earlier_alike(calls: dict[_Version, CallFacts], index: int) -> list[CallFacts]:
    """If all ranks stand at one line, the calls that came from it before, and after the same call as now."""
    (version, call), *_ = calls.items()

    def origin(each: CallFacts) -> object:
        return each["place"], each["sites"]

    if not index or any(origin(each) != origin(call) for each in calls.values()):
        return []
    order = version.block["order"]
    earlier = (version.at(at) for at in range(1, index) if order[at - 1] == order[index - 1])
    return [each for each in earlier if each is not None and origin(each) == origin(call)]


def _explain(cause: Cause, aspect: _Aspect, calls: dict[_Version, CallFacts], index: int) -> Finding:
    ranks: dict[Hashable, set[int]] = {}
    examples: dict[Hashable, CallFacts] = {}
    for version, call in sorted(calls.items(), key=lambda each: min(each[0].ranks)):
        ranks.setdefault(aspect(call), set()).update(version.ranks)
        examples.setdefault(aspect(call), call)
    odd, agreed = odd_ones_out(ranks), 0
    if len(odd) == len(ranks):
        earlier = _earlier_alike(calls, index)
        usual = set(map(aspect, earlier))
        if len(earlier) >= _CALLS_IN_A_PATTERN and len(usual) == 1 and usual < ranks.keys():
            odd, agreed = [key for key in ranks if key not in usual], len(earlier)
    sides = [words.Side(ranks[key], examples[key]) for key in (*odd, *(ranks.keys() - odd))]
    block = next(each.block for each in calls if min(sides[0].ranks) in each.ranks)
    culprits = set().union(*(ranks[key] for key in odd))
    blame = words.blame(culprits, agreed, is_a_tie=len(odd) == len(ranks))
    sentences = words.mismatch(cause, sides, block, index, blame)
    places = [place for side in sides for place in words.places_of(side, sides)]
    return finding("mismatch", cause, culprits, sentences, places, block["steps"][index])
