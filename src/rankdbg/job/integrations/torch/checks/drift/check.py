"""Sends the hub checksums of all that other ranks ought to hold too, and of what went into the step."""

from __future__ import annotations

import weakref
import zlib
from typing import TYPE_CHECKING, Any

from rankdbg.common.protocol.messages import Place
from rankdbg.common.system.faults import guard
from rankdbg.job.integrations.torch import clipping, raw
from rankdbg.job.integrations.torch.checks.drift.calls import CallLog
from rankdbg.job.integrations.torch.checks.drift.passes import Passes
from rankdbg.job.integrations.torch.checks.drift.replicas import Replica, Replicas
from rankdbg.job.integrations.torch.checks.reporting import Reporter, has_peers, here
from rankdbg.job.integrations.torch.parallelism import Traffic
from rankdbg.job.integrations.torch.training import Listener, Training, parameters_of, plain_tensor
from rankdbg.job.runtime.imports import when_imported
from rankdbg.job.runtime.patching import Function, wrap

if TYPE_CHECKING:
    from rankdbg.common.protocol.drift import Buffer, LastPass, ParameterLayout, StepEvidence

_FEATURE = "Checking for drift"
_BYTES_A_STEP = 1 << 20
_FIRST_STEPS = 2
_STEPS_OF_A_SMALL_MODEL = 32
_STEPS_BETWEEN_SAMPLES = (10, 200)
_STEPS_BETWEEN_SEARCHES = 200  # for parameters that neither the optimizer nor a new DDP gives away
_ELEMENTS_READ = 1 << 14  # of any tensor but a trained parameter


class _Watched:
    """An optimizer, and what has happened since its last sample."""

    def __init__(self, number: int, is_model_parallel: bool) -> None:
        self.number = number
        self.is_model_parallel = is_model_parallel
        self.steps = self.steps_in_common = self.reductions = self.sampled_reductions = 0
        self.replicas: list[Replica] = []
        self.layout: ParameterLayout | None = None  # as the hub knows it
        self.searched_for: object = None
        self.most_parameters = self.size = 0
        self.past_rates: list[list[float]] = []
        self.unreduced_steps: list[int] = []
        self.around_ddp: Place | None = None
        self.last_pass: LastPass | None = None
        self.evidence: StepEvidence | None = None  # during a step that is sampled

    @property
    def is_due(self) -> bool:
        """By count, and never by the clock, so that all ranks sample the same steps."""
        least, most = _STEPS_BETWEEN_SAMPLES
        every = least * 2 ** (self.size // (least * _BYTES_A_STEP)).bit_length()
        first = _STEPS_OF_A_SMALL_MODEL if self.size <= _BYTES_A_STEP else _FIRST_STEPS
        return self.steps_in_common < first or self.steps_in_common % min(every, most) == 0

    def parameters(self) -> list[Any]:
        return [each.parameter() for each in self.replicas]

    def lay_out(self, before: list[int]) -> ParameterLayout:
        known = dict(zip(self.layout["names"], self.layout["first"])) if self.layout else {}
        return {
            "names": [each.name for each in self.replicas],
            "replicas": [each.ranks for each in self.replicas],
            "first": [known.get(each.name, now) for each, now in zip(self.replicas, before)],
            "groups": [each.group for each in self.replicas],
            "unreduced": {each.name: each.unreduced for each in self.replicas if each.unreduced},
            "modelless": [each.name for each in self.replicas if not each.is_in_a_model],
        }


class DriftCheck(Listener):
    def __init__(self, training: Training, traffic: Traffic, reporter: Reporter) -> None:
        self._training = training
        self._traffic = traffic
        self._reporter = reporter
        self._replicas = Replicas(training, traffic)
        self._log = CallLog()
        self._passes = Passes(training, traffic)
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._optimizers = self._joins = self._ddps = 0
        # Of the step that is under way.
        self._may_be_sampled = True
        self._went_around_ddp_at: Place | None = None
        self._buffers: dict[str, Buffer] = {}
        self._reduced: dict[int, int] = {}
        when_imported(
            "torch",
            _FEATURE,
            lambda torch: wrap(torch.nn.parallel.DistributedDataParallel, "__init__", self._on_ddp),
        )
        when_imported(
            "torch.distributed.algorithms.join",
            _FEATURE,
            lambda module: wrap(module.Join, "__exit__", self._after_a_join),
        )
        clipping.follow(training)

    def _on_ddp(self, original: Function, ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        with guard(_FEATURE):
            self._ddps += 1
            self._replicas.note_ddp(ddp)
            self._log.note("wrap")
            self._log.calls.pop("load-model", None)  # DDP has just spread what was loaded

    def _after_a_join(self, original: Function, *args: Any) -> Any:
        """The ranks have taken different numbers of steps in it, so they count afresh."""
        self._joins += 1
        self._may_be_sampled = True
        self._log.calls.pop("clip", None)
        for watched in self._watched.values():
            watched.steps_in_common, watched.past_rates, watched.unreduced_steps = 0, [], []
            watched.last_pass = None
        return original(*args)

    @property
    def _is_on(self) -> bool:
        return "drift" in self._reporter.wanted

    @property
    def _is_sampling(self) -> bool:
        return self._may_be_sampled and self._is_on and has_peers()

    def before_model(self, module: Any, inputs: tuple[Any, ...]) -> None:
        around_ddp = here() if module in self._replicas.modules_in_ddp else None
        self._went_around_ddp_at = around_ddp or self._went_around_ddp_at
        self._passes.before_model(module, around_ddp)
        # Not later: forward may change a buffer on each rank, and the end of the step bring them together.
        for each in self._replicas.buffers(module) if self._is_sampling else ():
            name, owner = f"{each.name} of {type(each.module()).__name__}", each.module()
            if owner is not None and name not in self._buffers:
                checksum = _checksum(owner._buffers.get(each.attribute))
                self._buffers[name] = {
                    "checksum": checksum,
                    "replicas": each.ranks,
                    "is_broadcast": each.is_broadcast,
                }

    def before_backward(self, losses: list[Any]) -> None:
        if self._is_on:
            self._passes.before_backward()

    def before_clipping(self, owner: Any, limit: Any) -> None:
        self._log.note("clip")

    def after_scaled_step(self) -> None:
        self._passes.forget()

    def after_backward(self) -> None:
        if self._is_on:
            self._passes.after_backward()
        if self._is_sampling:
            self._reduced = {
                id(each): _checksum(each.grad)
                for ddp in self._training.ddps
                if ddp.require_backward_grad_sync
                for each in ddp._module_parameters
                if each.grad is not None
            }

    def before_step(self, optimizer: Any) -> None:
        watched = self._watched.get(optimizer)
        if not self._is_on or (watched is None and not has_peers()):
            return
        if watched is None:
            self._optimizers += 1
            watched = self._watched[optimizer] = _Watched(self._optimizers, self._traffic.is_model_parallel)
        count, rates = 0, []
        for group in optimizer.param_groups:
            count += len(group["params"])
            rate = group.get("lr")
            if isinstance(rate, (int, float)):  # to read a tensor would wait for its device
                rates.append(rate)
        watched.past_rates.append(rates)
        if (watched.is_due or count > watched.most_parameters) and has_peers():
            watched.most_parameters = max(count, watched.most_parameters)
            self._search(watched, optimizer)
            watched.evidence = self._gather(watched, optimizer)

    def before_update(self, optimizer: Any) -> None:
        if (watched := self._watched.get(optimizer)) is not None and watched.evidence is not None:
            watched.evidence["gradients"] = _gradients_of(watched.parameters())

    def after_step(self, optimizer: Any) -> None:
        watched = self._watched.get(optimizer)
        if watched is None or not self._is_on:
            return
        if self._traffic.reductions == watched.reductions:
            watched.unreduced_steps.append(watched.steps)
        watched.around_ddp = watched.around_ddp or self._went_around_ddp_at
        last_pass = self._passes.end_a_step(watched.steps)
        watched.last_pass = watched.last_pass or last_pass
        evidence, watched.evidence = watched.evidence, None
        if evidence is not None:
            self._complete(watched, evidence)
            if watched.replicas or evidence["buffers"]:
                self._send(watched, optimizer, evidence)
            watched.past_rates, watched.unreduced_steps, watched.around_ddp = [], [], None
            watched.sampled_reductions, watched.last_pass = self._traffic.reductions, None
        watched.steps, watched.reductions = watched.steps + 1, self._traffic.reductions
        watched.steps_in_common += 1
        self._went_around_ddp_at, self._buffers, self._reduced = None, {}, {}
        self._may_be_sampled = watched.is_due

    def _search(self, watched: _Watched, optimizer: Any) -> None:
        held = [[id(each) for each in group["params"]] for group in optimizer.param_groups]
        models = (self._ddps, self._optimizers, len(self._training.models))
        occasion = (held, models, watched.steps // _STEPS_BETWEEN_SEARCHES)
        if occasion != watched.searched_for or any(each is None for each in watched.parameters()):
            of_others = {
                id(each) for other in self._watched if other is not optimizer for each in parameters_of(other)
            }
            watched.searched_for = occasion
            watched.replicas = self._replicas.parameters(optimizer, of_others, watched.is_model_parallel)
        trained = [each for each in watched.parameters() if each.requires_grad]
        watched.size = sum(each.numel() * each.element_size() for each in trained)

    def _gather(self, watched: _Watched, optimizer: Any) -> StepEvidence:
        parameters = watched.parameters()
        return {
            "before": [_checksum(each, is_whole=each.requires_grad) for each in parameters],
            "gradients": [],
            "reduced": [],
            "states": [_state_of(optimizer.state.get(each)) for each in parameters],
            "hyperparameters": list(map(_hyperparameters_of, optimizer.param_groups)),
            "past_rates": watched.past_rates,
            "unreduced_steps": watched.unreduced_steps,
            "reductions": 0,
            "calls": {},
            "buffers": self._buffers,
        }

    def _complete(self, watched: _Watched, evidence: StepEvidence) -> None:
        evidence["reduced"] = [self._reduced.get(id(each)) for each in watched.parameters()]
        evidence["reductions"] = self._traffic.reductions - watched.sampled_reductions
        evidence["calls"] = dict(self._log.calls)
        if watched.last_pass is not None:
            evidence["last_pass"] = watched.last_pass

    def _send(self, watched: _Watched, optimizer: Any, evidence: StepEvidence) -> None:
        known, watched.layout = watched.layout, watched.lay_out(evidence["before"])
        checksums = [
            _checksum(parameter, is_whole=parameter.requires_grad)
            if each.group is not None and parameter is not None
            else before
            for each, parameter, before in zip(watched.replicas, watched.parameters(), evidence["before"])
        ]
        self._reporter.compare(
            "drift",
            f"{watched.number}.{self._joins}.{watched.steps_in_common}",
            optimizer=watched.number,
            step=watched.steps,
            layout=None if watched.layout == known else watched.layout,
            checksums=checksums,
            rates=[float(group.get("lr") or 0) for group in optimizer.param_groups],
            has_reduced=watched.steps not in watched.unreduced_steps,
            around_ddp=watched.around_ddp,
            place=here(),
            evidence=evidence,
        )


def _checksum(value: Any, is_whole: bool = False) -> int:
    """Of a large tensor's elements at even steps, unless it `is_whole`."""
    tensor = plain_tensor(value)
    if tensor is None or not raw.has_memory(tensor):
        return 0
    stride = 1 if is_whole else tensor.numel() // _ELEMENTS_READ | 1  # odd, to meet all columns
    return raw.checksum([tensor if stride == 1 else tensor.detach().reshape(-1)[::stride]])


def _gradients_of(parameters: list[Any]) -> list[int | None]:
    gradients = [each.grad if each is not None and each.is_leaf else None for each in parameters]
    return [None if each is None else _checksum(each) for each in gradients]


def _state_of(state: Any) -> dict[str, float]:
    def summary(key: object, value: Any) -> float:
        if key == "step" and (isinstance(value, (int, float)) or getattr(value, "shape", None) == ()):
            return float(value)
        return zlib.crc32(repr(value).encode()) if isinstance(value, (int, float)) else _checksum(value)

    items = state.items() if isinstance(state, dict) else ()
    return {str(key): summary(key, value) for key, value in items if value is not None}


def _hyperparameters_of(group: dict[str, Any]) -> dict[str, str]:
    """Numbers alone: anything else is not the optimizer's to read, and may be a secret."""

    def is_plain(value: object) -> bool:
        return value is None or isinstance(value, (int, float))

    return {
        str(key): repr(value)
        for key, value in group.items()
        if is_plain(value) or (isinstance(value, tuple) and all(map(is_plain, value)))
    }
