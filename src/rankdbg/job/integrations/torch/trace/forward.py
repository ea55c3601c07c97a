"""Stands around each module's call in a traced step, and tells one forward pass from the next."""

from __future__ import annotations

import inspect
import sys
from threading import get_ident
from types import SimpleNamespace
from typing import Any

from rankdbg.common.protocol import trace
from rankdbg.common.protocol.messages import Place
from rankdbg.job.integrations.torch.checks.reporting import here
from rankdbg.job.integrations.torch.trace import setup
from rankdbg.job.integrations.torch.trace.passes import Call, Pass, tensors_by_key
from rankdbg.job.integrations.torch.trace.projections import unseen
from rankdbg.job.integrations.torch.trace.step import Step
from rankdbg.job.runtime.frames import is_hidden, is_plumbing, place_in, place_of, walk

_ROWS_OF_A_STEP = 32
_CALLS_OF_A_MODULE = 4  # in one pass
_IN_TORCH_NN = "/torch/nn/"


class ForwardRecorder:
    def __init__(self) -> None:
        self.is_fed_by_a_peer = False
        self._step: Step | None = None
        self._thread = 0
        self._pass: Pass | None = None
        self._opener = ""
        self._open: list[str] = []  # the modules that are running
        self._rows_left = 0
        self._may_draw = True
        self._described: set[tuple[str, int]] = set()
        self._descriptions: list[trace.ModuleCall] = []

    def begin_step(self, step: Step | None) -> None:
        self._step, self._thread, self._pass, self._rows_left = step, get_ident(), None, _ROWS_OF_A_STEP

    def end_pass(self) -> None:
        if self._pass is not None and self._step is not None:
            self._may_draw = self._pass.has_drawn()
            self._step.has_drawn |= self._may_draw
            self._step.dtypes |= self._pass.dtypes
        self._pass = None

    def forget_values(self) -> None:
        """A collective changes a tensor without counting that in its version."""
        if self._pass is not None:
            self._pass.known.clear()

    def enter(self, module: Any, args: Any, kwargs: Any) -> Call | None:
        """None for a call that is not traced."""
        step, running = self._step, self._open
        if (
            step is None
            or get_ident() != self._thread
            or not (running or self._begin(step, module, args, kwargs))
        ):
            return None
        name, current = step.models.names.get(id(module)), self._pass
        if name is None or current is None or (running and running[-1] == name):  # the last, under a wrapper
            return None
        call = Call(
            name, current.counts.get(name, 0), running[-1] if running else None, bool(module.training)
        )
        current.counts[name] = call.call + 1
        if current.rows and call.call < _CALLS_OF_A_MODULE:
            if call[:2] not in self._described:
                self._describe(call, step.models.modules[name])
            current.note(call, (*args, kwargs), False, self._may_draw)
        running.append(name)
        return call

    def leave(self, call: Call, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Also after an exception, so that the trace has all that came before."""
        step, current = self._step, self._pass
        self._open.pop()
        if step is None or current is None:
            return
        if current.rows and call.call < _CALLS_OF_A_MODULE:
            current.note(call, output, True, self._may_draw)
        asks = step.is_watched() and step.outbox.rank < trace.RANKS_THAT_ASK_AT_EACH_MODULE
        if current.tensors and (asks or not self._open):
            if self._descriptions:
                step.outbox.post("calls", calls=self._descriptions)
                self._descriptions = []
            with unseen():
                tensors, numbers = current.take()
            table = step.outbox.table("tensors", tensors, _describe_tensor)
            values = SimpleNamespace(module=module, args=args, kwargs=kwargs, output=output) if asks else None
            step.send(values, "forward", tensors={"table": table, "numbers": numbers})

    def _begin(self, step: Step, module: Any, args: Any, kwargs: Any) -> bool:
        """For a module that no other has called. It may begin a pass, or go on with one, as a loss does."""
        torch = sys.modules["torch"]
        if not torch.is_grad_enabled() or not step.take_in(module, only_if_trained=self._pass is None):
            return False
        name = step.models.names[id(module)]
        if _runs_lightnings_step(step.models.modules[name]):
            return False
        is_fresh = not any(each.grad_fn for _, each in tensors_by_key((*args, kwargs), 3))
        if self._pass is None or (name == self._opener and is_fresh):
            self.end_pass()
            with unseen():
                current = Pass(args, kwargs, self._rows_left, has_data=not self.is_fed_by_a_peer)
                kept = current.kept.double()
            self._pass, self._opener, self._rows_left = current, name, self._rows_left - current.rows
            dtypes = setup.hidden_dtypes(step.models)
            values = SimpleNamespace(module=module, args=args, kwargs=kwargs)
            step.send(values, "batch", inputs=current.inputs, kept=kept, dtypes=dtypes, place=here())
        return True

    def _describe(self, call: Call, module: Any) -> None:
        self._described.add(call[:2])
        self._descriptions.append(
            {
                "module": call.module,
                "call": call.call,
                "type": type(module).__name__,
                "settings": setup.settings_in(vars(module)),
                "called_at": _call_site(),
                "defined_at": _definition_of(module),
            }
        )


def _describe_tensor(fields: tuple[object, ...]) -> dict[str, object]:
    return dict(zip(trace.Tensor.__annotations__, fields))


def _runs_lightnings_step(module: Any) -> bool:
    """Under DDP, that stands in for `forward`. On one device it is no module's call at all."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def _call_site() -> Place | None:
    for frame in walk(sys._getframe()):
        code = frame.f_code
        if not (is_hidden(code.co_filename) or _IN_TORCH_NN in code.co_filename or is_plumbing(code)):
            return place_of(frame)
    return None


def _definition_of(module: Any) -> Place | None:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or _IN_TORCH_NN in code.co_filename:
        return None
    return place_in(code)
