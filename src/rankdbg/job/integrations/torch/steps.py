"""Counts training steps. One ends when the optimizer has stepped."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Callable

from rankdbg.common.protocol.history import STEP
from rankdbg.common.system.faults import guard
from rankdbg.job.collectives import gate
from rankdbg.job.collectives.history import history
from rankdbg.job.integrations.torch import dynamo
from rankdbg.job.runtime.frames import walk
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function, wrap

_FEATURE = "Counting training steps"
_MOST_ACCUMULATED = 128


class _Closure:
    """Stands in for the one that an optimizer is given."""

    def __init__(self, closure: Function, then: Callable[[], None]) -> None:
        self.__wrapped__, self._then = closure, then

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        if not dynamo.is_compiling():
            self._then()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _tell_nobody(moment: str, stepper: Any) -> None: ...


class StepCounter:
    def __init__(self) -> None:
        self.tell: Callable[[str, Any], None] = _tell_nobody  # as `Training.tell`
        # Each hears the number of the step that begins. Where no optimizer steps, each backward ends one.
        self.at_boundaries: list[Callable[[int], None]] = []
        self.has_an_optimizer = False
        self.is_in_an_engine = False  # ZeRO steps its optimizer once for each group of parameters
        self._backwards: int | None = 0  # None once an optimizer has stepped
        self._on_count: Callable[[int], None] = lambda step: None
        self._counts: dict[int, int] = {}  # for each optimizer
        self._awaiting_gradients: set[int] = set()  # optimizers whose step has begun

    @property
    def step(self) -> int:
        return max(self._counts.values(), default=0)

    def is_ended_by(self, optimizer: object) -> bool:
        """Of several optimizers, the first to step ends a step."""
        return self._counts.get(id(optimizer), 0) == self.step

    def install(self, on_count: Callable[[int], None]) -> None:
        self._on_count = on_count
        when_imported("torch.optim.optimizer", _FEATURE, self._follow_optimizers)
        when_imported(
            "deepspeed.runtime.engine",
            _FEATURE,
            lambda module: wrap(module.DeepSpeedEngine, "_take_model_step", self._engines_step),
        )

    def _follow_optimizers(self, optimizers: ModuleType) -> None:
        if hasattr(optimizers, "register_optimizer_step_pre_hook"):  # since torch 2
            optimizers.register_optimizer_step_pre_hook(self._before)
            optimizers.register_optimizer_step_post_hook(self._after)
            wrap(optimizers.Optimizer, "__init__", self._on_new_optimizer)
            self._on_count(0)

    def _on_new_optimizer(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """One that is built midway, as for a second phase, goes on from the present step."""
        original(optimizer, *args, **kwargs)
        self.has_an_optimizer = True
        if not dynamo.is_compiling():
            self._counts[id(optimizer)] = self.step

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Returns the step's new arguments, if any. A closure may run backward, as Lightning's does."""
        if dynamo.is_compiling() or self.tell is _tell_nobody or not _is_outermost(sys._getframe(1)):
            return None
        self.tell("before_step", optimizer)
        self._awaiting_gradients.add(id(optimizer))
        then = partial(self._before_update, optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _Closure(kwargs["closure"], then)}
        if isinstance(args[-1], (FunctionType, MethodType, partial)):  # not any callable, such as a model
            return (*args[:-1], _Closure(args[-1], then)), kwargs
        then()
        return None

    def _before_update(self, optimizer: Any) -> None:
        if id(optimizer) in self._awaiting_gradients:
            self._awaiting_gradients.discard(id(optimizer))
            self.tell("before_update", optimizer)

    def _after(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not dynamo.is_compiling() and _is_outermost(sys._getframe(1)):
            self._before_update(optimizer)  # if it has never called its closure
            self.tell("after_step", optimizer)
            if not self.is_in_an_engine:
                self._count(optimizer)

    def _engines_step(self, original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        self.tell("before_engines_step", engine)
        self.is_in_an_engine = True
        try:
            result = original(engine, *args, **kwargs)
        finally:
            self.is_in_an_engine = False
        self.tell("after_engines_step", engine)
        self._count(engine)
        return result

    def _count(self, stepper: object) -> None:
        if not gate.is_guarded():  # what the user types is not the job's
            self._counts[id(stepper)] = self._counts.get(id(stepper), 0) + 1
            with guard(_FEATURE):
                history.mark(STEP)
                history.begin_step(self.step)
                self._on_count(self.step)
            self._backwards = None
            self._tell_of_a_boundary(self.step)

    def end_backward(self) -> None:
        if self._backwards is not None:
            self._backwards += 1
            if not self._counts or self._backwards > _MOST_ACCUMULATED:  # or its step is compiled
                self._tell_of_a_boundary(self._backwards)

    def _tell_of_a_boundary(self, step: int) -> None:
        for listener in self.at_boundaries:
            with guard(_FEATURE):
                listener(step)


def _is_outermost(step: FrameType) -> bool:
    """ZeroRedundancyOptimizer steps another inside its own step."""
    return all(each.f_code is not step.f_code for each in walk(step.f_back))


counter = StepCounter()
