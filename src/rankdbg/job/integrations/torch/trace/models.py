"""Finds the models of a step, and names their modules and parameters as the user wrote them."""

from __future__ import annotations

from itertools import chain, count
from typing import Any, Iterator
from weakref import WeakKeyDictionary, ref

from rankdbg.job.integrations.torch import dynamo, sharding
from rankdbg.job.integrations.torch.module_paths import modules_in
from rankdbg.job.integrations.torch.trace.blocks import Parameter

_WRAPPERS = {
    "DistributedDataParallel": "DDP",
    "FullyShardedDataParallel": "FSDP",
    "OptimizedModule": "torch.compile",
}


class Owners:
    """Lightning never calls the whole model, only its parts. Those do not know what they belong to."""

    def __init__(self) -> None:
        self._owners: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()
        self.prefixes: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # for `Models`

    def on_registration(self, owner: Any, name: str, module: Any) -> None:
        if not dynamo.is_compiling() and module is not None and self._owner_of(module) is None:
            self._owners[module] = ref(owner)

    def model_of(self, module: Any) -> Any:
        seen = {id(module)}
        while (owner := self._owner_of(module)) is not None and id(owner) not in seen:
            module = owner
            seen.add(id(module))
        return module

    def models(self) -> list[Any]:
        return list({id(model): model for model in map(self.model_of, list(self._owners))}.values())

    def _owner_of(self, module: Any) -> Any:
        owner = self._owners.get(module)
        return owner and owner()


class Models:
    """The first that the job calls has no prefix. Each further one goes by its class."""

    def __init__(self, prefixes: WeakKeyDictionary[Any, str]) -> None:
        """`prefixes` lasts from step to step, since each may call its models in another order."""
        self._prefixes = prefixes
        self.buffers: dict[str, Parameter] = {}
        self.names: dict[int, str] = {}  # of the modules
        self.modules: dict[str, Any] = {}  # the innermost of each name, and so no wrapper
        self.parameters: dict[str, Parameter] = {}
        self.ties: dict[str, str] = {}
        self.wrappers: set[str] = set()
        self._first_names: dict[tuple[int, int | None], str] = {}
        self._held: list[Any] = []  # so that their ids stay theirs

    def add(self, model: Any) -> None:
        modules = list(modules_in(model))
        prefix = self._prefix_for([module for module, path in modules if not path][-1])
        for module, path in modules:
            name = _joined(prefix, path)
            if self.names.setdefault(id(module), name) == name:
                self.modules[name] = module
                self._held.append(module)
            if wrapper := _WRAPPERS.get(type(module).__name__):
                self.wrappers.add(wrapper)
            elif hasattr(type(module), "zero_optimization_stage"):
                self.wrappers.add(f"ZeRO-{int(module.zero_optimization_stage())}")
        sharded = dict(self._of_fsdp2(module for module, _ in modules))
        for module, _ in modules:
            for name, tensor in vars(module).get("_parameters", {}).items():
                if tensor is not None and not hasattr(tensor, "_fsdp_flattened") and name != "_flat_param":
                    self._name(module, name, Parameter(sharded.get((id(module), name), tensor)))
            for name, tensor in vars(module).get("_buffers", {}).items():
                if (
                    tensor is not None
                    and name not in module._non_persistent_buffers_set
                    and tensor.is_floating_point()
                ):
                    self.buffers[_joined(self.names[id(module)], name)] = Parameter(tensor)
        for flat in (handle.flat_param for handle in sharding.fsdp_handles()):
            places = {(id(each.module), each.param_name): at for at, each in enumerate(flat._param_infos)}
            for at, each in enumerate(flat._param_infos):
                self._name(each.module, each.param_name, Parameter(flat, at))
            for each in flat._shared_param_infos:
                at = places[id(each.prim_module), each.prim_param_name]
                self._name(each.module, each.param_name, Parameter(flat, at))

    def _prefix_for(self, model: Any) -> str:
        if model not in self._prefixes:
            taken, kind = set(self._prefixes.values()), type(model).__name__
            names = chain(["", kind], (f"{kind}#{number}" for number in count(2)))
            self._prefixes[model] = next(each for each in names if each not in taken)
        return self._prefixes[model]

    def _name(self, module: Any, attribute: str, parameter: Parameter) -> None:
        if id(module) in self.names:
            name = _joined(self.names[id(module)], attribute)
            first = self._first_names.setdefault((id(parameter.tensor), parameter.flat_index), name)
            if first == name:
                self.parameters[name] = parameter
            else:
                self.ties[name] = first
            if hasattr(parameter.tensor, "placements") and "FSDP2" not in self.wrappers:
                self.wrappers.add("DTensor")

    def _of_fsdp2(self, modules: Iterator[Any]) -> Iterator[tuple[tuple[int, str], Any]]:
        """After a forward, a module may still hold the gathered weight in place of its shard."""
        for group in chain.from_iterable(map(sharding.fsdp2_groups, modules)):
            self.wrappers.add("FSDP2")
            for each in group.fsdp_params:
                info = each._module_info
                owners = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names])
                yield from (((id(owner), name), each.sharded_param) for owner, name in owners)


def is_trained(model: Any) -> bool:
    """As a dataset's transform is not."""
    return any(each.requires_grad for each in model.parameters())


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
