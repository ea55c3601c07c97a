"""The agent as an integration sees it. Each has an `install(host)`, and a row in `boot.INTEGRATIONS`."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Callable

from rankdbg.common.protocol.messages import Claim
from rankdbg.job.agent import identity
from rankdbg.job.agent.agent import Agent
from rankdbg.job.agent.endings import Endings
from rankdbg.job.agent.hooks import ChildRule, ModelReader
from rankdbg.job.agent.stop_points import StopPoints
from rankdbg.job.collectives import probes

if TYPE_CHECKING:
    from rankdbg.job.values.viewers import Viewer


class Host:
    """Beside this, an integration logs its framework's calls in `collectives.oplog`."""

    def __init__(self, agent: Agent, stop_points: StopPoints, endings: Endings) -> None:
        self._agent = agent
        self.state = agent.state
        self.breakpoint_functions = stop_points.functions  # ours, in place of `breakpoint` and its kin
        # For an exception that a framework catches, and reports as the rank's failure. It is then a crash,
        # and the calling thread is held where it was raised. `guarded` does that around a function.
        self.hold_after = stop_points.hold_after
        self.guarded = stop_points.guarded
        self.set_fault_handlers = endings.set_fault_handlers
        self.on_role = agent.hooks.role.subscribe
        self.on_settings = agent.hooks.settings.subscribe
        self.on_launching = agent.hooks.launching.subscribe
        self.on_tick = agent.hooks.tick.subscribe
        self.on_exit = agent.hooks.exiting.subscribe
        self.on_reload = agent.hooks.reloaded.subscribe
        self.add_counter = agent.hooks.counters.append
        self.keep_breakpoints_out_of_the_code = agent.keep_breakpoints_out_of_the_code
        self.declare_rank = agent.declare_rank
        self.begin_step = agent.begin_step
        self.become_launcher = agent.become_launcher
        self.cannot_lift_timeouts = agent.cannot_lift_timeouts
        self.adopt_this_thread = agent.adopt_this_thread
        # For a framework whose processes are started ahead of time, and then serve calls.
        self.leave = agent.leave
        self.become_helper = agent.become_helper
        self.make_this_thread_the_rank = agent.make_this_thread_the_rank
        self.end_this_threads_step = agent.end_this_threads_step

    def join(self, name: str, claim: Claim | None = None) -> None:
        """For a process on standby. With a claim it is a rank, in a world of this name, and else a helper."""
        self._agent.join(identity.hello_from_standby(name, claim))

    def name_the_world(self, name: str) -> None:
        self.state.send({"type": "world-name", "name": name})

    def add_viewer(self, viewer: Viewer) -> None:
        from rankdbg.job.values.viewers import viewers

        viewers.append(viewer)

    def add_child_rule(self, rule: ChildRule) -> None:
        self._agent.hooks.child_rules.append(rule)

    def add_model_reader(self, reader: ModelReader) -> None:
        self._agent.hooks.model_reader = reader

    def add_wait_probe(self, probe: probes.WaitProbe) -> None:
        probes.probes.append(probe)

    def add_compiler(self, hide: Callable[[list[CodeType]], None]) -> None:
        self._agent.hooks.hide_from_compiler = hide
        hide(self._agent.entry_points())

    def on_message(self, kind: str, handle: Callable[[Any], None]) -> None:
        self._agent.hooks.messages[kind] = handle

    def on_request(self, name: str, answer: Callable[..., object]) -> None:
        """It gets the request's parameters. For `census`, it gets the frames whose variables count."""
        self._agent.hooks.answers[name] = answer

    def expect_native_waits(self) -> None:
        """The framework may block while it holds the GIL, and only the relay can read the stack then."""
        self.state.channel.let_the_relay_read_us()

    def stop_for_a_finding(self, frame: FrameType, text: str) -> None:
        """Holds the calling thread, if somebody is attached."""
        if self.state.has_client:
            self._agent.debugger().stop_for_a_finding(frame, text)
