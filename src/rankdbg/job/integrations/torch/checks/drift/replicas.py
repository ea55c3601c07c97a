"""Which parameters and buffers other ranks ought to hold too, and which of them DDP leaves alone."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

from rankdbg.job.integrations.torch import groups, parallelism
from rankdbg.job.integrations.torch.module_paths import modules_in
from rankdbg.job.integrations.torch.parallelism import Traffic
from rankdbg.job.integrations.torch.training import Training

if TYPE_CHECKING:
    from rankdbg.common.protocol.drift import Unreduced

# Each rank keeps these of its own batches, on purpose.
_RUNNING_STATISTICS = ("running_mean", "running_var")
_PACKAGES_OF_OBSERVERS = ("torch.ao.", "torchao.")


class Replica(NamedTuple):
    parameter: weakref.ref[Any]
    name: str
    ranks: str | None  # None if nothing says. The hub then takes ranks for replicas if they begin alike
    group: int | None  # None if the optimizer does not hold it
    unreduced: Unreduced | None  # should it get a gradient
    is_in_a_model: bool = True


class BufferReplica(NamedTuple):
    module: weakref.ref[Any]  # a buffer is often replaced, and not changed in place
    attribute: str
    name: str
    ranks: str
    is_broadcast: bool


class Replicas:
    def __init__(self, training: Training, traffic: Traffic) -> None:
        self.modules_in_ddp: weakref.WeakSet[Any] = weakref.WeakSet()
        self._training = training
        self._traffic = traffic
        # For each DDP, by a parameter's id, whether it was trained when DDP was built.
        self._as_built: weakref.WeakKeyDictionary[Any, dict[int, bool]] = weakref.WeakKeyDictionary()
        self._buffers: weakref.WeakKeyDictionary[Any, list[BufferReplica]] = weakref.WeakKeyDictionary()

    def note_ddp(self, ddp: Any) -> None:
        self._as_built[ddp] = {id(each): each.requires_grad for each in ddp.module.parameters()}
        self.modules_in_ddp.update(ddp.module.modules())

    def parameters(self, optimizer: Any, of_others: set[int], is_model_parallel: bool) -> list[Replica]:
        """The optimizer's own and, if it trains a model, the models' that no other optimizer holds."""
        self._buffers.clear()
        names, of_ddp = self._training.names(), parallelism.ranks_by_ddps_parameter(self._training)
        held = {
            id(each): (each, number)
            for number, group in enumerate(optimizer.param_groups)
            for each in group["params"]
        }
        ranks = {key: parallelism.replicas_of(each, of_ddp) for key, (each, _) in held.items()}
        may_guess = not (is_model_parallel or of_ddp) and all(each is None for each in ranks.values())
        ddps_ranks = set(of_ddp.values()) - {""}
        beside_ddp = ddps_ranks.pop() if len(ddps_ranks) == 1 and not is_model_parallel else None
        trains_ddp, found = any(key in of_ddp for key in held), []
        for place, (key, (each, group)) in enumerate(held.items()):
            # What else an optimizer may hold is a rank's own: a shard of master weights, a perturbation.
            is_a_weight = trains_ddp or key in names or each.numel() == 1
            is_outside = ranks[key] is None and beside_ddp is not None and is_a_weight
            if may_guess or is_outside or _are_several(ranks[key]):
                why = "outside" if is_outside else self._why_unreduced(key, of_ddp)
                holders = beside_ddp if is_outside else ranks[key]
                name = names.get(key, f"parameter {place}")
                found.append(Replica(weakref.ref(each), name, holders, group, why, key in names))
        for key, each in self._models_parameters().items() if any(key in names for key in held) else ():
            holders = parallelism.replicas_of(each, of_ddp)
            is_shared = _are_several(holders) or (may_guess and holders is None)
            if is_shared and key not in held and key not in of_others:
                found.append(Replica(weakref.ref(each), names.get(key, ""), holders, None, None))
        return _with_unique_names(found)

    def buffers(self, model: Any) -> list[BufferReplica]:
        if model not in self._buffers:
            self._buffers[model] = list(self._find_buffers(model))
        return self._buffers[model]

    def _find_buffers(self, model: Any) -> Iterator[BufferReplica]:
        ddps = {id(each): ddp for ddp in self._training.ddps for each in ddp.module.modules()}
        # Beside a DDP, a module may well be a rank's own, as a metric is.
        without_ddp = "" if ddps else parallelism.data_parallel_ranks(self._training, self._traffic)
        for module, path in modules_in(model):
            for attribute in [each for each in module._buffers if _is_shared(module, each)]:
                name, ddp = f"{path}.{attribute}".lstrip("."), ddps.get(id(module))
                ranks = without_ddp if ddp is None else groups.group_of(ddp.process_group).peers
                if _are_several(ranks) and not (ddp is not None and name in ddp.parameters_to_ignore):
                    is_broadcast = ddp is not None and bool(ddp.broadcast_buffers)
                    yield BufferReplica(weakref.ref(module), attribute, name, ranks, is_broadcast)

    def _models_parameters(self) -> dict[int, Any]:
        models = sorted((*self._training.models, *self._training.ddps), key=lambda each: type(each).__name__)
        return {id(each): each for model in models for each in model.parameters()}

    def _why_unreduced(self, key: int, of_ddp: dict[int, str]) -> Unreduced | None:
        was_trained = [each[key] for each in self._as_built.values() if key in each]
        if key not in of_ddp or not self._as_built or any(was_trained):
            return None
        return "frozen" if was_trained else "added"


def _are_several(ranks: str | None) -> bool:
    return not (ranks or "0").isdecimal()


def _is_shared(module: Any, attribute: str) -> bool:
    """Not a cache, which is left out of checkpoints, nor a counter, nor statistics as BatchNorm's."""
    buffer = module._buffers[attribute]
    return (
        buffer is not None
        and buffer.is_floating_point()
        and not hasattr(buffer, "placements")
        and attribute not in module._non_persistent_buffers_set
        and attribute not in _RUNNING_STATISTICS
        and not type(module).__module__.startswith(_PACKAGES_OF_OBSERVERS)
    )


def _with_unique_names(replicas: list[Replica]) -> list[Replica]:
    """Two models may each have a `weight`. Of those that no optimizer orders, neither can be told apart."""
    counts = Counter(each.name for each in replicas)
    return [
        each if counts[each.name] == 1 else each._replace(name=f"{each.name} (parameter {place})")
        for place, each in enumerate(replicas)
        if counts[each.name] == 1 or each.group is not None
    ]
