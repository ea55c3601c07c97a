"""Steps that leave the weights as they were."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rankdbg.job.integrations.torch.checks.reporting import here
from rankdbg.job.integrations.torch.checks.update import gradients
from rankdbg.job.integrations.torch.checks.update.rule import STEPS_IN_A_ROW, Rule, Scene
from rankdbg.job.integrations.torch.raw import dtype_of
from rankdbg.job.integrations.torch.training import parameters_of

_STEPS_AT_RATE_ZERO = 5  # a warm-up may begin there, and a decay end there
_LEAST_SHARE_THAT_MOVES = 0.1  # of weights of 16 bits
_LEAST_ELEMENTS = 4


class _Stall(NamedTuple):
    step: int
    rate: float


class NoProgress(Rule):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        # Optimizers that have been judged. One that has worked once may slow down as the model converges.
        self._settled: set[int] = set()

    def rest(self) -> None:
        self._steps_at_zero: dict[int, int] = {}  # by round
        self._before: dict[int, Any] = {}
        self._stalls: dict[int, list[_Stall]] = {}

    @property
    def is_suspicious(self) -> bool:
        return bool(self._stalls or 0 < len(self._steps_at_zero) < _STEPS_AT_RATE_ZERO)

    def before_step(self, optimizer: Any) -> None:
        self._before = {}
        if id(optimizer) not in self._settled and not self._scene.training.is_in_backward:
            parameters = [
                each
                for group in optimizer.param_groups
                if _is_at_full_rate(group)
                for each in group["params"]
                if each.requires_grad
            ]
            self._before = {id(each): gradients.excerpt(each) for each in gradients.some_of(parameters)}

    def after_step(self, optimizer: Any) -> None:
        before, self._before = self._before, {}
        rate = max((_rate_of(group) for group in optimizer.param_groups), default=1.0)
        self._follow_the_rate(optimizer, rate)
        stalls = self._stalls.pop(id(optimizer), [])
        parameters = [each for each in parameters_of(optimizer) if id(each) in before] if before else []
        # A fused optimizer is told by the scaler to skip the step.
        is_skipped = bool(parameters) and bool(getattr(optimizer, "found_inf", False))
        share = None if is_skipped else _share_that_moved(parameters, before)
        if share is None:
            return
        is_coarse = all(each.element_size() == 2 for each in parameters)
        # Another's optimizer may carry over what is rounded off.
        is_plain = type(optimizer).__module__.startswith(("torch.optim.", "torch.distributed.optim."))
        if share > (_LEAST_SHARE_THAT_MOVES if is_coarse else 0) or (is_coarse and not is_plain):
            self._settled.add(id(optimizer))
            return
        stalls = [*(each for each in stalls if each.rate >= rate), _Stall(self._step, rate)]
        if len(stalls) < STEPS_IN_A_ROW:
            self._stalls[id(optimizer)] = stalls
        else:
            self._settled.add(id(optimizer))
            self._claim_a_stall(optimizer, stalls, dtype_of(parameters[0]) if is_coarse else "")

    def _follow_the_rate(self, optimizer: Any, rate: float) -> None:
        """Of all optimizers and groups together, since a rate of 0 is also a way to freeze some layers."""
        if rate:
            self._steps_at_zero = {}
            return
        self._steps_at_zero.setdefault(self._scene.round, self._step)
        if len(self._steps_at_zero) == _STEPS_AT_RATE_ZERO:
            since = min(self._steps_at_zero.values())
            scheduled_at = self._scene.scheduled_at.get(id(optimizer))
            story = (
                f"stepped with a learning rate of 0 in {_STEPS_AT_RATE_ZERO} steps in a row, "
                f"from step {since} on, so {self._names(optimizer)} did not change."
            )
            advice = "\nCheck the scheduler's number of steps, and how often it is stepped." * bool(
                scheduled_at
            )
            places = [scheduled_at, self._scene.built_at.get(id(optimizer)), here()]
            self._scene.claim("zero-rate", story + advice, since, places)

    def _claim_a_stall(self, optimizer: Any, stalls: list[_Stall], coarse_dtype: str) -> None:
        since, kind = stalls[0].step, type(optimizer).__name__
        what = "over 90% of the weights of " * bool(coarse_dtype) + self._names(optimizer)
        story = f"left {what} unchanged in each step from step {since} on, though they had gradients.\n"
        if coarse_dtype:
            story += (
                f"At a learning rate of {stalls[0].rate:.3g}, {kind}'s updates round away in "
                f"{coarse_dtype}. Keep the weights in float32, and use autocast."
            )
        else:
            story += f"{kind}'s updates are too small to show, or it does not write them to the parameters."
        self._scene.claim("no-change", story, since, [self._scene.built_at.get(id(optimizer)), here()])

    def _names(self, optimizer: Any) -> str:
        return self._scene.describe({id(each) for each in parameters_of(optimizer) if each.requires_grad})


def _rate_of(group: dict[str, Any]) -> float:
    """Some optimizers choose their own."""
    return 1.0 if group.get("lr") is None else float(group["lr"])


def _is_at_full_rate(group: dict[str, Any]) -> bool:
    """Not held down by a scheduler."""
    return _rate_of(group) > float(group.get("max_lr") or group.get("initial_lr") or 0) / 2


def _share_that_moved(parameters: list[Any], before: dict[int, Any]) -> float | None:
    """Of the elements that have a gradient. Each parameter counts by its size."""
    moved = total = 0.0
    elements = 0
    for each in parameters:
        old, new = gradients.read(before[id(each)]), gradients.read(gradients.excerpt(each))
        slopes = gradients.read(gradients.excerpt(each.grad))
        if not all(map(math.isfinite, slopes)):
            return None
        if old and len(old) == len(new) == len(slopes):
            changes = [was != now for was, now, slope in zip(old, new, slopes) if slope]
            elements += len(changes)
            moved += sum(changes) * each.numel() / len(old)
            total += len(changes) * each.numel() / len(old)
    return moved / total if elements >= _LEAST_ELEMENTS else None
