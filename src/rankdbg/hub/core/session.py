"""The stop and step rules.

The session is always in one of four phases:

    RUNNING ──a thread stops, or pause──▶ GATHERING ──the others settle, or grace passes──▶ STOPPED
    STOPPED ──continue──▶ RUNNING
    STOPPED ──step──▶ STEPPING ──the group has landed──▶ GATHERING

Methods only record what happened. `advance` then applies the rules, once for a whole batch of events,
and leaves messages for agents and events for clients in the outbox.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from rankdbg.analysis.wording import steps as words
from rankdbg.common.client.calls import Status
from rankdbg.common.client.events import Event
from rankdbg.common.protocol.agent import (
    Activity,
    BecameHelper,
    BecameLauncher,
    Declare,
    Left,
    Running,
    Stopped,
)
from rankdbg.common.protocol.messages import MAIN_THREAD, Hello, Settings, StepOrder
from rankdbg.hub.core import labels, views
from rankdbg.hub.core.breakpoints import Breakpoints
from rankdbg.hub.core.clients import Clients
from rankdbg.hub.core.failures import Failures
from rankdbg.hub.core.model import Process, RefusedError, Role, Send, Stop, Thread
from rankdbg.hub.core.obstacles import Obstacles, find_obstacles
from rankdbg.hub.core.options import Options
from rankdbg.hub.core.process_table import ProcessTable
from rankdbg.hub.core.selection import Selection

GRACE_SECONDS = 2.0
SLOW_STEP_SECONDS = 3.0
# Ranks report at different moments, so a deadlock must last before it is believed.
DEADLOCK_SECONDS = 1.0


class Phase(Enum):
    RUNNING = "running"
    GATHERING = "gathering"
    STOPPED = "stopped"
    STEPPING = "stepping"


@dataclass
class _Step:
    began: float
    moving: set[Thread]
    bystanders: set[Process]  # they were running before the step, so nobody waits for them after it
    catching_up: set[Thread] = field(default_factory=set)  # with a call that is not counted
    stuck_since: float | None = None
    has_said_slow: bool = False


class Session:
    def __init__(self, options: Options, clock: Callable[[], float]) -> None:
        self.options = options
        self.table = ProcessTable()
        self.breakpoints = Breakpoints()
        self.failures = Failures()
        self.phase = Phase.RUNNING
        self.epoch = 0
        self.wake_at: float | None = None  # when `advance` must be called even if nothing happens
        self._clock = clock
        self._clients = Clients(options)
        self._stopped: set[Thread] = set()
        self.selection = Selection(self.table, self._stopped)
        self._step: _Step | None = None
        self._gather_until = 0.0
        self._bystanders: set[Process] = set()
        self._never_came: set[int] = set()
        self._unattended_until: float | None = None
        self._wants_pause = False
        self._was_stepping = False
        self._published: Settings | None = None
        self._newcomers: list[str] = []
        self._latecomers: list[Thread] = []
        self._outbox: list[Send | Event] = []

    # What agents report

    def on_hello(self, process_id: str, hello: Hello, parent_id: str | None) -> None:
        if self.table.join(process_id, hello, parent_id).listens:
            self._newcomers.append(process_id)

    def on_message(
        self,
        process_id: str,
        message: Stopped | Running | Activity | Declare | BecameLauncher | BecameHelper | Left,
    ) -> None:
        process = self.table.processes.get(process_id)
        if process is None:
            return
        match message["type"]:
            case "stopped":
                self._on_stopped(Thread(process, message["thread"]), message)
            case "running":
                self._forget(Thread(process, message["thread"]))
            case "activity":
                self._on_activity(process, message)
            case "declare":
                self.table.declare(process, message["claim"])
            case "launcher":
                self.table.become_launcher(process)
            case "helper":
                self.table.become_helper(process, message["name"], message["is_listed"])
            case "left":
                for thread in self._threads_of(process):
                    self._forget(thread)
                self.table.leave(process)
                if process.role in (Role.RANK, Role.HELPER):
                    self._notify({"event": "changed"})

    def on_lost(self, process: Process) -> None:
        """Its host is cut off, so it runs on."""
        for thread in self._threads_of(process):
            self._forget(thread)
        process.is_lost, process.wait = True, None
        self._notify({"event": "changed"})

    def on_found(self, process: Process) -> None:
        self.table.find_again(process)
        if process.listens:
            self._newcomers.append(process.id)

    def on_still_stopped(self, process: Process, message: Stopped) -> None:
        """The thread was held while its host was cut off."""
        self._on_stopped(Thread(process, message["thread"]), message, is_new=False)

    def on_suspension_over(self) -> None:
        """Time in which we did not run, and perhaps the job neither, is no time spent stuck."""
        if self.phase is Phase.RUNNING:
            self._doubt_uncounted_waits()

    def _on_stopped(self, thread: Thread, message: Stopped, is_new: bool = True) -> None:
        process = thread.process
        process.progress, process.started = message["progress"], message.get("started", {})
        if thread.number == MAIN_THREAD:
            process.wait = None
        stop = process.stops[thread.number] = Stop(
            message["reason"],
            message["place"],
            message["name"],
            message["text"],
            tuple(message["breakpoints"]),
            message["fatal"],
        )
        self._stopped.add(thread)
        overtaken = is_new and self.phase is Phase.RUNNING and stop.reason in ("step", "pause")
        unseen = overtaken or not self.is_watched or process.rank is None
        unseen |= stop.fatal and process.is_cancelled
        deadline = self._clock() + self.options.hold_seconds
        if unseen or (stop.fatal and not self.failures.should_hold(stop, deadline, process.role)):
            self._release([thread])
            return
        self.breakpoints.count_hits(stop.breakpoints if is_new else ())
        if self.phase is Phase.RUNNING:
            if any(rank.wait and not rank.wait["key"] for rank in self.table.ranks.values()):
                self._doubt_uncounted_waits()
            self._gather()
        elif self.phase is Phase.STOPPED:
            self._latecomers.append(thread)
        elif self._step is not None:
            self._step.moving.discard(thread)
            if thread in self._step.catching_up:  # or a wait that it has just ended would send it further
                self._step.catching_up.discard(thread)
                self._doubt_uncounted_waits()

    def _on_activity(self, process: Process, message: Activity) -> None:
        process.progress, process.started = message["progress"], message.get("started", {})
        wait = message["wait"]
        # Counts show when a wait is out of date. One without them is trusted only if it is fresh.
        stale = wait is not None and not wait["key"] and message["epoch"] != self.epoch
        before, process.wait = process.wait, None if stale or MAIN_THREAD in process.stops else wait
        if not (before and wait and wait["key"] and {**before, "place": wait["place"]} == wait):
            process.wait_number += 1
        if self.phase is Phase.STOPPED:
            self._notify({"event": "changed"})

    # What clients ask

    def attach(self, client: int, gather_seconds: float = GRACE_SECONDS) -> None:
        self._clients.attached[client] = gather_seconds

    def configure(self, client: int, changes: Mapping[str, object]) -> None:
        self._clients.configure(client, changes)

    def detach(self, client: int) -> None:
        """Undoes what the client has set, also if it never got as far as attaching."""
        was_the_last = self._clients.leave(client)
        owners = (client, None) if was_the_last else (client,)
        self.breakpoints.remove_where(lambda point: point.owner in owners)
        if was_the_last:
            self.selection.narrowed = None
            self.resume()

    def detach_all(self) -> None:
        if self.options.waits_for_attach:
            self.options.waits_for_attach = False
            self.resume()
        for client in list(self._clients.attached):
            self.detach(client)

    @property
    def has_client(self) -> bool:
        return bool(self._clients.attached)

    @property
    def is_watched(self) -> bool:
        """Whether a stop holds the job: somebody is attached, or is expected."""
        return self.has_client or self.options.waits_for_attach

    def status(self) -> Status:
        return views.status(
            self.phase.value, self.selection, self.table.wait_graph(), self.table.worlds.names()
        )

    def resume(self) -> None:
        self.breakpoints.remove_where(lambda point: point.is_spent)
        if self._fatal_stops():
            self.failures.on_let_go()
        elif self.failures.is_for_a_finding:
            self.failures.hold_until = None
        self.failures.is_for_a_finding = False
        self._begin(Phase.RUNNING)
        self._release(self._stopped)

    def pause(self) -> None:
        running = [each.main for each in self._pausable() if MAIN_THREAD not in each.stops]
        self._halt(running)
        self._wants_pause = True
        self._gather(min(self._grace, GRACE_SECONDS))

    def stop_for_a_finding(self, culprits: list[int]) -> None:
        if self.is_watched and self.failures.hold_for_a_finding(self._clock() + self.options.hold_seconds):
            self.selection.culprits = culprits
            self.pause()

    def check_stopped(self) -> None:
        if self.phase is not Phase.STOPPED:
            raise RefusedError("The job is running.", "Pause it first.")

    def step(self, order: StepOrder) -> None:
        self.check_stopped()
        group = self.selection.group()
        if not group:
            raise RefusedError("No rank in the group is alive.", "Choose one with `rank N`, or `continue`.")
        if any(thread.stop is not None and thread.stop.fatal for thread in group):
            raise RefusedError("The program has failed, so it has no next line.", "`continue` lets it end.")
        graph = self.table.wait_graph()
        busy = {thread.process.owner for thread in self._stopped}
        bystanders = {
            rank for rank in self.table.live_ranks() if not (rank in busy or graph.is_blocked(rank.rank or 0))
        }
        bystanders |= set(self.table.live_helpers())
        self._begin(Phase.STEPPING)
        self._step = _Step(self._clock(), set(group), bystanders - {thread.process for thread in group})
        # A rank that is not stopped steps by getting to its next line.
        self._halt(thread for thread in group if thread.stop is None)
        self._release([thread for thread in group if thread.stop is not None], order)

    # The rules

    def advance(self) -> list[Send | Event]:
        self.wake_at = None
        self._announce_roles()
        self._announce_latecomers()
        self._end_an_unattended_stop()
        self._end_an_overdue_hold()
        if self._step is not None:
            self._advance_step(self._step)
        if self.phase is Phase.GATHERING:
            self._advance_gathering()
        elif self.phase is Phase.STOPPED:
            self._mind_the_focus()
        self._publish_settings()
        outbox, self._outbox = self._outbox, []
        return outbox

    def _announce_roles(self) -> None:
        changed = self.table.take_changed()
        for process in changed:
            if process.listens:
                self._outbox.append(Send([process.id], process.assignment))
            if process.rank is None:
                threads = self._threads_of(process)
                self._release([thread for thread in threads if thread.stop is not None])
                for thread in threads:
                    self._forget(thread)
        if any(process.role is not Role.WORKER for process in changed):
            self._notify({"event": "changed"})

    def _announce_latecomers(self) -> None:
        """Together, since a status grows with the job, and so may their number."""
        late = [thread.id for thread in self._latecomers if thread.stop is not None]
        self._latecomers.clear()
        if late and self.phase is Phase.STOPPED:
            self._notify({"event": "joined", "threads": late, "status": self.status()})

    def _end_an_overdue_hold(self) -> None:
        if self.failures.hold_until is None:
            return
        if not (self._fatal_stops() or self.failures.is_for_a_finding):
            self.failures.on_let_go()
        elif self._has_passed(self.failures.hold_until):
            self._give_up_waiting()

    def _end_an_unattended_stop(self) -> None:
        if self.phase is Phase.RUNNING or self.has_client or not self.options.waits_for_attach:
            self._unattended_until = None
            return
        if self._unattended_until is None:
            self._unattended_until = self._clock() + self.options.hold_seconds
        if self._has_passed(self._unattended_until):
            self._give_up_waiting()

    def _give_up_waiting(self) -> None:
        self._note(f"Nobody came within {self.options.hold_seconds:g} s (--hold), so the job goes on.")
        self.options.waits_for_attach = False  # or a breakpoint in the loop would hold it at every step
        self.failures.on_hold_expired()
        self.resume()

    def _advance_gathering(self) -> None:
        if not self._stopped and not (self._wants_pause and self._pausable()):
            if self._wants_pause:
                self._note("No rank is running, so there is nothing to pause.")
            self.resume()
        elif self._all_have_settled():
            self._report()
        elif self._has_passed(self._gather_until):
            self._never_came |= self.table.absent()
            self._report()

    def _all_have_settled(self) -> bool:
        graph = self.table.wait_graph()
        settled = {thread.process.owner for thread in self._stopped} | self._bystanders
        # Nobody waits for a helper, but for one of a kind that has stopped.
        kinds = {each.name for each in settled if each and each.role is Role.HELPER}
        helpers = [
            each
            for each in self.table.live_helpers()
            if each.name in kinds or (self._wants_pause and each.is_listed)
        ]
        ranks = [*self.table.live_ranks(), *helpers]
        return all(rank in settled or graph.is_blocked(rank.rank or 0) for rank in ranks) and (
            self.table.absent() <= self._never_came
        )

    def _advance_step(self, step: _Step) -> None:
        if not step.moving:
            self._gather(bystanders=step.bystanders)
            return
        if self._stopped_inside(step) and self._has_passed(step.began + GRACE_SECONDS):
            # It may be waiting for its own worker, or for a lock that its stopped thread holds.
            inside = self._stopped_inside(step)[0]
            self._note(
                f"The step has not ended, and rank {inside.process.rank} / {inside.within} is stopped."
            )
            self.selection.focus = inside
            self._report()
            return
        graph = self.table.wait_graph()
        moving = (thread.process.label for thread in step.moving if thread.is_ranks_main)
        waiters = [label for label in moving if label is not None and label in graph.group_of]
        obstacles = find_obstacles(graph, self.table.ranks, waiters)
        if self._let_catch_up(step, obstacles) or obstacles.may_clear or len(waiters) < len(step.moving):
            step.stuck_since = None
        else:
            step.stuck_since = self._clock() if step.stuck_since is None else step.stuck_since
            if self._has_passed(step.stuck_since + DEADLOCK_SECONDS):
                self._note(words.deadlock(graph, obstacles.waiting, obstacles.gone))
                self._report()
                return
        if not step.has_said_slow and self._has_passed(step.began + SLOW_STEP_SECONDS):
            step.has_said_slow = True
            ids = [thread.id for thread in step.moving]
            self._notify({"event": "slow", "threads": ids, "status": self.status()})

    def _stopped_inside(self, step: _Step) -> list[Thread]:
        """Stopped workers and threads of the ranks whose main thread is still stepping."""
        owners = {thread.process for thread in step.moving if thread.is_ranks_main}
        inside = (thread for thread in self._stopped if thread.process.owner in owners)
        return sorted(inside, key=lambda thread: thread.order)

    def _let_catch_up(self, step: _Step, obstacles: Obstacles) -> bool:
        """Let the stopped threads that hold up the step run to the call that it waits in."""
        by_call: dict[tuple[str, str, int], list[Thread]] = {}
        for thread in self._stopped:
            rank = thread.process.owner
            # A rank that seems to be running may be waiting for its stopped worker.
            wait = (
                (obstacles.stopped if thread.is_ranks_main else obstacles.running).get(rank) if rank else None
            )
            if wait is not None:
                by_call.setdefault((wait["op"], wait["key"], wait["seq"]), []).append(thread)
        for (op, key, seq), threads in by_call.items():
            self._note(words.catching_up(op, [thread.process.rank or 0 for thread in threads]))
            self._release(threads, {"kind": "catch-up", "key": labels.agents_key(key), "seq": seq})
            step.moving.update(thread for thread in threads if thread.is_ranks_main)
            step.catching_up.update(() if key else threads)
        return bool(by_call)

    def _mind_the_focus(self) -> None:
        if not self._stopped and not self._pausable():
            self.resume()
        elif self.selection.has_lost_its_focus:
            self.selection.choose_focus(self._was_stepping)
            self._notify({"event": "changed"})

    def _report(self) -> None:
        self.phase, self._step, self._wants_pause = Phase.STOPPED, None, False
        self.selection.choose_focus(self._was_stepping)
        self._notify({"event": "stopped", "status": self.status()})

    def _pausable(self) -> list[Process]:
        return [*self.table.live_ranks(), *self.table.listed_helpers()]

    def _fatal_stops(self) -> list[Stop]:
        return [each.stop for each in self._stopped if each.stop and each.stop.fatal]

    # Bookkeeping

    @property
    def _grace(self) -> float:
        return max(self._clients.attached.values(), default=GRACE_SECONDS)

    def _gather(self, seconds: float | None = None, bystanders: Iterable[Process] = ()) -> None:
        self.phase, self._step, self._bystanders = Phase.GATHERING, None, set(bystanders)
        self._gather_until = self._clock() + (self._grace if seconds is None else seconds)

    def _begin(self, phase: Phase) -> None:
        """Let the job move again. Steps and pauses that have not ended are called off."""
        self._outbox.append(Send(self._listeners(), {"type": "cancel"}))
        if self.phase is not Phase.RUNNING:
            self._notify({"event": "resumed", "stepping": phase is Phase.STEPPING})
        self.phase, self._step, self._wants_pause = phase, None, False
        self._was_stepping = phase is Phase.STEPPING
        self._doubt_uncounted_waits()
        # Before any thread moves, so that it runs with the breakpoints that the user last saw.
        self._announce_roles()
        self._publish_settings()

    def _doubt_uncounted_waits(self) -> None:
        """Nothing shows when such a wait has ended. In a new epoch, each rank says again where it stands."""
        self.epoch += 1
        for rank in self.table.ranks.values():
            if rank.wait is not None and not rank.wait["key"]:
                rank.wait = None

    def _release(self, threads: Iterable[Thread], order: StepOrder | None = None) -> None:
        threads = list(threads)
        for number, ids in _by_number(threads).items():
            self._outbox.append(Send(ids, {"type": "resume", "thread": number, "step": order}))
        for thread in threads:
            thread.process.stops.pop(thread.number, None)
            self._stopped.discard(thread)

    def _forget(self, thread: Thread) -> None:
        """The thread runs on or has ended, without our asking."""
        if thread.process.stops.pop(thread.number, None) is not None:
            self._stopped.discard(thread)
            self._notify({"event": "changed"})
        if self._step is not None:
            self._step.moving.discard(thread)

    def _threads_of(self, process: Process) -> list[Thread]:
        stepping = [each for each in self._step.moving if each.process is process] if self._step else []
        return [Thread(process, number) for number in process.stops] + stepping

    def _has_passed(self, moment: float) -> bool:
        if self._clock() >= moment:
            return True
        self.wake_at = moment if self.wake_at is None else min(self.wake_at, moment)
        return False

    def _listeners(self) -> list[str]:
        return [process.id for process in self.table.processes.values() if process.listens]

    def _publish_settings(self) -> None:
        is_paused = self.phase is not Phase.RUNNING
        settings = self.options.for_agents(self.is_watched, is_paused, self.epoch, self.breakpoints.specs())
        readers = self._listeners() if settings != self._published else self._newcomers
        if readers:
            self._outbox.append(Send(readers, {"type": "settings", "settings": settings}))
        self._published, self._newcomers = settings, []

    def _halt(self, threads: Iterable[Thread]) -> None:
        for number, ids in _by_number(threads).items():
            self._outbox.append(Send(ids, {"type": "halt", "thread": number}))

    def _notify(self, event: Event) -> None:
        if not self._outbox or self._outbox[-1] != event:
            self._outbox.append(event)

    def _note(self, text: str) -> None:
        self._notify({"event": "note", "text": text})


def _by_number(threads: Iterable[Thread]) -> dict[int, list[str]]:
    """The processes that have a thread of each number, which can share one message."""
    processes: dict[int, list[str]] = {}
    for thread in threads:
        processes.setdefault(thread.number, []).append(thread.process.id)
    return processes
