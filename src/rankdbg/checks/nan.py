"""Finds the first NaN or Inf, and traces it to where it was born.

A healthy step pays for a few sums: of the loss, of what is about to be reduced or sent, and of the gradients.
The modules' outputs are only noted, and are looked at once one of those sums is not finite.
"""

from __future__ import annotations

import math
import sys
from collections import deque
from typing import Any

from rankdbg.checks.reporting import Reporter, here
from rankdbg.pytorch import dispatch
from rankdbg.pytorch.oplog import oplog
from rankdbg.pytorch.training import Listener, Training, parameters_of, tensors_in
from rankdbg.runtime.frames import is_user, real_path
from rankdbg.wire.messages import Place

_MAX_NOTES = 4096
_ELEMENTS_WORTH_KEEPING = 1 << 13  # a larger tensor is summed at once, so that its memory can be freed
_INPUT, _BETWEEN, _OUTPUT = range(3)


class NanCheck(Listener):
    def __init__(self, training: Training, reporter: Reporter) -> None:
        self._training = training
        self._reporter = reporter
        self._trail: deque[tuple[int, Any, Any, int, Any, int, Place | None]] = deque(maxlen=_MAX_NOTES)
        self._model_called_at: Place | None = None
        self._backward_called_at: Place | None = None
        self._last_noted = 0
        training.on_entering, training.on_leaving = self._on_entering, self._on_leaving

    @property
    def _is_on(self) -> bool:
        if "nan" not in self._reporter.wanted:
            self._training.on_entering = self._training.on_leaving = None
            self._trail.clear()
        return self._training.on_leaving is not None

    def before_model(self, module: Any, inputs: tuple[Any, ...]) -> None:
        if self._is_on:
            self._model_called_at = here()
            for tensor in tensors_in(inputs):
                self._note(_BETWEEN if tensor.grad_fn else _INPUT, module, tensor, 1)

    def _on_entering(self, module: Any, args: tuple[Any, ...]) -> None:
        if args and id(args[0]) != self._last_noted:
            self._note(_BETWEEN, module, args[0], 4)

    def _on_leaving(self, module: Any, output: Any) -> None:
        self._note(_OUTPUT, module, output, 4)

    def _note(self, role: int, module: Any, value: Any, caller_depth: int) -> None:
        try:
            if type(value) is not sys.modules["torch"].Tensor:
                value = next((each for each in tensors_in(value) if each.is_floating_point()), None)
            if value is not None and value.is_floating_point():
                self._last_noted, kept, caller = id(value), value.detach(), sys._getframe(caller_depth)
                kept = kept if kept.numel() <= _ELEMENTS_WORTH_KEEPING else _total(kept)
                self._trail.append(
                    (role, module, kept, kept._version, caller.f_code, caller.f_lineno, self._model_called_at)
                )
        except Exception:
            pass  # an odd tensor goes unnoted, and a later one is blamed

    def before_backward(self, losses: list[Any]) -> None:
        if self._is_on:
            self._backward_called_at = here()
            flaw = _flaw_in(losses)
            if flaw == "NaN" or (flaw and not self._training.has_a_scaler):
                self._report(
                    self._origin() or (f"{flaw} in the loss, though its modules' outputs are finite", [])
                )

    def after_backward(self) -> None:
        self._trail.clear()

    def before_collective(self, call: dispatch.Call) -> None:
        is_a_sum = "reduce" in call.name and call.get("reduce_op").op() in (0, 1)  # SUM, AVG
        if not (self._is_on and (is_a_sum or call.name == "send")):
            return
        flaw = _flaw_in(call.sent)
        if not flaw or (call.name == "send" and flaw != "NaN"):
            return
        origin = self._origin()
        if origin or not self._may_be_an_overflow(call.sent):
            what = "gradients" if self._training.is_in_backward else "tensor"
            self._report(
                origin
                or self._in_a_gradient(self._all_parameters())
                or (f"{flaw} in the {what} that it gives to {call.name}", [])
            )

    def before_step(self, optimizer: Any) -> None:
        # A scaler would not have let the step happen, unless a fused optimizer is to skip it.
        parameters = parameters_of(optimizer)
        if (
            self._is_on
            and getattr(optimizer, "found_inf", None) is None
            and _flaw_in([each.grad for each in parameters])
        ):
            self._report(self._in_a_gradient(parameters) or ("NaN in a gradient", []))

    def _may_be_an_overflow(self, tensors: list[Any]) -> bool:
        return self._training.has_a_scaler or "float16" in str(tensors[0].dtype).replace("bfloat", "")

    def _all_parameters(self) -> list[Any]:
        return [parameter for model in self._training.models for parameter in model.parameters()]

    def _in_a_gradient(self, parameters: list[Any]) -> tuple[str, list[Place | None]] | None:
        names = self._training.names()
        # The last in the model is the first that backward reaches.
        for parameter in reversed(parameters):
            if flaw := _flaw_in([parameter.grad]):
                return f"{flaw} in the gradient of {names.get(id(parameter), 'a parameter')}", [
                    self._backward_called_at
                ]
        return None

    def _origin(self) -> tuple[str, list[Place | None]] | None:
        for role, module, tensor, version, code, line, model_called_at in list(self._trail):
            flaw = _flaw_in([tensor]) if tensor._version == version else ""
            if flaw in ("", "-Inf"):  # as in an attention mask
                continue
            name = self._training.names(of_modules=True).get(id(module))
            kind = type(module.module if module in self._training.ddps else module).__name__
            label = f"{name} ({kind})" if name else kind
            places = [_place(code, line), model_called_at]
            if role != _OUTPUT:
                return f"{flaw} in the input of {label}" + ", made by the code before it" * (
                    role == _BETWEEN
                ), places
            names, forward = self._training.names(), getattr(type(module).forward, "__code__", code)
            spoilt = [names.get(id(each), "a parameter") for each in module.parameters() if _flaw_in([each])]
            cause = f", whose {spoilt[0]} is not finite" if spoilt else ""
            return f"{flaw} in the output of {label}{cause}", [
                *places,
                _place(forward, forward.co_firstlineno),
            ]
        return None

    def _report(self, origin: tuple[str, list[Place | None]]) -> None:
        (what, places), step = origin, self._training.step
        self._reporter.wanted = [each for each in self._reporter.wanted if each != "nan"]
        places = [*places, self._backward_called_at if self._training.is_in_backward else here()]
        self._reporter.claim("nan", f"got the first {what}, at step {step}.", places, oplog.calls)


def _place(code: Any, line: int) -> Place | None:
    return (
        {"file": real_path(code.co_filename), "line": line, "function": code.co_name}
        if is_user(code.co_filename)
        else None
    )


def _total(tensor: Any) -> Any:
    return tensor.sum(dtype=sys.modules["torch"].float32) if tensor.element_size() < 4 else tensor.sum()


def _flaw_in(values: list[Any]) -> str:
    """A sum is the quickest look. It may overflow by itself, so a bad one is only a reason to look closer."""
    tensors = [
        tensor.detach() for value in values for tensor in tensors_in(value) if tensor.is_floating_point()
    ]
    totals = list(map(_total, tensors))
    if len({total.device for total in totals}) == 1 and not totals[0].is_cpu:
        totals = [sum(totals)]  # one wait for the device, and not one for each
    if math.isfinite(sum(map(float, totals))):
        return ""
    tests = {"NaN": "isnan", "Inf": "isposinf", "-Inf": "isneginf"}
    return next(
        (flaw for flaw, test in tests.items() if any(getattr(each, test)().any() for each in tensors)), ""
    )
