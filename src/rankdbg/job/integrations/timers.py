"""Lifts the timers in `common.domain.timers`, and names at a pause those that still run."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import Any

from rankdbg.common.domain.timers import LIFTED_SECONDS, TIMERS, Timer
from rankdbg.common.system.faults import guard
from rankdbg.job.agent.host import Host
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.imports import before_import, when_imported
from rankdbg.job.runtime.notes import notes
from rankdbg.job.runtime.patching import Call, Function, wrap

_FEATURE = "Lifting a framework's timers"


def install(host: Host) -> None:
    timers = _Timers(host)
    host.on_settings(_FEATURE, timers.name_those_that_run)
    for module in dict.fromkeys(each.module for each in TIMERS):
        before_import(module, _FEATURE, partial(timers.before_import, module))


class _Timers:
    def __init__(self, host: Host) -> None:
        self._state = host.state
        self._running: dict[Timer, str] = {}  # each with its time, in words

    def before_import(self, module: str) -> None:
        timers = [each for each in TIMERS if each.module == module]
        for timer in timers:
            if timer.treatment == "variable":
                self._set_variable(timer)
            elif timer.treatment == "note" and not timer.function:
                self._running[timer] = _time_of(timer)
        for function in dict.fromkeys(each.function for each in timers if each.function):
            of_it = [each for each in timers if each.function == function]
            when_imported(module, _FEATURE, partial(self._wrap, of_it))

    def name_those_that_run(self) -> None:
        if not clock.is_paused or self._are_kept:
            return
        found: dict[str, list[str]] = {}
        for timer, time in list(self._running.items()):
            found.setdefault(timer.framework, []).append(f"{timer.name} ({time})")
        for framework, names in found.items():
            notes.say_once(f"A long pause can run into these timers of {framework}: {', '.join(names)}.")

    @property
    def _are_kept(self) -> bool:
        return self._state.settings is None or self._state.settings["keep_timeouts"]

    @property
    def _may_lift(self) -> bool:
        settings = self._state.settings
        return settings is not None and settings["has_client"] and not self._are_kept

    def _set_variable(self, timer: Timer) -> None:
        if self._may_lift:
            os.environ.setdefault(timer.name, str(LIFTED_SECONDS))
        value = os.environ.get(timer.name)
        if value != str(LIFTED_SECONDS):
            self._running[timer] = _time_of(timer, value)

    def _wrap(self, timers: list[Timer], module: ModuleType) -> None:
        treatment = timers[0].treatment

        def changed(original: Function, *args: Any, **kwargs: Any) -> Any:
            call = Call(original, args, kwargs)
            with guard(_FEATURE):
                if treatment == "watchdog":
                    self._feed_watchdog(call)
                elif treatment == "argument":
                    self._pass(timers, call)
                else:
                    self._note_defaults(timers)
            return call.run()

        owner, _, name = timers[0].function.rpartition(".")
        if (target := getattr(module, owner, None) if owner else module) is None:  # in another version
            self._note_defaults(timers)
        else:
            wrap(target, name, changed)

    def _note_defaults(self, timers: list[Timer]) -> None:
        self._running.update({each: _time_of(each) for each in timers})

    def _pass(self, timers: list[Timer], call: Call) -> None:
        """All of them or none, and in the order of their defaults, which the framework may check."""
        from datetime import timedelta

        given = {each: call.get(each.name) for each in timers if call.takes(each.name)}
        can_lift = self._may_lift and all(value is None for value in given.values())
        for timer, value in given.items():
            if can_lift:
                call.set(timer.name, timedelta(seconds=LIFTED_SECONDS + timer.seconds))
            else:
                self._running[timer] = _time_of(timer, value)

    def _feed_watchdog(self, call: Call) -> None:
        """Its time starts anew after each pause, so it keeps the user's value, and still finds a hang."""

        def get_counter() -> object:
            return object() if clock.is_paused else (counter(), clock.pauses)

        counter = call.get("get_counter")
        if counter is not None and not self._are_kept:
            call.set("get_counter", get_counter)


def _time_of(timer: Timer, given: object = None) -> str:
    return f"{timer.seconds:g} s by default" if given is None else f"which you set to {given}"
