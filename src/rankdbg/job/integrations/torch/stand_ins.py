"""Values for a rank with no peers: as if each had sent what this one did, or else zeros."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, Callable

from rankdbg.job.integrations.torch import dispatch, fake_world, groups
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Call, Function, wrap

_FEATURE = "Standing in for peers"
_LARGEST_LIKELY_VALUE = 1e12


def answer(call: dispatch.Call) -> Any:
    name, process_group = call.name, call.process_group
    size, place = process_group.size(), process_group.rank()
    outputs, inputs = [each.data for each in call.received], [each.data.clone() for each in call.sent]
    if name == "broadcast":
        for output in filter(lambda each: each.is_floating_point(), outputs):
            # It holds this rank's own value, or else whatever was in that memory.
            output.masked_fill_(~(output.float().abs() < _LARGEST_LIKELY_VALUE), 0)
    elif not inputs:
        for output in outputs:
            output.zero_()
    elif name not in ("all_reduce", "reduce"):
        if name in ("scatter", "reduce_scatter"):
            inputs = inputs[place::size]
        elif name == "reduce_scatter_tensor":
            inputs = [each.reshape(size, -1)[place] for each in inputs]
        for number, output in enumerate(outputs):
            _tile(inputs[number % len(inputs)], output)
    if call.reduces_by("SUM"):
        for output in outputs:
            _multiply(output, size)
    return fake_world.finished(call, call.get("src", (place + 1) % size))


def _tile(source: Any, output: Any) -> None:
    if source.numel():
        output.copy_(
            source.flatten().repeat(-(-output.numel() // source.numel()))[: output.numel()].view(output.shape)
        )
    else:
        output.zero_()


def _multiply(tensor: Any, factor: int) -> None:
    torch = sys.modules["torch"]
    if tensor.is_floating_point() and not tensor.is_sparse:
        limit = torch.finfo(tensor.dtype).max
        tensor.copy_(torch.where(tensor.isfinite(), (tensor * factor).clamp(-limit, limit), tensor))
    elif tensor.dtype != torch.bool:
        tensor.mul_(factor)


def install(on_missing_key: Callable[[str], None]) -> None:
    """For what zeros cannot stand in for."""

    def keep_own_objects(original: Function, *args: Any, **kwargs: Any) -> Any:
        return 0 if groups.world.is_fake else original(*args, **kwargs)

    def scatter_objects(original: Function, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, args, kwargs)
        if not groups.world.is_fake:
            return call.run()
        offered, place = (
            call.get("scatter_object_input_list"),
            sys.modules["torch.distributed"].get_rank(call.get("group")),
        )
        call.get("scatter_object_output_list")[0] = offered[place % len(offered)] if offered else None
        return None

    def get(original: Function, store: Any, key: str) -> Any:
        if groups.world.is_fake and not store.check([key]):
            on_missing_key(key)
            return b"0"
        return original(store, key)

    def wait(original: Function, *args: Any) -> Any:
        return None if groups.world.is_fake else original(*args)

    def on_c10d(c10d: ModuleType) -> None:
        for name in ("broadcast_object_list", "recv_object_list"):
            wrap(c10d, name, keep_own_objects, optional=True)
        wrap(c10d, "scatter_object_list", scatter_objects)
        store = sys.modules["torch"]._C._distributed_c10d.Store
        wrap(store, "get", get)
        wrap(store, "wait", wait)

    def mesh_scatter(original: Function, *args: Any, **kwargs: Any) -> Any:
        """Every rank has the whole tensor here, so this one can take its true shard."""
        call = Call(original, args, kwargs)
        result, output = call.run(), call.get("output")
        if groups.world.is_fake and not output.is_meta:
            output.data.copy_(
                call.get("scatter_list")[call.get("mesh").get_local_rank(call.get("mesh_dim") or 0)]
            )
        return result

    when_imported("torch.distributed.distributed_c10d", _FEATURE, on_c10d)
    for package in ("tensor", "_tensor"):
        when_imported(
            f"torch.distributed.{package}._collective_utils",
            _FEATURE,
            lambda module: wrap(module, "mesh_scatter", mesh_scatter, optional=True),
        )
