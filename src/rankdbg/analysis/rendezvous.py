"""A torchrun that waits for nodes, and so has started no rank."""

from __future__ import annotations

from itertools import dropwhile

from rankdbg.analysis.findings import Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex
from rankdbg.analysis.wording import hangs as words
from rankdbg.common.domain import launcher_options
from rankdbg.common.formats.snapshots import Launcher


def missing_nodes(index: SnapshotIndex) -> Results:
    launchers = list(filter(_is_at_a_rendezvous, index.snapshot["launchers"]))
    if not launchers:
        return
    nodes, per_node = _number(launchers[0], "--nnodes", 1), _number(launchers[0], "--nproc_per_node", 1)
    present = {_number(each, "--node_rank", 0) for each in launchers}
    is_static = len(present) == len(launchers) and not any(
        "c10d" in word for word in launchers[0]["arguments"]
    )
    can_tell = is_static and nodes > len(launchers)
    missing = (
        [rank for rank in range(nodes * per_node) if rank // per_node not in present] if can_tell else []
    )
    hosts = [each["host"] for each in launchers]
    yield finding("hang", "rendezvous", missing, words.rendezvous(hosts, nodes, missing), [])


def _number(launcher: Launcher, option: str, default: int) -> int:
    """0 for a word such as `gpu`, so that no rank is named on a guess."""
    typed = dropwhile(lambda word: not word.startswith("--"), launcher["arguments"])
    return launcher_options.number(launcher_options.split(list(typed))[0], option, default)


def _is_at_a_rendezvous(launcher: Launcher) -> bool:
    inside = [frame["function"] for frame in launcher["stack"] if "/rendezvous/" in frame["file"]]
    return bool(inside) and "<module>" not in inside and _number(launcher, "--nnodes", 1) > 1
