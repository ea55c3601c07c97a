"""A torchrun or accelerate that waits for nodes, and so has started no rank."""

from __future__ import annotations

from itertools import dropwhile
from typing import NamedTuple

from rankdbg.analysis.findings import Results, finding
from rankdbg.analysis.snapshot_index import SnapshotIndex
from rankdbg.analysis.wording import hangs as words
from rankdbg.common.domain.launcher_options import number, split
from rankdbg.common.formats.snapshots import Launcher


class _Layout(NamedTuple):
    """What a launcher's command line says."""

    launcher: str
    nodes: int
    per_node: int  # 0 if it is not known, so that no rank is named on a guess
    node: int


def missing_nodes(index: SnapshotIndex) -> Results:
    launchers = list(filter(_is_at_a_rendezvous, index.snapshot["launchers"]))
    if not launchers:
        return
    layouts = list(map(_layout_of, launchers))
    name, nodes, per_node, _ = layouts[0]
    present = {each.node for each in layouts}
    is_static = len(present) == len(launchers) and not any(
        "c10d" in word for word in launchers[0]["arguments"]
    )
    can_tell = is_static and nodes > len(launchers) and all(each.per_node for each in layouts)
    missing = (
        [rank for rank in range(nodes * per_node) if rank // per_node not in present] if can_tell else []
    )
    hosts = [each["host"] for each in launchers]
    yield finding("hang", "rendezvous", missing, words.rendezvous(name, hosts, nodes, missing), [])


def _layout_of(launcher: Launcher) -> _Layout:
    options, _ = split(list(dropwhile(lambda word: not word.startswith("--"), launcher["arguments"])))
    if machines := number(options, "--num_machines"):
        # What is not typed comes from accelerate's config file, which we do not see.
        node = number(options, "--machine_rank", -1)
        per_node = number(options, "--num_processes") // machines if node >= 0 else 0
        return _Layout("accelerate", machines, per_node, node)
    nodes, per_node = number(options, "--nnodes", 1), number(options, "--nproc_per_node", 1)
    return _Layout("torchrun", nodes, per_node, number(options, "--node_rank"))


def _is_at_a_rendezvous(launcher: Launcher) -> bool:
    inside = [frame["function"] for frame in launcher["stack"] if "/rendezvous/" in frame["file"]]
    return bool(inside) and "<module>" not in inside and _layout_of(launcher).nodes > 1
