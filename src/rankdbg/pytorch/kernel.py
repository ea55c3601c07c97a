"""Logs collectives at torch's dispatcher, where those of DDP, FSDP and DTensor pass too."""

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any, Callable

from rankdbg.pytorch import dynamo, gate, groups
from rankdbg.pytorch.oplog import Op, oplog
from rankdbg.pytorch.patience import LIFTED, can_lift, retry_after_pauses
from rankdbg.runtime.notes import notes
from rankdbg.runtime.patching import Function, wrap

# The dispatcher's name for each op, and the name that users know it by.
_OPS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "allgather_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "_allgather_base_": "all_gather_into_tensor",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
# Gloo's work for these never says that it is complete until somebody waits for it.
_SILENT_ON_GLOO = ("send", "recv", "reduce_scatter")
_ALIKE_ON_ALL_RANKS = ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter_tensor")
_MAX_SHAPES = 4

_libraries: list[object] = []  # a kernel is unregistered when its library is collected


def install() -> None:
    torch = sys.modules["torch"]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def register(namespace: str, name: str, handler: Function) -> None:
        overload = getattr(getattr(torch.ops, namespace), name).default

        def kernel(keys: Any, *args: Any) -> Any:
            return handler(lambda *given: overload.redispatch(keys & below, *given), args)

        library = torch.library.Library(namespace, "IMPL")
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        _libraries.append(library)
        dynamo.never_compile(kernel.__code__)

    for name, public_name in _OPS.items():
        if hasattr(torch.ops.c10d, name):
            register("c10d", name, _Collective(public_name, getattr(torch.ops.c10d, name).default._schema))
    if hasattr(torch.ops._c10d_functional, "wait_tensor"):
        register("_c10d_functional", "wait_tensor", _wait_tensor)

    work = torch._C._distributed_c10d.Work
    wrap(work, "wait", _wait)
    dynamo.never_trace(work.wait)


def guard_graph_capture(graphs: Any) -> None:
    """Asking CUDA about an event, from any thread, spoils a graph that is being captured."""

    def begin(original: Function, *args: Any, **kwargs: Any) -> Any:
        oplog.may_poll = False
        return original(*args, **kwargs)

    def end(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            oplog.may_poll = True

    wrap(graphs.CUDAGraph, "capture_begin", begin)
    wrap(graphs.CUDAGraph, "capture_end", end)


class _Collective:
    """Runs one kind of op, and logs each call."""

    def __init__(self, name: str, schema: Any) -> None:
        c10d = sys.modules["torch"]._C._distributed_c10d
        self._unbox_group = c10d.ProcessGroup.unbox
        self._unbox_work = c10d.Work.unbox
        self._name = name
        self._index = {argument.name: index for index, argument in enumerate(schema.arguments)}

    def __call__(self, run: Function, given: tuple[Any, ...]) -> Any:
        args = list(given)
        if gate.is_guarded():
            self._ask_first(args)
        try:
            begun = self._begin(args)
        except Exception as error:
            notes.fault(f"Logging {self._name}", error)
            begun, args = None, list(given)
        if begun is None:
            return run(*args)
        op, group, device = begun
        # Some calls block right here: monitored_barrier, and NCCL's first on a group.
        with oplog.blocked_in(op):
            result = run(*args)
        try:
            self._launched(op, group, device, result)
        except Exception as error:
            notes.fault(f"Following {self._name}", error)
        return result

    def _inputs(self, args: list[Any]) -> list[Any]:
        """Empty for a call that communicates nothing."""
        tensors = _tensors_in(args[self._index["process_group"] - 1]) or _tensors_in(args[0])
        return [] if not tensors or tensors[0].is_meta else tensors

    def _peer(self, args: list[Any], group: groups.Group) -> int | None:
        at = self._index.get("dst", self._index.get("src"))
        return None if at is None else group.ranks[args[at]]

    def _ask_first(self, args: list[Any]) -> None:
        if tensors := self._inputs(args):
            group = groups.group_of(self._unbox_group(args[self._index["process_group"]]))
            peer = self._peer(args, group)
            signature = [args[self._index["root_rank"]]] if "root_rank" in self._index else []
            if self._name.startswith(_ALIKE_ON_ALL_RANKS):
                signature += [(tensor.shape, tensor.dtype) for tensor in tensors]
            gate.check_call(self._name, group.peers if peer is None else str(peer), group.key, str(signature))

    def _begin(self, args: list[Any]) -> tuple[Op, groups.Group, Any] | None:
        tensors = self._inputs(args)
        if not tensors:
            return None
        process_group = self._unbox_group(args[self._index["process_group"]])
        group = groups.group_of(process_group)
        op = self._describe(args, group, groups.timeouts.get(process_group))
        if "barrier" not in self._name:
            op.shapes = [tensor.shape for tensor in tensors[:_MAX_SHAPES]]
            op.dtype = tensors[0].dtype
        oplog.recent.append(op)
        return op, group, tensors[0].device

    def _describe(self, args: list[Any], group: groups.Group, timeouts: groups.Timeouts | None) -> Op:
        if self._name not in ("send", "recv"):
            timeout = self._lift_own_timeout(args) or timeouts.collective if timeouts else None
            seq = oplog.count(group.key)
            return Op(self._name, timeout, group=group.label, peers=group.peers, key=group.key, seq=seq)

        timeout = timeouts.point_to_point if timeouts else None
        peer = self._peer(args, group)
        if peer is None:
            oplog.calls += 1
            return Op(self._name, timeout, group=group.label, peers=group.peers)
        route = f"{group.own_rank}>{peer}" if self._name == "send" else f"{peer}>{group.own_rank}"
        seq = oplog.count(f"{group.key} {self._name} {route}")
        answer = f"{group.key} {'recv' if self._name == 'send' else 'send'} {route}"
        return Op(self._name, timeout, group=group.label, peers=str(peer), key=answer, seq=seq)

    def _lift_own_timeout(self, args: list[Any]) -> float | None:
        """Take over a timeout that was given to this one call, as by `barrier(timeout=...)`."""
        at = self._index.get("timeout", len(args))
        if at >= len(args) or args[at] <= 0:
            return None
        seconds: float = args[at] / 1000
        args[at] = max(args[at], LIFTED // timedelta(milliseconds=1))
        return seconds

    def _launched(self, op: Op, group: groups.Group, device: Any, result: Any) -> None:
        if result is None or self._name == "monitored_barrier":
            oplog.finish(op)
            return
        work = self._unbox_work(result[-1] if isinstance(result, tuple) else result)
        on_device = device.type != "cpu" and group.backend not in ("gloo", "mpi", "fake")
        is_complete: Callable[[], bool] | None = None
        if work is None:
            if not on_device or not oplog.may_poll:
                oplog.finish(op)
                return
            # A synchronous NCCL op has no work: it runs on the caller's stream.
            work = getattr(sys.modules["torch"], device.type).Event()
            work.record()
            is_complete = work.query
        elif on_device:
            is_complete = work.is_completed if oplog.may_poll else None
        elif group.backend not in ("mpi", "fake") and not self._name.startswith(_SILENT_ON_GLOO):
            is_complete = work.is_completed
        op.on_device = on_device
        oplog.launched(op, work, is_complete)


def _tensors_in(argument: Any) -> list[Any]:
    while isinstance(argument, list) and argument and isinstance(argument[0], list):
        argument = argument[0]
    return argument if isinstance(argument, list) else [argument]


def _wait(original: Function, work: Any, timeout: timedelta = timedelta(0)) -> Any:
    op = oplog.op_of(work) or Op("wait", groups.longest_timeout())
    if gate.is_guarded() and not (op.is_complete and op.is_complete()):
        gate.check_call(gate.WAIT)
    with oplog.blocked_in(op):
        if not can_lift(timeout):
            result = original(work, timeout)
        elif op.is_complete is not None and not op.on_device:
            result = retry_after_pauses(timeout, lambda left: original(work, left))
        else:
            op.timeout = timeout.total_seconds()
            result = original(work, LIFTED)
    # On a device, wait() only orders the streams: the op itself may be far from done.
    if not (op.on_device and op.is_complete):
        oplog.finish(op)
    return result


def _wait_tensor(run: Function, args: tuple[Any, ...]) -> Any:
    """Functional collectives wait in C++, and do not say for which op."""
    if gate.is_guarded():
        gate.check_call(gate.WAIT)
    op = oplog.last_unwaited
    try:
        if op is None or op.finished:
            return run(*args)
        with oplog.blocked_in(op, for_sure=False):
            return run(*args)
    finally:
        oplog.let_go()
