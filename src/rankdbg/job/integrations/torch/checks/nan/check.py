"""Finds the first NaN or Inf, and has it traced to where it was born.

A healthy step pays for a few sums: of the loss, of what is about to be reduced or sent, and of the gradients.
The recorder's notes are read once one of those sums is not finite. On a device, the sums stay there until the
optimizer's step, which so costs the only sync.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Callable, NamedTuple

from rankdbg.common.protocol.messages import Place
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.integrations.torch import dispatch
from rankdbg.job.integrations.torch.checks import flaws
from rankdbg.job.integrations.torch.checks.nan.origins import Origin, Origins
from rankdbg.job.integrations.torch.checks.nan.recorder import Recorder
from rankdbg.job.integrations.torch.checks.nan.trail import Trail, address_of
from rankdbg.job.integrations.torch.checks.reporting import Reporter, here
from rankdbg.job.integrations.torch.raw import dtype_name
from rankdbg.job.integrations.torch.steps import counter
from rankdbg.job.integrations.torch.training import Listener, Training, parameters_of, tensors_in

_MAX_RECEIVED = 4096
_MAX_PASSES_BETWEEN_SYNCS = 64
_AFTER_ALL_OTHERS = 1 << 48  # for the claim of a rank that was handed its NaN


class _Moment(NamedTuple):
    """When some tensors were looked at. On a device, the job has gone on before we learn of a flaw."""

    trail: Trail
    last_call: object
    addresses: list[int]
    step: int
    calls: int
    place: Place | None
    backward_called_at: Place | None
    is_in_backward: bool


class NanCheck(Listener):
    def __init__(self, training: Training, reporter: Reporter) -> None:
        self._training = training
        self._reporter = reporter
        self._questions = flaws.Questions()
        self._recorder = Recorder(training)
        self._passes_since_sync = 0
        self._received: list[weakref.ref[Any]] = []
        self._is_infected = self._has_reduced = False
        self._postponed: Callable[[], None] | None = None
        self._backward_called_at: Place | None = None
        self._has_checked_gradients = False
        self._is_loop_the_users: bool | None = None

    @property
    def _is_on(self) -> bool:
        return "nan" in self._reporter.wanted

    def before_model(self, module: Any, inputs: tuple[Any, ...]) -> None:
        if self._is_on:
            self._look_at_received()
            self._recorder.trail.keeps_devices_tensors = self._reporter.has_client
            self._recorder.begin_a_model(module, inputs)
        else:
            self._recorder.end()

    def before_backward(self, losses: list[Any]) -> None:
        self._recorder.operations.switch(False)
        if self._is_on:
            self._look_at_received()
            self._backward_called_at = here()
            if flaws.may_have_a_flaw(flaws.floats_in(losses)):
                self._questions.ask(losses, partial(self._on_a_flawed_loss, self._now(losses)))

    def after_backward(self) -> None:
        self._recorder.end_a_pass()
        self._passes_since_sync += 1
        if not counter.has_an_optimizer or self._passes_since_sync >= _MAX_PASSES_BETWEEN_SYNCS:
            self._sync([])

    def before_collective(self, call: dispatch.Call) -> None:
        if not self._is_on:
            return
        if call.name == "recv":
            self._received = [*self._received[-_MAX_RECEIVED:], *map(weakref.ref, call.received)]
        elif (call.name == "send" or "reduce" in call.name) and (sent := flaws.floats_in(call.sent)):
            is_in_backward = self._training.is_in_backward
            self._has_checked_gradients = is_in_backward and bool(self._training.ddps)
            if flaws.may_have_a_flaw(sent) and (call.name == "send" or call.reduces_by("SUM", "AVG")):
                self._has_reduced |= call.name != "send"
                moment = self._now([] if is_in_backward else sent)
                self._questions.ask(sent, partial(self._on_flawed_traffic, moment, call.name, sent[0].dtype))

    def _look_at_received(self) -> None:
        """A later stage of a pipeline has made fewer calls, so its NaN would seem to be the first."""

        def on_flaw(flaw: str) -> None:
            self._is_infected |= flaw == "NaN"

        if self._received:
            self._questions.ask([each() for each in self._received], on_flaw)
            self._received = []

    def before_step(self, optimizer: Any) -> None:
        self._recorder.operations.switch(False)
        if self._is_loop_the_users is None:  # a framework makes both calls under one line of the user's
            self._is_loop_the_users = self._backward_called_at not in (None, here())

    def before_update(self, optimizer: Any) -> None:
        # A scaler would not have let the step happen, unless a fused optimizer is to skip it.
        is_scaled = getattr(optimizer, "found_inf", None) is not None
        self._sync([] if self._has_checked_gradients or is_scaled else parameters_of(optimizer))
        self._has_checked_gradients = False

    def after_step(self, optimizer: Any) -> None:
        if self._is_loop_the_users and self._is_on:  # so what it does to the next batch is followed too
            self._recorder.operations.switch(True)

    def after_scaled_step(self) -> None:
        self._sync([])

    def _sync(self, parameters: list[Any]) -> None:
        def on_flaw(flaw: str) -> None:
            # All that this rank gave to the reductions was finite, so another is to blame.
            self._is_infected |= self._has_reduced and flaws.is_on_a_device(parameters)
            moment = self._now([])
            shown = self._origins(moment).in_a_gradient(parameters, moment.backward_called_at)
            self._report(moment, self._with_its_birth(shown or Origin(flaw, "a gradient", [])))

        if self._is_on and self._postponed is not None:
            self._postponed()
        elif self._is_on:
            self._questions.answer([each.grad for each in parameters], on_flaw)
        self._recorder.births.forget()
        self._passes_since_sync, self._is_infected, self._has_reduced = 0, False, False

    def _now(self, tensors: list[Any]) -> _Moment:
        training, trail, called_at = self._training, self._recorder.trail, self._backward_called_at
        return _Moment(
            trail,
            trail.last_call,
            [address_of(each) for each in tensors_in(tensors)] if tensors and trail.calls else [],
            training.step,
            oplog.calls,
            called_at if training.is_in_backward else here(),
            called_at,
            training.is_in_backward,
        )

    def _origins(self, moment: _Moment) -> Origins:
        return Origins(self._training, moment.trail, moment.last_call)

    def _on_a_flawed_loss(self, moment: _Moment, flaw: str) -> None:
        if self._is_undecided and (flaw == "NaN" or not self._training.has_a_scaler):
            in_the_loss = Origin(flaw, "the loss, though its modules' outputs are finite", [])
            self._report(moment, self._origins(moment).in_forward(moment.addresses, in_the_loss))

    def _on_flawed_traffic(self, moment: _Moment, op: str, dtype: object, flaw: str) -> None:
        self._has_checked_gradients = False
        if not self._is_undecided or (op == "send" and flaw != "NaN"):
            return
        origins = self._origins(moment)
        is_born_in_backward = moment.is_in_backward and bool(self._recorder.births.suspects())
        may_be_an_overflow = self._training.has_a_scaler or dtype_name(dtype) == "float16"
        if not is_born_in_backward and (origin := origins.in_forward(moment.addresses)):
            self._report(moment, origin)
        elif not may_be_an_overflow:
            parameters = [parameter for model in self._training.models for parameter in model.parameters()]
            where = f"the {'gradients' if moment.is_in_backward else 'tensor'} that it gives to {op}"
            shown = origins.in_a_gradient(parameters, moment.backward_called_at) or Origin(flaw, where, [])
            origin = self._with_its_birth(shown)
            self._report(moment, origin if origin.maker else origins.in_forward(moment.addresses, shown))

    def _with_its_birth(self, shown: Origin) -> Origin:
        suspects = self._recorder.births.suspects()
        if not suspects:
            return shown
        trail = suspects[0].trail
        return Origins(self._training, trail, trail.last_call).in_backward(shown, suspects)

    @property
    def _is_undecided(self) -> bool:
        return self._is_on and self._postponed is None

    def _report(self, moment: _Moment, origin: Origin | None) -> None:
        def claim(origin: Origin) -> None:
            self._reporter.wanted = [each for each in self._reporter.wanted if each != "nan"]
            maker = f": {origin.maker}" if origin.maker else ""
            self._reporter.claim(
                "nan",
                f"got the first {origin.flaw} in {origin.where}, at step {moment.step}{maker}.",
                moment.step,
                [*origin.places, moment.place],
                moment.calls + _AFTER_ALL_OTHERS * (self._postponed is not None),
                details=origin.details,
                names={} if origin.values is None else {"NAN": origin.values},
                has_spread=self._questions.are_put_off,
            )
            self._postponed = None

        if origin is not None and self._is_undecided:
            if self._is_infected:
                # To the next sync, by when the rank to blame has ended the check.
                self._postponed = partial(claim, origin)
            else:
                claim(origin)
