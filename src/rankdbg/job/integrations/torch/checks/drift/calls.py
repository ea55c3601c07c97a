"""Counts the calls after which replicas differ, unless all ranks make them alike."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rankdbg.common.system.faults import faults
from rankdbg.job.integrations.torch import dynamo
from rankdbg.job.integrations.torch.checks.reporting import here
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function, wrap

if TYPE_CHECKING:
    from rankdbg.common.protocol.drift import CallKind, Calls

_FEATURE = "Finding the cause of drift"


class CallLog:
    def __init__(self) -> None:
        self.calls: dict[CallKind, Calls] = {}
        when_imported("torch", _FEATURE, self._on_torch)

    def note(self, kind: CallKind) -> None:
        count = self.calls[kind]["count"] if kind in self.calls else 0
        self.calls[kind] = {"count": count + 1, "place": here()}

    def _on_torch(self, torch: ModuleType) -> None:
        schedulers = torch.optim.lr_scheduler
        targets: list[tuple[Any, str, CallKind]] = [
            (schedulers.LRScheduler, "step", "schedule"),
            (schedulers.ReduceLROnPlateau, "step", "schedule"),
            (schedulers.CosineAnnealingWarmRestarts, "step", "schedule"),
            (torch.optim.Optimizer, "load_state_dict", "load-optimizer"),
            (torch.optim.Optimizer, "add_param_group", "add-group"),
            (torch.nn.Module, "load_state_dict", "load-model"),
            (torch.nn.Module, "requires_grad_", "thaw"),
        ]
        for owner, name, kind in targets:
            wrap(owner, name, partial(self._on_call, kind), optional=True)

    def _on_call(self, kind: CallKind, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not dynamo.is_compiling():
            try:
                if _counts(kind, args, kwargs):
                    self.note(kind)
            except Exception as error:
                faults.report(_FEATURE, error)
        return original(*args, **kwargs)


def _counts(kind: CallKind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if kind == "thaw":
        return bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    return kind != "add-group" or bool(args[0].param_groups)  # an optimizer adds its first itself
