"""About a lack of memory."""

from __future__ import annotations

import math
import re
from statistics import median_low

from rankdbg.analysis.wording.phrases import who
from rankdbg.common.domain import ranksets
from rankdbg.common.domain.sizes import size
from rankdbg.common.protocol.memory import HOST, Census, Holder, PeersMemory, Pool, Use

USES: dict[Use, str] = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "saved": "saved for backward",
    "other": "other values",
}
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40, "PiB": 1 << 50}
_AMOUNT = rf"([\d.]+) ({'|'.join(_UNITS)})"
_MAX_HOLDERS = 4
_NOTABLE = 0.01  # of what is in use
_ALIKE = 1.1


def failed_allocation(error: str, census: Census | None, peers: list[PeersMemory]) -> list[str]:
    asked, unused = _amount(f"allocate {_AMOUNT}", error), _amount(f"{_AMOUNT} is reserved by PyTorch", error)
    if census is None:
        return [_fragmentation(asked, unused)]
    is_the_hosts = "DefaultCPUAllocator" in error or not error.startswith(("OutOfMemory", "RuntimeError"))
    pool = census["pools"][0 if is_the_hosts else min(1, len(census["pools"]) - 1)]
    return [
        _usage(pool, asked),
        _holders([each for each in census["holders"] if each["place"] == pool["place"]], pool),
        _batches(census["batch"], peers),
        _peers_usage(pool, peers),
        _fragmentation(asked, unused),
    ]


def last_samples(samples: list[tuple[float, int]]) -> str:
    if not samples:
        return ""
    sizes, first, last = ", ".join(size(each) for _, each in samples), samples[0][0], samples[-1][0]
    when = f"From {first:g} to {last:g} s" if len(samples) > 1 else f"{last:g} s"
    return f"{when} before its end, its memory was {sizes}."


def contents(holder: Holder) -> str:
    count, example = holder["count"], holder["example"]
    values = example if count < 2 else f"{count:,} of {'up to' if example[:1] == '[' else 'type'} {example}"
    graph = f"a graph of {holder['nodes']:,} nodes" if holder["nodes"] else ""
    return ", ".join(filter(None, [graph, values]))


def place_of(pool: Pool) -> str:
    return "the host" if pool["place"] == HOST else pool["place"]


def _amount(pattern: str, error: str) -> float:
    found = re.search(pattern, error)
    return float(found[1]) * _UNITS[found[2]] if found else 0


def _usage(pool: Pool, asked: float) -> str:
    least = _NOTABLE * pool["used"]
    parts = [
        f"{name} {size(held)}" for use, name in USES.items() if (held := pool["uses"].get(use, 0)) > least
    ]
    free = f" with {size(pool['free'])} free" if asked > pool["free"] > 0 else ""
    start = f"It asked for {size(asked)}{free}, and was using" if asked else "It was using"
    return f"{start} {size(pool['used'])} on {place_of(pool)}" + (f": {', '.join(parts)}." if parts else ".")


def _holders(holders: list[Holder], pool: Pool) -> str:
    told = [
        f"`{each['name']}` of {each['scope']} ({size(each['size'])}"
        + (f" {USES['saved']})" if each["use"] == "saved" else f": {contents(each)})")
        for each in holders[:_MAX_HOLDERS]
        if each["size"] > _NOTABLE * pool["used"]
    ]
    return f"The most is held by {'; '.join(told)}." if told else ""


def _batches(own: list[list[int]], peers: list[PeersMemory]) -> str:
    known = sorted((each for each in peers if each["batch"]), key=lambda each: _elements(each["batch"]))
    if not own or not known:
        return f"Its latest batch was {_shapes(own)}." if own else ""
    if all(each["batch"] == own for each in known):
        return f"Its latest batch, {_shapes(own)}, had the shape of its peers'."
    usual = known[(len(known) - 1) // 2]
    ratio = _elements(own) / max(_elements(usual["batch"]), 1)
    times = f", so its own is {float(f'{ratio:.2g}'):,g} times as large" if ratio > _ALIKE else ""
    theirs = f"that of {who(ranksets.parse(usual['ranks']))} was {_shapes(usual['batch'])}"
    return f"Its latest batch was {_shapes(own)}, while {theirs}{times}."


def _peers_usage(pool: Pool, peers: list[PeersMemory]) -> str:
    is_on_host = pool["place"] == HOST
    used = [
        theirs["used"]
        for each in peers
        for theirs in each["pools"]
        if (theirs["place"] == HOST) == is_on_host
    ]
    if not used:
        return ""
    if len(used) == 1 or max(used) <= _ALIKE * min(used):
        return f"Its peers were using {size(median_low(used))}{' each' * (len(used) > 1)}."
    return f"Its peers were using from {size(min(used))} to {size(max(used))}."


def _fragmentation(asked: float, unused: float) -> str:
    if not (asked and unused):
        return ""
    if unused < asked:
        return f"It is not fragmentation: torch's allocator had only {size(unused)} to spare."
    return (
        f"It is fragmentation: torch's allocator had {size(unused)} to spare, but in no one piece. "
        "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )


def _elements(shapes: list[list[int]]) -> int:
    return sum(map(math.prod, shapes))


def _shapes(shapes: list[list[int]]) -> str:
    return " and ".join(dict.fromkeys(map(str, shapes)))
