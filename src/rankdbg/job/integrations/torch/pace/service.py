"""Times the steps for as long as the hub wants that, and answers its questions about them."""

from __future__ import annotations

import gc
import os
import sys

from rankdbg.common.domain import ranksets
from rankdbg.common.domain.collectives import TRANSFERS
from rankdbg.common.protocol.pace import SampledStack, Timings, Transfer
from rankdbg.job.agent.host import Host
from rankdbg.job.collectives.oplog import oplog
from rankdbg.job.integrations.torch import dynamo, passes
from rankdbg.job.integrations.torch.device.registry import devices
from rankdbg.job.integrations.torch.pace import sampler
from rankdbg.job.integrations.torch.pace.timeline import Call, TimedStep
from rankdbg.job.integrations.torch.pace.timer import FEATURE, StepTimer
from rankdbg.job.integrations.torch.raw import dtype_name
from rankdbg.job.integrations.torch.steps import counter
from rankdbg.job.runtime import threads

# A look is due after so many steps, or after fewer if they have taken long.
_STEPS_TO_A_LOOK, _LEAST_STEPS, _LONG_SECONDS = 20, 5, 2.0
_MAX_TRANSFERS = 8


class PaceService:
    def __init__(self, host: Host) -> None:
        self._state = host.state
        self._timer: StepTimer | None = None
        self._steps = self._microseconds = 0  # since the last look
        hooks = StepTimer.on_collection, StepTimer.begin_wait, StepTimer.begin_step
        dynamo.never_compile(*(each.__code__ for each in hooks))
        dynamo.compile_only_callees(StepTimer.load.__code__)
        host.on_request("timings", self._timings)
        host.on_request("profile", self._profile)
        host.on_exit(FEATURE, lambda: self.switch(False))
        oplog.on_forgetting.append(lambda: self.switch(False))

    def switch(self, is_on: bool) -> None:
        timer = self._timer
        if is_on and timer is None:
            timer = self._timer = passes.timer = oplog.stopwatch = StepTimer(self._on_timed)
            gc.callbacks.append(timer.on_collection)
            counter.at_boundaries = [*counter.at_boundaries, timer.begin_step]
        elif timer is not None and not is_on:
            self._timer = passes.timer = oplog.stopwatch = None
            gc.callbacks[:] = [each for each in gc.callbacks if getattr(each, "__self__", None) is not timer]
            counter.at_boundaries = [each for each in counter.at_boundaries if each != timer.begin_step]
            timer.sampler.stop()

    def _on_timed(self, step: TimedStep) -> None:
        self._steps, self._microseconds = self._steps + 1, self._microseconds + step.time.total
        if self._steps >= (_LEAST_STEPS if self._microseconds > _LONG_SECONDS * 1e6 else _STEPS_TO_A_LOOK):
            self._steps = self._microseconds = 0
            if _is_the_first_rank():
                self._state.send({"type": "timed"})

    def _timed_steps(self) -> list[TimedStep]:
        return list(self._timer.steps) if self._timer else []

    def _timings(self) -> Timings:
        steps = self._timed_steps()
        compiling = (sum(each.seconds for each in step.samples if each.is_compiling) for step in steps)
        return {
            "steps": [
                step.time._replace(compiling=round(each * 1e6)) for step, each in zip(steps, compiling)
            ],
            "peers": _peers({call for step in steps for call in step.costs}),
            "cores": ranksets.spell(os.sched_getaffinity(threads.native_id_of(threads.rank_ident()) or 0)),
            "is_on_a_device": devices.communicating is not None,
            "transfers": _transfers(steps),
        }

    def _profile(self, steps: list[int]) -> list[SampledStack]:
        chosen = (each for each in self._timed_steps() if each.time.step in steps)
        return sampler.profile(sample for step in chosen for sample in step.working_samples())


def _is_the_first_rank() -> bool:
    distributed = sys.modules["torch.distributed"]
    is_in_a_world = distributed.is_available() and distributed.is_initialized()
    return not is_in_a_world or bool(distributed.get_rank() == 0)


def _peers(calls: set[Call]) -> str | None:
    """The stages of a pipeline work unlike each other. A stage's replicas are those that it reduces with."""
    if not any(name in TRANSFERS for name, *_ in calls):
        return None
    groups = [ranksets.parse(ranks) for name, ranks, *_ in calls if "reduce" in name and ranks]
    neighbours = {int(ranks) for name, ranks, *_ in calls if name in TRANSFERS and ranks.isdecimal()}
    replicas = sorted((each for each in groups if each.isdisjoint(neighbours)), key=len)
    return ranksets.spell(replicas[-1]) if replicas else ""


def _transfers(steps: list[TimedStep]) -> list[Transfer]:
    regular = [call for call in steps[-1].costs if all(call in each.costs for each in steps)] if steps else []
    transfers: list[Transfer] = [
        {
            "call": " ".join([call[0], *(str(list(shape)) for shape in call[2]), dtype_name(call[3])]),
            "ranks": call[1],
            "quickest": round(min(each.costs[call] for each in steps) * 1e6),
        }
        for call in regular
        if call[1] and call[2] and call[0] not in TRANSFERS
    ]
    return sorted(transfers, key=lambda each: -each["quickest"])[:_MAX_TRANSFERS]
