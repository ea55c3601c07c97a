"""Tensors of which a rank holds only a part: DTensor (and so FSDP2), FSDP, and ZeRO-3."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any
from weakref import WeakSet

from rankdbg.job.runtime.patching import Function, wrap
from rankdbg.job.values.array import Array
from rankdbg.job.values.array_children import Text
from rankdbg.job.values.viewers import TensorPart

_ZERO_3_GRADIENTS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"

_fsdp_handles: WeakSet[Any] = WeakSet()


def track_fsdp(flat_param: ModuleType) -> None:
    """Only FSDP's handle knows the full shapes of its parameters, and they do not point to it."""

    def init(original: Function, handle: Any, *args: Any, **kwargs: Any) -> None:
        original(handle, *args, **kwargs)
        _fsdp_handles.add(handle)

    wrap(flat_param.FlatParamHandle, "__init__", init)


def fsdp_handles() -> list[Any]:
    return list(_fsdp_handles)


def fsdp2_groups(module: Any) -> list[Any]:
    """The groups of parameters that `fully_shard` has made for this very module."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))


def local_part(tensor: Any, array: Array) -> Any:
    """What this rank holds of `tensor`. Tells `array` the full shape, and that its data is local."""
    if hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements"):
        local = tensor._local_tensor
        array.remarks.append(f"({', '.join(map(repr, tensor.placements))})")
        array.facts["placements"] = [repr(placement) for placement in tensor.placements]
        array.facts["mesh"] = (
            f"shape {list(tensor.device_mesh.shape)}, at {tensor.device_mesh.get_coordinate()}"
        )
        array.is_shard = not all(placement.is_replicate() for placement in tensor.placements)
    elif getattr(tensor, "ds_tensor", None) is not None and tensor.numel() != tensor.ds_numel:
        local, array.shape, array.is_shard = tensor.ds_tensor, tuple(tensor.ds_shape), True
        array.remarks.append("(ZeRO-3)")
        if tensor.requires_grad and tensor.grad is None:
            array.facts["grad"] = Text("None, since ZeRO-3 keeps it in shards. `params` shows its norm")
    elif (shape := _fsdp_shape(tensor)) not in (None, array.shape):
        local, array.shape, array.is_shard = tensor, shape or (), True
        array.remarks.append("(FSDP)")
    else:
        return tensor
    array.remarks.append(f"local {'shard' if array.is_shard else 'copy'} {list(local.shape)}")
    return local


def own_part(tensor: Any) -> TensorPart | str:
    if hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements"):
        return _of_a_dtensor(tensor)
    if getattr(tensor, "ds_tensor", None) is not None:
        return _of_zero_3(tensor, tensor.ds_tensor)
    handle = _fsdp_handle(tensor)
    if handle is not None and handle.uses_sharded_strategy and _fsdp_shape(tensor) != tuple(tensor.shape):
        return TensorPart(tensor, handle.rank, handle.world_size)
    return TensorPart(tensor)


def own_gradient(parameter: Any) -> TensorPart | str | None:
    """ZeRO takes it from the parameter as soon as it is reduced."""
    gradient = parameter.grad
    if gradient is not None:
        part = own_part(parameter if _fsdp_handle(parameter) else gradient)
        return (
            part._replace(tensor=gradient)
            if _fsdp_handle(parameter) and isinstance(part, TensorPart)
            else part
        )
    if (shards := getattr(getattr(parameter, "_z3_optimizer", None), _ZERO_3_GRADIENTS, None)) is not None:
        return _of_zero_3(parameter, shards[parameter.ds_id]) if parameter.ds_id in shards else None
    return "held by ZeRO" if hasattr(parameter, "_hp_mapping") else None


def _of_a_dtensor(tensor: Any) -> TensorPart | str:
    mesh, place, places = tensor.device_mesh, 0, 1
    for placement, size, at in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or ()):
        if placement.is_partial():
            return "not yet reduced"
        if not placement.is_replicate():
            place, places = place * size + at, places * size
    return TensorPart(tensor._local_tensor, place, places)


def _of_zero_3(parameter: Any, shard: Any) -> TensorPart:
    """Without the last shard's padding."""
    distributed, group = sys.modules["torch.distributed"], parameter.ds_process_group
    rank = distributed.get_rank(group)
    length = max(parameter.ds_numel - rank * shard.numel(), 0)
    return TensorPart(shard.detach()[:length], rank, distributed.get_world_size(group))


def _fsdp_handle(tensor: Any) -> Any:
    if not (getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False)):
        return None
    for handle in list(_fsdp_handles):
        if any(each is tensor for each in (handle.flat_param, *(handle.flat_param._params or ()))):
            return handle
    return None


def _fsdp_shape(tensor: Any) -> tuple[int, ...] | None:
    if getattr(tensor, "_is_flat_param", False):
        return tuple(tensor._unpadded_unsharded_size)
    flat = getattr(_fsdp_handle(tensor), "flat_param", None)
    shapes = zip(flat._params, flat._shapes) if flat is not None else ()
    return next((tuple(shape) for each, shape in shapes if each is tensor), None)
