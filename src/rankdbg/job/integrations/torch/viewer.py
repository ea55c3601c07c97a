"""Tensors, modules and optimizers. Never through `state_dict`, which under FSDP is a collective."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from typing import Any, ContextManager

from rankdbg.common.system import signal_errors
from rankdbg.job.integrations.torch import module_paths, sharding, tensors
from rankdbg.job.integrations.torch.device import reading
from rankdbg.job.values import parts
from rankdbg.job.values.array import Array
from rankdbg.job.values.viewers import Parameter, Viewer, is_a

_OF_THE_RANK = re.compile(
    r" at 0x[0-9a-f]+| \((GPU \d+|\w+:\d+)\)|(?<=cuda|.xpu):\d+"
)  # addresses and devices


def _settings_of(module: Any) -> str:
    """As `print(model)` shows them."""
    settings = "..."
    with signal_errors.suppress(Exception):
        settings = _OF_THE_RANK.sub("", module.extra_repr())
    return f"{type(module).__name__}({settings}){'' if module.training else ', eval'}"


class TorchViewer(Viewer):
    def is_array(self, value: object) -> bool:
        return is_a(value, "torch", "Tensor")

    def view(self, value: object) -> Array:
        with tensors.untouched():
            return tensors.TensorArray(value)

    def content(self, value: object) -> Array | None:
        array = super().content(value)
        if array is not None and type(value).__module__.partition(".")[0] != "torch":  # a subclass
            added = parts.attributes_of(value).items()
            array.companions.update((name, each) for name, each in added if not name.startswith("_"))
        return array

    def brief(self, value: Any) -> str | None:
        if not is_a(value, "torch.nn", "Module"):
            return None
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        sizes = [
            (getattr(each, "ds_numel", None) or each.numel(), each.requires_grad)
            for each in value.parameters()
            if not is_lazy(each)
        ]
        total, trainable = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
        counts = f"{total:,} parameters" + (f", {trainable:,} trainable" if trainable != total else "")
        return f"{type(value).__name__}({value.extra_repr()}) {counts}{'' if value.training else ', eval'}"

    def members(self, value: Any) -> dict[str, Any] | None:
        """What the user put in a module, without the tables of hooks."""
        if not is_a(value, "torch.nn", "Module"):
            return None
        own = vars(value)
        public = {name: each for name, each in own.items() if not name.startswith("_")}
        return {**own.get("_parameters", {}), **own.get("_buffers", {}), **own.get("_modules", {}), **public}

    def state(self, value: Any) -> dict[str, Any] | None:
        if is_a(value, "torch.nn", "Module"):
            named, modules = dict(value.named_parameters()), value.named_modules(remove_duplicate=False)
            return {
                **named,
                **dict(value.named_buffers()),
                **{f"{name}.requires_grad": each.requires_grad for name, each in named.items()},
                "named_modules()": OrderedDict((name, _settings_of(each)) for name, each in modules),
            }
        if is_a(value, "torch", "Generator"):
            return {"state": value.get_state()}
        # Wrappers such as accelerate's hold the real one.
        if is_a(value, "torch.optim", "Optimizer") and "param_groups" in vars(value):
            groups = value.param_groups
            parameters = [parameter for group in groups for parameter in group["params"]]
            return {
                "param_groups": [
                    {key: each for key, each in group.items() if key != "params"} for group in groups
                ],
                "state": {
                    index: value.state[each] for index, each in enumerate(parameters) if each in value.state
                },
            }
        return None

    def paths_in(self, model: object) -> dict[int, str | None] | None:
        return module_paths.paths_in(model) if is_a(model, "torch.nn", "Module") else None

    def parameters(self, model: Any) -> list[Parameter] | None:
        if not is_a(model, "torch.nn", "Module"):
            return None
        return [
            Parameter(name, each, each.requires_grad, sharding.own_part(each), sharding.own_gradient(each))
            for name, each in module_paths.parameters_in(model)
        ]

    def is_training(self) -> bool:
        return bool(sys.modules["torch"].is_grad_enabled())

    def slow_reprs(self) -> list[type]:
        found = [getattr(sys.modules.get("torch"), "Tensor", None)]
        for kind in found:
            found += kind.__subclasses__() if kind is not None else []
        return [kind for kind in dict.fromkeys(found) if kind is not None and "__repr__" in vars(kind)]

    def evaluating(self, source: str, is_jobs_thread: bool) -> ContextManager[bool]:
        return reading.evaluating(source, is_jobs_thread)

    def untouched(self) -> ContextManager[None]:
        return tensors.untouched()
