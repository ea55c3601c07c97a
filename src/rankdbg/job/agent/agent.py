"""The agent's own thread: it listens to the hub, and looks at the process a few times a second."""

from __future__ import annotations

import importlib
import os
import threading
import time
from functools import partial
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Callable, Mapping

from rankdbg.common.domain import launchers
from rankdbg.common.protocol.messages import MAIN_THREAD, OFFLINE, Claim, Hello, Settings
from rankdbg.common.system.faults import faults, guard, keep_locally, to_stderr
from rankdbg.job.agent.channel import Channel
from rankdbg.job.agent.hooks import Hooks
from rankdbg.job.agent.relay_connector import RelayConnector
from rankdbg.job.agent.state import AgentState
from rankdbg.job.collectives.deadlines import fail_if_overdue
from rankdbg.job.collectives.oplog import Op, oplog
from rankdbg.job.runtime import threads
from rankdbg.job.runtime.clock import clock
from rankdbg.job.runtime.notes import notes

if TYPE_CHECKING:
    from rankdbg.common.protocol.agent import Ask, Fault, HubToAgent
    from rankdbg.job.agent.debugger import Debugger
    from rankdbg.job.agent.requests import Requests

_RECORDER = "rankdbg.job.replay.recorder"  # by name, since it is built on the integrations
_HUB_ANSWER_SECONDS = 10
_FIRST_ANSWER_SECONDS = 40  # a node's relay may have to find its way first
_WARNING_SECONDS = 4
_TICK_SECONDS = 0.25
_TICK_SECONDS_WHILE_PAUSED = 0.04


class Agent:
    def __init__(self) -> None:
        self.state = AgentState()
        self.hooks = Hooks()
        self.recorded_variables: dict[str, str] = {}
        self._connector = RelayConnector(os.environ)
        self._debugger: Debugger | None = None
        self._requests: Requests | None = None
        self._assigned = threading.Event()
        self._can_lift_timeouts = True
        self._exiting = False
        self._is_cut_off = False
        self._soon_overdue: Op | None = None
        # Held while this thread imports or calls torch: neither survives a fork or an exit halfway.
        self.busy = threading.RLock()
        for event in (self.hooks.tick, self.hooks.exiting):
            event.subscribe("Keeping the job's output open", self._connector.mind_the_output)
        notes.deliver, faults.deliver = self._say, self._report_fault

    def join(self, hello: Hello, is_first_line: Callable[[FrameType], bool] | None = None) -> None:
        """Introduce this process, and wait for its orders. Runs on a thread of the job's."""
        state = self.state
        state.channel.adopt(self._connector.connect())
        state.send({"type": "hello", "parent": None, **hello})
        if hello["launcher"] and not launchers.is_supervisor(hello["command"]):
            return  # a launcher sends keep-alives, and is left entirely alone
        self._connector.fetch_a_spare_keeper()
        deadline = time.monotonic() + _FIRST_ANSWER_SECONDS
        while state.channel.is_open and self._must_wait(deadline):
            self._receive(state.channel, _TICK_SECONDS)
        if state.settings is not None and state.settings["retry"] and self.hooks.retries is None:
            with guard("Preparing for `retry`"):
                from rankdbg.job.agent.retries import Retries

                self.hooks.retries = Retries(state, self.debugger, self.hooks)
        wants_entry = state.settings is not None and state.settings["stop_on_entry"]
        if wants_entry and is_first_line and state.is_chosen and not state.is_worker:
            self.debugger().stop_at_entry(is_first_line)
        is_named = threading.Event()
        threads.start_hidden(partial(self._run, state.channel, is_named))
        is_named.wait(_TICK_SECONDS)  # or the job's first file could get another number than it would have
        self.hooks.role.fire()

    def start_over(self, variables: Mapping[str, str]) -> None:
        """For another session, which these variables lead to."""
        with self.busy:
            self._connector.aim_at(variables, is_quiet=True)
            self.state.reset()
            self.state.predates_the_hub = True
            self._requests, self._is_cut_off = None, False
            if self._debugger is not None:
                self._debugger.start_over()

    def leave(self) -> None:
        """The rank has ended, though its process lives on. That may `join` again, as somebody else."""
        with self.busy:
            self._say_goodbye(runs_on=True)
            self.state.channel.hang_up()
            self._on_hub_lost()
            self.state.reset()
            oplog.forget_parent()  # its next peers count their calls from 0
            threads.set_rank_ident(None)
            if self._debugger is not None:
                self._debugger.forget_parent()

    def record_if_wanted(
        self, how_it_started: Callable[[], object], parents_variables: dict[str, str]
    ) -> None:
        settings = self.state.settings
        if settings is not None and settings["recording"] is not None:
            with guard("Recording"):
                recorder = importlib.import_module(_RECORDER).Recorder
                self.recorded_variables = recorder(
                    settings["recording"], how_it_started(), parents_variables, self.hooks
                ).variables

    def _must_wait(self, deadline: float) -> bool:
        settings = self.state.settings
        if settings is None:
            return time.monotonic() < deadline and not (
                self._is_cut_off or self._connector.is_relay_stopped()
            )
        return settings["awaits_client"]

    def declare_rank(self, rank: int, size: int, rendezvous: str = "", address: str = "") -> None:
        state = self.state
        self._assigned.clear()
        if threading.get_ident() == threads.rank_ident() != threads.main_ident():
            self._name_the_ranks_thread()
        claim: Claim = {"rank": rank, "size": size, "world": rendezvous, "address": address}
        state.send({"type": "declare", "claim": claim})
        # A breakpoint on the very next line must already see the new rank.
        if state.settings is not None and (state.is_worker or state.is_helper or state.rank != rank):
            self._assigned.wait(_HUB_ANSWER_SECONDS)
        self.hooks.role.fire()

    def become_launcher(self) -> None:
        self.hooks.launching.fire()
        self._assigned.clear()
        self.state.send({"type": "launcher"})
        if self.state.settings is not None:
            self._assigned.wait(_HUB_ANSWER_SECONDS)

    def become_helper(self, name: str, is_listed: bool) -> None:
        """A rank that has peers stays one."""
        self.state.send({"type": "helper", "name": name, "is_listed": is_listed})

    def make_this_thread_the_rank(self) -> None:
        """The hub knows a stopped thread by its number, so that must not change."""
        if not self._is_stopped and threading.get_ident() != threads.rank_ident():
            threads.set_rank_ident(threading.get_ident())
            if self.state.is_a_rank:
                self._name_the_ranks_thread()

    def _name_the_ranks_thread(self) -> None:
        self.state.send({"type": "rank-thread", "native_id": threading.get_native_id()})

    def end_this_threads_step(self) -> None:
        """For a thread that has left the user's code, perhaps for good."""
        if self._debugger is not None:
            self._debugger.give_up_step(threading.get_ident())

    def begin_step(self, step: int) -> None:
        state = self.state
        state.step, settings = step, state.settings
        if settings is not None and any(
            spec.get("step") in (step, step - 1) for spec in settings["breakpoints"]
        ):
            with self.busy:
                self._follow_settings()

    def cannot_lift_timeouts(self) -> None:
        self._can_lift_timeouts = clock.lifts_timeouts = False

    def keep_breakpoints_out_of_the_code(self) -> None:
        """For a compiler that would trip over them."""
        self.state.may_plant = False
        if self._debugger is not None and self._debugger.planter is not None:
            self._debugger.planter.switch_off()

    def adopt_this_thread(self) -> None:
        if self._debugger is not None and threading.get_ident() not in threads.exempt:
            self._debugger.tracer.backend.adopt_this_thread()

    def forget_parent(self) -> None:
        """In a forked child: drop all that belongs to the parent."""
        self.state.channel.close()
        self.state.reset()
        self.busy = threading.RLock()
        self._assigned = threading.Event()
        self._requests = None
        threads.exempt.clear()
        threads.delegates.clear()
        threads.set_rank_ident(None)
        oplog.forget_parent()
        clock.set_paused(False)
        if self._debugger is not None:
            self._debugger.forget_parent()

    def prepare_for_exit(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self.hooks.exiting.fire()
        with self.busy:
            self._exiting = True
            self._say_goodbye(runs_on=False)  # now, since it may yet block for long, as in MPI_Finalize
            self._connector.wait_until_heard()
            self.state.channel.leave_open_until_exit()
            self._on_hub_lost()

    def _say_goodbye(self, runs_on: bool) -> None:
        if self._debugger is not None:
            with guard("Checking the breakpoints' files"):
                self._debugger.report_files(is_last_look=True)
        self.state.send({"type": "left", "progress": oplog.progress.copy(), "runs_on": runs_on})

    def debugger(self) -> Debugger:
        """The engine is loaded when it is first needed."""
        with self.busy:
            if self._debugger is None:
                from rankdbg.job.agent.debugger import Debugger

                self._debugger = Debugger(self.state)
                self.hooks.hide_from_compiler(self.entry_points())
            return self._debugger

    def entry_points(self) -> list[CodeType]:
        return [] if self._debugger is None else self._debugger.entry_points

    @property
    def _is_stopped(self) -> bool:
        return self._debugger is not None and MAIN_THREAD in self._debugger.suspended

    def _run(self, channel: Channel, is_named: threading.Event) -> None:
        threads.name_as_ours()
        is_named.set()
        next_tick = 0.0
        while not self._exiting and channel is self.state.channel:
            threads.set_trace_here(None)  # the engine sets it for all threads at once
            # While the user steps, a rank that begins to wait must say so at once.
            is_hurried = clock.is_paused and not self._is_stopped
            interval = _TICK_SECONDS_WHILE_PAUSED if is_hurried else _TICK_SECONDS
            self._receive(channel, interval)
            if time.monotonic() >= next_tick or is_hurried:
                next_tick = time.monotonic() + interval
                with self.busy, guard("Watching this process"):
                    self._tick()

    def _receive(self, channel: Channel, seconds: float) -> None:
        """The channel is no longer the state's once the process has left."""
        for message in channel.receive(seconds):
            with self.busy, guard(f"Handling the hub's `{message['type']}`"):
                if not self._exiting and channel is self.state.channel:
                    self._handle(message)
        if not channel.is_open and (self.state.settings is not None or clock.is_paused):
            with self.busy, guard("Letting the job go"):
                if channel is self.state.channel:
                    self._on_hub_lost()

    def _tick(self) -> None:
        if self._exiting:
            return
        state, debugger = self.state, self._debugger
        unfinished = oplog.unfinished()
        self._mind_the_deadlines(unfinished)
        self.hooks.tick.fire()
        state.tell_of_new_files()
        if debugger is not None:
            debugger.tick()
        if state.settings is not None and not state.is_worker and not self._is_stopped:
            report = state.activity.sample(unfinished, state.settings["epoch"])
            if report is not None:
                state.send(report)

    def _mind_the_deadlines(self, unfinished: list[Op]) -> None:
        # Once it has passed, the launcher kills the ranks that could tell why.
        soon = oplog.overdue(unfinished, within=_WARNING_SECONDS)
        if soon is not None and soon is not self._soon_overdue:
            self._soon_overdue = soon
            self.state.send({"type": "nearly-overdue"})
        fail_if_overdue(unfinished, self.state.rank, self.state.send)

    def _serve(self, request: Ask) -> None:
        """The first few are asked of any job, so they load none of the modules that look at values."""
        from rankdbg.common.protocol import requests
        from rankdbg.job.agent import evidence

        kind = requests.BY_NAME[request["method"]]
        params: Any = request["params"]
        result: object = None
        if kind is requests.PING:
            self.state.activity.report_again()
        elif kind is requests.POSITION:
            result = evidence.position()
        elif kind is requests.EVIDENCE:
            result = evidence.gather(**params)
        elif kind is requests.BLOCKER:
            from rankdbg.job.agent import blockers

            result = blockers.of_this_rank()
        elif kind is requests.WHEREABOUTS:
            from rankdbg.job.agent import failures

            result = failures.whereabouts(self.hooks.model_reader if params["with_model"] else None)
        elif kind in (requests.TIMINGS, requests.PROFILE, requests.MEMORY_USE):
            answer = self.hooks.answers.get(kind.name)
            result = answer and answer(**params)
        elif kind is requests.STACK:
            result = self.debugger().describe_stack(request["thread"], **params)
        elif kind is requests.FRAME_FACTS:
            result = self.debugger().facts(request["thread"], **params)
        else:
            self._request_server().serve(request)
            return
        self.state.send({"type": "reply", "id": request["id"], "result": result})

    def _handle(self, message: HubToAgent) -> None:
        if message["type"] == "assign":
            self.state.rank, self.state.is_worker = message["rank"], message["worker"]
            self.state.is_helper = message.get("helper", False)
            self._follow_settings()
            self._assigned.set()
        elif message["type"] == "settings":
            self._on_settings(message["settings"])
        elif message["type"] == "cut-off":
            self._is_cut_off = True
            self._on_hub_lost()
            clock.set_paused(message["paused"])
            if message["cause"]:
                to_stderr(message["cause"])
        elif message["type"] == "hold":
            clock.set_paused(True)
        elif message["type"] == "resume":
            if self._requests is not None:
                self._requests.abandon_if_stuck()
            self.debugger().resume(message["thread"], message["step"])
        elif message["type"] == "halt":
            if not self.state.is_pycharms:
                self.debugger().halt(message["thread"])
        elif message["type"] == "cancel":
            if self._debugger is not None:
                self._debugger.cancel_steps()
        elif message["type"] == "verdict":
            self._request_server().on_verdict(message["id"], message["refusal"])
        elif message["type"] == "request":
            self._serve(message)
        elif handle := self.hooks.messages.get(message["type"]):
            handle(message)

    def _on_settings(self, settings: Settings) -> None:
        before, self.state.settings = self.state.settings, settings
        self._is_cut_off = False
        clock.set_paused(settings["paused"])
        if before is None and settings["offline"]:
            os.environ.update(OFFLINE)  # here too, since not every launcher carries variables to other nodes
        if before is None or before["epoch"] != settings["epoch"]:
            self.state.activity.begin_epoch()
            if self._requests is not None:
                self._requests.forget_values()
        self._follow_settings()

    def _follow_settings(self) -> None:
        state = self.state
        oplog.notes_origins = state.has_client
        if state.settings is not None:
            wanted = state.rank is not None and not state.settings["keep_timeouts"]
            clock.lifts_timeouts = wanted and self._can_lift_timeouts
        if self._debugger is not None or state.breakpoints() or state.caught() != []:
            self.debugger().follow_settings()
        if self._requests is not None and not state.has_client:
            self._requests.abandon()
        self.hooks.settings.fire()

    def _on_hub_lost(self) -> None:
        self.state.settings = None
        clock.set_paused(False)
        self._follow_settings()
        self._assigned.set()
        if self._requests is not None:
            self._requests.forget_values()  # no new epoch will, and they may be the job's largest tensors

    def _request_server(self) -> Requests:
        if self._requests is None:
            from rankdbg.job.agent.requests import Requests

            self._requests = Requests(self.state, self.debugger(), self.hooks)
        return self._requests

    def _say(self, text: str) -> None:
        if self.state.settings is not None:
            self.state.send({"type": "note", "text": text})
        else:
            to_stderr(text)

    def _report_fault(self, fault: Fault) -> None:
        (keep_locally if self.state.settings is None else self.state.send)(fault)
