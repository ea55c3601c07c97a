"""Which ranks hold the same parameter, and which ought to see different data."""

from __future__ import annotations

from typing import Any

from rankdbg.common.domain import ranksets
from rankdbg.job.integrations.torch import dispatch, groups, sharding
from rankdbg.job.integrations.torch.training import Listener, Training

_ELEMENTS_OF_A_METRIC = 4


class Traffic(Listener):
    """For a job that does its own parallelism, its collectives are all that there is to go by."""

    def __init__(self, training: Training) -> None:
        self.is_model_parallel = False
        self.reductions = 0  # that may be of gradients
        self.reducing_ranks = ""
        self._training = training
        self._is_in_forward = False

    def before_model(self, module: Any, inputs: tuple[Any, ...]) -> None:
        self._is_in_forward = True

    def before_backward(self, losses: list[Any]) -> None:
        self._is_in_forward = False

    def before_collective(self, call: dispatch.Call) -> None:
        is_in_backward = self._training.is_in_backward
        is_early = self._is_in_forward or not (self._training.backwards or is_in_backward)
        if call.name in ("send", "recv") or (is_early and call.name != "broadcast" and not _is_metric(call)):
            self.is_model_parallel = True
        elif "reduce" in call.name and not is_early and (is_in_backward or _elements(call) > 1):
            self.reductions += 1
            self.reducing_ranks = call.group.peers


def _elements(call: dispatch.Call) -> int:
    return sum(tensor.numel() for tensor in call.telling_tensors)


def _is_metric(call: dispatch.Call) -> bool:
    return not call.telling_tensors[0].is_floating_point() or _elements(call) <= _ELEMENTS_OF_A_METRIC


def replicas_of(parameter: Any, ddp_ranks: dict[int, str]) -> str | None:
    """The ranks that must hold the same as this one. Empty for none, and None if nothing says."""
    if hasattr(parameter, "placements"):
        mesh, places = parameter.device_mesh, parameter.device_mesh.get_coordinate() or ()
        index = tuple(
            slice(None) if kind.is_replicate() else place for kind, place in zip(parameter.placements, places)
        )
        return ranksets.spell(mesh.mesh[index].flatten().tolist()) if places else ""
    is_a_shard = any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))
    return (
        ""
        if is_a_shard or getattr(parameter, "tensor_model_parallel", False)
        else ddp_ranks.get(id(parameter))
    )


def ranks_by_ddps_parameter(training: Training) -> dict[int, str]:
    return {
        id(parameter): "" if name in ddp.parameters_to_ignore else groups.group_of(ddp.process_group).peers
        for ddp in training.ddps
        for name, parameter in ddp.module.named_parameters()
    }


def data_parallel_ranks(training: Training, traffic: Traffic) -> str:
    """Those that this one averages its gradients with. Empty if that cannot be told."""
    for ddp in training.ddps:
        return groups.group_of(ddp.process_group).peers
    for module in (each for model in training.models for each in model.modules()):
        kind = type(module).__name__
        if kind == "FullyShardedDataParallel":
            return groups.group_of(module.process_group).peers
        if kind == "DeepSpeedEngine":
            return groups.group_of(module.data_parallel_group).peers
        for group in sharding.fsdp2_groups(module):
            return ranksets.spell(group.mesh_info.mesh.mesh.flatten().tolist())
    is_sharded = any(hasattr(each, "placements") for model in training.models for each in model.parameters())
    return "" if is_sharded or traffic.is_model_parallel else traffic.reducing_ranks
