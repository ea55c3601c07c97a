"""Follows the training loop, and traces the steps that the user has chosen."""

from __future__ import annotations

import re
import sys
from types import ModuleType
from typing import Any, Callable

from rankdbg.common.domain import ranksets
from rankdbg.common.protocol.messages import Tracing
from rankdbg.common.system.faults import faults
from rankdbg.job.collectives import gate
from rankdbg.job.integrations.torch import clipping, dispatch, dynamo
from rankdbg.job.integrations.torch.checks.reporting import Reporter, here
from rankdbg.job.integrations.torch.raw import dtype_of
from rankdbg.job.integrations.torch.steps import counter
from rankdbg.job.integrations.torch.trace import projections
from rankdbg.job.integrations.torch.trace.forward import ForwardRecorder
from rankdbg.job.integrations.torch.trace.models import Owners
from rankdbg.job.integrations.torch.trace.outbox import Outbox
from rankdbg.job.integrations.torch.trace.step import Step
from rankdbg.job.integrations.torch.training import Listener, Training, nodes_behind
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function

_FEATURE = "Tracing the training"
_KINKS = re.compile(
    r"Relu|Threshold|Hard|Max|Min|Abs|Clamp|L1Loss|Topk|Sort|CompiledFunction|CheckpointFunction"
)


class Tracer(Listener):
    def __init__(self, training: Training, reporter: Reporter, wanted: Callable[[], Tracing | None]) -> None:
        self._training = training
        self._reporter = reporter
        self._wanted = wanted
        self._outbox = Outbox(reporter)
        self._owners = Owners()
        self._forward = ForwardRecorder()
        self._number = -1
        self._step: Step | None = None
        self._told: set[str] | None = None
        self._has_kinks: bool | None = None
        self._backwards_of_a_step = 1
        self._clips = self._has_failed = False
        when_imported("torch", _FEATURE, self._on_torch)
        clipping.follow(training)

    def _on_torch(self, torch: ModuleType) -> None:
        torch.nn.modules.module.register_module_module_registration_hook(self._owners.on_registration)
        dynamo.never_compile(Owners.on_registration.__code__)
        dynamo.compile_only_callees(Tracer._call_module.__code__)

    def _is_watched(self) -> bool:
        wanted = self._wanted()
        return bool(wanted and wanted["is_compared"] and self._reporter.can_wait)

    def _follow_the_count(self) -> Step | None:
        """The step that is being traced, until its gradients are sent."""
        if (number := self._training.step) != self._number:
            if (ending := self._ending_step) is not None:
                ending.end()
            last, wanted = self._step, self._wanted()
            self._number, self._step = number, None
            if wanted is not None and not self._has_failed and number in ranksets.parse(wanted["steps"]):
                if self._told is not None:
                    self._told = last.told if last and last.has_ended and last.number == number - 1 else set()
                self._outbox.begin_step(number)
                self._step = Step(self._outbox, self._owners, self._is_watched, self._told)
                self._told = self._step.told
            elif last is not None:
                projections.forget()
            self._forward.begin_step(self._step)
            self._training.around_modules = self._call_module if self._step else None
        return self._open_step

    @property
    def _open_step(self) -> Step | None:
        step = self._step
        return None if step is None or step.has_sent_gradients or self._has_failed else step

    @property
    def _ending_step(self) -> Step | None:
        """Its gradients are sent, and its update is not."""
        step = self._step
        return step if step is not None and step.has_sent_gradients and not step.has_ended else None

    def _call_module(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = output = None
        try:
            # A pass after the gradients, as LBFGS makes, is a part of the update.
            if self._open_step is not None and not gate.is_guarded():
                call = self._forward.enter(module, args, kwargs)
        except Exception as error:
            self._fail(error)
        try:
            output = original(module, *args, **kwargs)
            return output
        finally:
            try:
                if call is not None and not self._has_failed:
                    self._forward.leave(call, module, args, kwargs, output)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._has_failed, self._training.around_modules = True, None
        faults.report(_FEATURE, error)

    def before_model(self, module: Any, inputs: tuple[Any, ...]) -> None:
        self._follow_the_count()

    def before_collective(self, call: dispatch.Call) -> None:
        if (
            call.name == "recv"
            and not self._training.backwards
            and not (self._step and self._step.models.names)
        ):
            self._forward.is_fed_by_a_peer = True
        if (step := self._open_step) is not None:
            self._forward.forget_values()
            if "reduce" in call.name and call.telling_tensors[0].is_floating_point():
                step.dtypes.add(dtype_of(call.telling_tensors[0]))

    def before_backward(self, losses: list[Any]) -> None:
        if (step := self._follow_the_count()) is None:
            return
        self._forward.end_pass()
        if not step.models.names:  # all of the model has run in a compiled function
            for model in self._owners.models():
                step.take_in(model, only_if_trained=True)
            step.has_drawn = any(map(_drops_out, step.models.modules.values()))
        if self._has_kinks is None:
            self._has_kinks = _has_kinks(losses)
        if self._training.has_a_scaler:
            step.skips = step.skips or 0
        step.before_backward(losses)

    def after_backward(self) -> None:
        if (step := self._step_with_a_model()) is None:
            return
        is_zeros = any(each.startswith("ZeRO") for each in step.models.wrappers)
        if not counter.has_an_optimizer:
            step.send_gradients(bool(self._has_kinks), are_given_now=True)
        elif step.backwards >= self._backwards_of_a_step and not (self._clips or is_zeros):
            step.note_gradients(is_final=False)

    def before_clipping(self, owner: Any, limit: Any) -> None:
        step = self._step_with_a_model()
        if step is not None and not step.is_final and not counter.is_in_an_engine:
            step.clipped_at = here()
            step.note_gradients(is_final=True)

    def before_update(self, optimizer: Any) -> None:
        if self._step is None or self._step.has_ended or counter.is_in_an_engine:
            return
        self._step.note_optimizer(optimizer)  # also a second one, as a GAN has
        if (step := self._step_with_a_model()) is not None and counter.is_ended_by(optimizer):
            self._clips, self._backwards_of_a_step = step.is_final, step.backwards
            step.send_gradients(bool(self._has_kinks), are_given_now=True)

    def after_scaled_step(self) -> None:
        if (step := self._step_with_a_model()) is not None and step.number == self._training.step:
            self._forward.end_pass()
            step.note_a_skip()

    def after_step(self, optimizer: Any) -> None:
        if self._step_with_a_model() is not None and counter.is_ended_by(optimizer):
            self.before_update(optimizer)  # it has run backward itself, with no closure
        if (step := self._ending_step) is not None and step.has_stepped_all and not counter.is_in_an_engine:
            step.end()

    def before_engines_step(self, engine: Any) -> None:
        """It unscales and clips inside its step, so what it gives to its optimizer is not seen."""
        if (step := self._step_with_a_model()) is None:
            return
        wrapper = engine.optimizer
        groups = next(filter(None, (vars(wrapper).get(f"{each}_groups") for each in ("bit16", "bf16"))), ())
        if hasattr(wrapper, "sub_group_to_group_id"):
            groups = [[] for _ in wrapper.optimizer.param_groups]
            for at, members in enumerate(wrapper.fp16_groups):
                groups[wrapper.sub_group_to_group_id[at]] += members
        step.note_optimizer(engine.basic_optimizer, groups)
        step.note_gradients(is_final=True, scale=wrapper.loss_scale if engine.fp16_enabled() else 1.0)
        step.send_gradients(bool(self._has_kinks), are_given_now=False)

    def after_engines_step(self, engine: Any) -> None:
        if (step := self._ending_step) is not None:
            step.end()

    def _step_with_a_model(self) -> Step | None:
        step = self._open_step
        return step if step is not None and step.models.names else None


def _drops_out(module: Any) -> bool:
    is_dropout = isinstance(module, sys.modules["torch"].nn.modules.dropout._DropoutNd)
    return bool(is_dropout and module.training and module.p)


def _has_kinks(losses: list[Any]) -> bool:
    """Also where the graph cannot be seen."""
    names = {each.name() for each in nodes_behind(losses)}
    return not names or any(map(_KINKS.search, names))
