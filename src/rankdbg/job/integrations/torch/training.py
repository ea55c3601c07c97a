"""Tells listeners of the moments of a training step. It adds nothing to the step itself."""

from __future__ import annotations

import sys
import threading
from functools import partial
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, Mapping
from weakref import WeakSet

from rankdbg.common.system.faults import faults
from rankdbg.job.collectives import gate
from rankdbg.job.integrations.torch import dispatch, dynamo
from rankdbg.job.integrations.torch.device.base import graphs_in_capture
from rankdbg.job.integrations.torch.steps import counter
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.notes import notes
from rankdbg.job.runtime.patching import Function, wrap

_FEATURE = "Checking the training"
_OTHERS_SCALERS = ("apex.amp.scaler", "megatron.core.optimizer.grad_scaler")


class Listener:
    def before_model(self, module: Any, inputs: tuple[Any, ...]) -> None:
        """A module that no other has called, in a pass that may be trained on."""

    def before_backward(self, losses: list[Any]) -> None: ...

    def after_backward(self) -> None: ...

    def before_collective(self, call: dispatch.Call) -> None: ...

    def before_step(self, optimizer: Any) -> None:
        """Backward may have yet to run, in the optimizer's closure."""

    def before_update(self, optimizer: Any) -> None:
        """Once in each step, when its gradients are there: after the first call of any closure."""

    def after_step(self, optimizer: Any) -> None: ...

    def before_engines_step(self, engine: Any) -> None:
        """DeepSpeed's, inside which its optimizer steps any number of times."""

    def after_engines_step(self, engine: Any) -> None: ...

    def after_scaled_step(self) -> None:
        """Also where the scaler has skipped the step."""

    # The moments below are hooked only for listeners that need them.

    def before_scaled_step(self, scaler: Any, optimizer: Any) -> None: ...

    def before_clearing(self, owner: Any) -> None:
        """`zero_grad` of an optimizer or a module."""

    def before_clipping(self, owner: Any, limit: Any) -> None:
        """Of a parameter, of several, or of a module."""


class _Depths(threading.local):
    modules = 0


class Training:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        # Hears of each module's call inside a pass that may be trained on, also under `no_grad`.
        self.on_call: Callable[[Any], None] | None = None
        # Makes each module's call, given torch's function for that, the module, its arguments and keywords,
        # and whether it may be trained on. It must be quick.
        self.run_module: Callable[[Function, Any, Any, Any, bool], Any] | None = None
        # Stands between that and torch's function, which it gets in front of the call's own arguments.
        self.around_modules: Function | None = None
        self.models: WeakSet[Any] = WeakSet()
        self.ddps: WeakSet[Any] = WeakSet()
        self.has_a_scaler = False
        self.is_in_backward = False
        self.backwards = 0
        self._depths = _Depths()

    @property
    def step(self) -> int:
        """From 0. With no optimizer, each backward pass counts as one."""
        return counter.step if counter.has_an_optimizer else self.backwards

    def tell(self, moment: str, *arguments: Any) -> None:
        if graphs_in_capture:  # a check would spoil the capture, and no Python runs in a replay
            notes.say_once("--check does not see the parts of a step that run in a CUDA graph.")
        elif not gate.is_guarded():  # what the user types is not the job's
            for listener in list(self.listeners):
                try:
                    getattr(listener, moment)(*arguments)
                except Exception as error:
                    self.listeners.remove(listener)
                    faults.report(type(listener).__name__, error)

    def install(self) -> None:
        when_imported("torch", _FEATURE, self._on_torch)
        when_imported(
            "deepspeed.runtime.fp16.loss_scaler",
            _FEATURE,
            lambda module: wrap(module.DynamicLossScaler, "__init__", self._on_scaler),
        )
        for name in _OTHERS_SCALERS:
            when_imported(name, _FEATURE, lambda _: setattr(self, "has_a_scaler", True))

    def _on_torch(self, torch: ModuleType) -> None:
        dynamo.never_trace(Training.tell)  # a compiled function may call backward
        counter.tell = self.tell
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", self._on_ddp)
        wrap(torch.amp.GradScaler, "__init__", self._on_scaler)
        wrap(torch.amp.GradScaler, "update", self._on_scaler_update)
        wrap(torch.autograd, "backward", self._backward)
        self._follow_modules(torch)
        dispatch.install()
        dispatch.add(self._on_collective, dispatch.CHECKING)

    def _follow_modules(self, torch: ModuleType) -> None:
        original, depths = torch.nn.Module._call_impl, self._depths
        is_compiling, is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
        is_under_dynamo = dynamo.frame_callback()

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.is_in_backward or graphs_in_capture or is_under_dynamo():
                return original(module, *args, **kwargs)
            if self.on_call is not None and (depths.modules or is_grad_enabled()):
                self.on_call(module)
            if not is_grad_enabled():
                inner = partial(self.around_modules, original) if self.around_modules else original
                if self.run_module is None:
                    return inner(module, *args, **kwargs)
                return self.run_module(inner, module, args, kwargs, False)
            if not depths.modules:
                self.models.add(module)
                self.tell("before_model", module, (*args, *kwargs.values()))
            depths.modules += 1
            try:
                run = self.run_module
                inner = partial(self.around_modules, original) if self.around_modules else original
                return run(inner, module, args, kwargs, True) if run else inner(module, *args, **kwargs)
            finally:
                depths.modules -= 1

        dynamo.compile_only_callees(call.__code__)  # else it would compile models that it leaves alone
        torch.nn.Module._call_impl = call

    def _on_ddp(self, original: Function, ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        self.ddps.add(ddp)

    def _on_scaler(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        self.has_a_scaler |= bool(getattr(scaler, "_enabled", True))

    def _on_scaler_update(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.tell("after_scaled_step")
        return original(*args, **kwargs)

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_backward:  # activation checkpointing
            return original(*args, **kwargs)
        self.tell("before_backward", list(tensors_in(args[0] if args else kwargs.get("tensors"))))
        self.is_in_backward = True
        try:
            return original(*args, **kwargs)
        finally:
            self.is_in_backward = False
            self.tell("after_backward")
            self.backwards += 1

    def _on_collective(self, call: dispatch.Call) -> Any:
        if call.telling_tensors:
            self.tell("before_collective", call)
        return call.proceed()

    def names(self, of_modules: bool = False) -> dict[int, str]:
        """Of the parameters, by their ids. The largest model has the last word."""
        models = [
            getattr(model, "module", model) if model in self.ddps else model
            for model in (*self.models, *self.ddps)
        ]
        listings = [
            list(model.named_modules() if of_modules else model.named_parameters()) for model in models
        ]
        return {id(each): name for listing in sorted(listings, key=len) for name, each in listing}


def plain_tensor(value: Any) -> Any:
    """Of a DTensor, its local part. None for any other subclass: asking it may wait, or communicate."""
    torch = sys.modules["torch"]
    plain = (torch.Tensor, torch.nn.Parameter)
    if type(value) not in plain:
        value = getattr(value, "_local_tensor", None) if isinstance(value, torch.Tensor) else None
    is_plain = type(value) in plain and value.layout is torch.strided
    return value if is_plain and not (value.is_meta or value.is_nested) else None


def tensors_in(value: Any, depth: int = 2) -> Iterator[Any]:
    if (tensor := plain_tensor(value)) is not None:
        yield tensor
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value[:64]:
            yield from tensors_in(each, depth - 1)


def nodes_behind(tensors: Iterable[Any]) -> Iterator[Any]:
    """Those of autograd's graph that a backward pass from these would run."""
    waiting, seen = [each.grad_fn for each in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [each for each, _ in node.next_functions]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
