"""Takes up the process groups of a rank that has run without us.

Each rank is entered at another moment, so counts from there would not match. They come from torch instead.
A call that torch has not counted is shown as a wait for nobody in particular.
"""

from __future__ import annotations

import json
import sys
import time
from types import ModuleType
from typing import Any, Callable

from rankdbg.common.domain.collectives import TRANSFERS
from rankdbg.common.protocol.messages import Wait
from rankdbg.job.agent.host import Host
from rankdbg.job.collectives.oplog import Op, oplog
from rankdbg.job.integrations.torch import groups, kernel
from rankdbg.job.integrations.torch.device import nccl
from rankdbg.job.integrations.torch.retry import LIFTED
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.frames import user_place, walk
from rankdbg.job.runtime.live_frames import AnyFrame
from rankdbg.job.runtime.notes import notes

_FEATURE = "Counting collectives from the attach on"
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_BLOCKING = (
    "all_", "barrier", "broadcast", "gather", "monitored_barrier", "recv", "reduce", "scatter", "send",
)  # fmt: skip
_SENDS_ON_GLOO = (*TRANSFERS, "monitored_barrier")
_PLAIN = ("all_reduce", "broadcast", "reduce")
_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Byte": "uint8", "Bool": "bool",
}  # fmt: skip

Entry = Any  # of torch's Flight Recorder


def install(host: Host, c10d: ModuleType, watch_collectives: Callable[[], None]) -> None:
    counts = _Counts(c10d, lambda: host.state.settings is not None)
    kernel.align = counts.align
    watch_collectives()
    host.add_wait_probe(_UncountedWaits())
    host.on_role(_FEATURE, counts.begin)
    host.on_tick(_FEATURE, counts.refresh)


class _Counts:
    def __init__(self, c10d: ModuleType, is_attached: Callable[[], bool]) -> None:
        self._c10d, self._is_attached = c10d, is_attached
        self._excess: dict[str, int] = {}  # gloo's own count has the transfers too
        self._looked_at: dict[str, tuple[int, int | None]] = {}  # gloo's own count, and the right one
        self._adopted: list[_EarlierCall] = []
        self._has_begun = False

    def begin(self) -> None:
        if self._is_attached():
            self._excess.clear()
            oplog.progress.clear()
            self.refresh()
            if not self._has_begun:
                self._has_begun = True
                self._adopt_calls_under_way()
                self._lift_timeouts()
            for each in self._adopted:
                each.warn_of_its_timeout()

    def refresh(self) -> None:
        for process_group in self._groups() if self._is_attached() else ():
            key, count = groups.group_of(process_group).key, self._count_of(process_group)
            if count is not None:
                oplog.progress[key] = max(count, oplog.progress.get(key, 0))

    def align(self, op: Op, process_group: Any) -> None:
        """Just before a call is counted."""
        key, is_a_transfer = groups.group_of(process_group).key, op.wait["op"] in _SENDS_ON_GLOO
        if is_a_transfer:
            self._excess.pop(key, None)
        is_counted = self._is_attached() and op.counter == key and not is_a_transfer
        if is_counted and (count := self._count_of(process_group)) is not None:
            oplog.progress[key] = count
        else:
            op.counter = op.wait["key"] = ""

    def _groups(self) -> list[Any]:
        return [
            each
            for each in list(self._c10d._world.pg_map)
            if groups.group_of(each).backend not in ("mpi", "fake")
        ]

    def _count_of(self, process_group: Any) -> int | None:
        group = groups.group_of(process_group)
        try:
            own: int = process_group._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            return None
        if group.is_nccl or not own:
            return own
        if group.key in self._excess:
            return own - self._excess[group.key]
        if self._looked_at.get(group.key, (-1,))[0] != own:
            entries = _entries()
            last = next((each for each in reversed(entries) if _is_of(each, process_group)), None)
            is_whole = bool(entries) and entries[0]["record_id"] == 0
            self._looked_at[group.key] = own, last["collective_seq_id"] if last else 0 if is_whole else None
            if last is not None and last["op_id"] == own:
                self._excess[group.key] = own - last["collective_seq_id"]
        return self._looked_at[group.key][1]

    def _adopt_calls_under_way(self) -> None:
        ours = {(each.wait["key"], each.wait["seq"]) for each in list(oplog.recent)}
        for entry in (each for each in _entries() if not (each["retired"] or each["is_p2p"])):
            for group in (groups.group_of(each) for each in self._groups() if _is_of(entry, each)):
                if (group.key, entry["collective_seq_id"]) not in ours:
                    self._adopted.append(call := _EarlierCall(entry, group))
                    oplog.launched(call, call, call.is_retired)
                    oplog.recent.extend([call] * call.is_comparable)

    def _lift_timeouts(self) -> None:
        for process_group in self._groups() if clock.lifts_timeouts else ():
            group = groups.group_of(process_group)
            if process_group in groups.timeouts or (group.is_nccl and nccl.keeps_own_timeouts()):
                continue
            seconds = process_group._get_backend(
                process_group._device_types[0]
            ).options._timeout.total_seconds()
            self._c10d._set_pg_timeout(LIFTED, process_group)
            groups.keep_timeout(process_group, seconds)
            if not group.is_nccl:
                notes.say_once(f"While a rank waits in gloo's send or recv, a pause may last {seconds:g} s.")


class _EarlierCall(Op):
    """It began before we came."""

    def __init__(self, entry: Entry, group: groups.Group) -> None:
        name = entry["profiling_name"].rpartition(":")[2].replace("all_reduce_barrier", "barrier")
        super().__init__(name, None, group.label, group.peers, group.key)
        self.wait["seq"] = entry["collective_seq_id"]
        top = threads.copy_of_top_frame(threads.rank_ident())
        self.wait["called_at"] = user_place(top)
        # Torch records some calls under the name of another, as gloo does a reduce_scatter.
        is_disguised = any("scatter" in each.f_code.co_name for each in walk(top))
        self.dtype = _DTYPES.get(next(iter(entry["input_dtypes"]), ""))
        self.is_comparable = name == "barrier" or (name in _PLAIN and bool(self.dtype) and not is_disguised)
        self.shapes, self.dtype = ([], None) if name == "barrier" else (entry["input_sizes"], self.dtype)
        self._entry, self._status, self._is_retired = entry, b"", False

    def as_wait(self) -> Wait:
        return self.wait.copy()

    def is_retired(self) -> bool:
        if (status := b"".join(_dumps(with_entries=False))) != self._status:
            waiting = {
                (each["record_id"], each["time_created_ns"]) for each in _entries() if not each["retired"]
            }
            self._status = status
            self._is_retired = (self._entry["record_id"], self._entry["time_created_ns"]) not in waiting
        return self._is_retired

    def warn_of_its_timeout(self) -> None:
        end = self._entry["time_created_ns"] / 1e9 + self._entry["timeout_ms"] / 1e3
        moment = time.strftime("%H:%M:%S", time.localtime(end))
        if not self.is_retired():
            notes.deliver(
                f"A wait in {self.wait['op']} began before the attach, so its timeout cannot be lifted. "
                f"Unless it ends by {moment}, the job fails, also in a pause."
            )


class _UncountedWaits:
    """For a call that began before we came, and that torch has not recorded."""

    def wait_at(self, frame: AnyFrame) -> Wait | None:
        name = frame.f_code.co_name
        if not (frame.f_code.co_filename.endswith("/distributed_c10d.py") and name.startswith(_BLOCKING)):
            return None
        place = user_place(frame)
        return {"op": name, "group": "", "peers": "", "key": "", "seq": 0, "called_at": place, "place": place}

    def guard(self, source: str) -> None:
        """The kernel sees all new calls."""


def _dumps(with_entries: bool) -> list[bytes]:
    native = sys.modules["torch"]._C._distributed_c10d
    return [getattr(native, name)(with_entries) for name in _DUMPS if hasattr(native, name)]


def _entries() -> list[Entry]:
    return [entry for each in _dumps(with_entries=True) for entry in json.loads(each).get("entries", ())]


def _is_of(entry: Entry, process_group: Any) -> bool:
    return bool(entry["process_group"][0] == process_group.group_name and not entry["is_p2p"])
