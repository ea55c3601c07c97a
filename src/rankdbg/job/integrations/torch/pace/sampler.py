"""Samples the stack of the rank's thread, by the clock on the wall."""

from __future__ import annotations

import time
from itertools import count
from operator import attrgetter
from types import CodeType
from typing import Iterable, NamedTuple

from rankdbg.common.protocol.messages import Frame
from rankdbg.common.protocol.pace import SampledStack
from rankdbg.common.system.faults import guard
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.frames import frame_in, is_hidden, is_plumbing, walk

_LEAST_SECONDS, _MOST_SECONDS = 0.01, 0.05
_SAMPLES_A_STEP = 20
_MAX_SAMPLES = 4096  # of one step
_MAX_STACKS = 256
_MAX_FRAMES = 64
_GOLDEN = 0.618034  # its multiples spread evenly, so the samples never fall in with the job's rhythm

_code_of, _line_of = attrgetter("f_code"), attrgetter("f_lineno")


class Stack:
    """Innermost first. Hashing a code object is slow, so the key takes its id."""

    def __init__(self, codes: tuple[CodeType, ...], lines: tuple[int, ...]) -> None:
        self.codes, self.lines = codes, lines
        self.key = hash((*map(id, codes), *lines))


class Sample(NamedTuple):
    at: float
    seconds: float  # since the last. Native code that holds the GIL makes that long
    stack: Stack

    @property
    def is_compiling(self) -> bool:
        return any(code.co_filename.endswith("/_dynamo/convert_frame.py") for code in self.stack.codes)


class Sampler:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._stacks: dict[int, Stack] = {}
        self._interval = _MOST_SECONDS
        self._has_begun = False  # with the first step
        self._is_on = True
        threads.start_hidden(self._run)

    def stop(self) -> None:
        self._is_on = False

    def take(self, step_seconds: float, is_early: bool = True) -> list[Sample]:
        """Those of the step that has just ended. Each takes the GIL, so only the first steps get many."""
        dense = min(max(step_seconds / _SAMPLES_A_STEP, _LEAST_SECONDS), _MOST_SECONDS)
        self._interval = dense if is_early else _MOST_SECONDS
        self._has_begun = True
        samples, self._samples, self._stacks = self._samples, [], {}
        return samples

    def _run(self) -> None:
        with guard("Sampling the stack"):
            threads.name_as_ours()
            last = time.perf_counter()
            for number in count():
                time.sleep(self._interval * (0.5 + number * _GOLDEN % 1))
                if not self._is_on:
                    return
                threads.set_trace_here(None)  # the engine sets it for all threads at once
                before, last = last, time.perf_counter()
                if self._has_begun and len(self._samples) < _MAX_SAMPLES and not clock.is_paused:
                    stack = _stack_of_the_rank()
                    self._samples.append(
                        Sample(last, last - before, self._stacks.setdefault(stack.key, stack))
                    )


def _stack_of_the_rank() -> Stack:
    frames = list(walk(threads.copy_of_top_frame(threads.rank_ident())))
    return Stack(tuple(map(_code_of, frames)), tuple(map(_line_of, frames)))


def profile(samples: Iterable[Sample]) -> list[SampledStack]:
    alike: dict[int, list[Sample]] = {}
    for sample in samples:
        alike.setdefault(sample.stack.key, []).append(sample)
    times = [(round(sum(each.seconds for each in same) * 1e6), same) for same in alike.values()]
    longest = sorted(times, key=lambda each: -each[0])[:_MAX_STACKS]
    return [{"stack": _shown(same[0].stack), "time": spent, "samples": len(same)} for spent, same in longest]


def _shown(stack: Stack) -> list[Frame]:
    """From the user's outermost frame, if there is one."""
    frames = [
        frame_in(code, line)
        for code, line in zip(reversed(stack.codes), reversed(stack.lines))
        if not (is_hidden(code.co_filename) or is_plumbing(code))
    ]
    first = next((at for at, each in enumerate(frames) if not each["library"]), 0)
    return frames[first : first + _MAX_FRAMES]
