"""Each module's path in its model, as the user wrote it: without the parts that wrappers add."""

from __future__ import annotations

from typing import Any, Iterator

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
# These names are a wrapper's only in a class of one of the packages.
_WRAPPED_IN = {
    "module": ("torch", "deepspeed", "accelerate", "megatron"),
    "base_model": ("peft",),
    "model": ("peft",),
}


def paths_in(model: Any) -> dict[int, str | None]:
    return {id(module): None if _wrapped_by(module) else path for module, path in modules_in(model)}


def modules_in(model: Any) -> Iterator[tuple[Any, str]]:
    seen, waiting = set(), [(model, "")]
    while waiting:
        module, path = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield module, path
            wrapped = _wrapped_by(module)
            for name, child in reversed(_children_of(module).items()):
                waiting.append((child, path if name in wrapped else f"{path}.{name}".lstrip(".")))


def parameters_in(model: Any) -> list[tuple[str, Any]]:
    """In the order of `named_parameters`, and as there, a tied one has only its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for module, path in modules_in(model):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is not None:
                found.setdefault(id(parameter), (f"{path}.{name}".lstrip("."), parameter))
    return list(found.values())


def _children_of(module: Any) -> dict[str, Any]:
    return dict(vars(module).get("_modules", {}))


def _wrapped_by(module: Any) -> list[str]:
    package = type(module).__module__.partition(".")[0]
    return [name for name in _children_of(module) if name in _WRAPPED or package in _WRAPPED_IN.get(name, ())]
