"""The moments of a step that only this check needs."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any, Callable

from rankdbg.common.system.faults import guard
from rankdbg.job.integrations.torch import clipping, dynamo
from rankdbg.job.integrations.torch.checks.update.rule import FEATURE
from rankdbg.job.integrations.torch.training import Training
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function, wrap

OnOptimizer = Callable[[Any], None]


def install(training: Training, on_optimizer: OnOptimizer, on_scheduler: OnOptimizer) -> None:
    def on_torch(torch: ModuleType) -> None:
        wrap(torch.optim.Optimizer, "__init__", partial(_build_optimizer, on_optimizer))
        wrap(torch.optim.lr_scheduler.LRScheduler, "__init__", partial(_build_scheduler, on_scheduler))
        wrap(torch.optim.Optimizer, "zero_grad", clear)
        wrap(torch.nn.Module, "zero_grad", clear)
        wrap(torch.amp.GradScaler, "step", scaled_step)

    def tell(moment: str, *arguments: Any) -> None:
        if not dynamo.is_compiling():
            training.tell(moment, *arguments)

    def clear(original: Function, owner: Any, *args: Any, **kwargs: Any) -> Any:
        tell("before_clearing", owner)
        return original(owner, *args, **kwargs)

    def scaled_step(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        tell("before_scaled_step", scaler, args[0] if args else kwargs.get("optimizer"))
        return original(scaler, *args, **kwargs)

    when_imported("torch", FEATURE, on_torch)
    clipping.follow(training)


def _build_optimizer(
    then: OnOptimizer, original: Function, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    with guard(FEATURE):
        then(optimizer)


def _build_scheduler(
    then: OnOptimizer, original: Function, scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    original(scheduler, *args, **kwargs)
    with guard(FEATURE):
        then(scheduler.optimizer)
