"""Feeds the session what the relays report, and carries out what it decides."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rankdbg.core import views
from rankdbg.core.loading import Loading
from rankdbg.core.model import Notice, Send
from rankdbg.core.session import Options, Session
from rankdbg.hub.files import Files
from rankdbg.hub.questions import Questions
from rankdbg.wire.framing import Message, encode
from rankdbg.wire.link import Link

_OWN_FAILURE = 125
_TORCH_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


@dataclass
class Outcome:
    status: int
    error: str = ""  # why the command did not start, or why its status is unknown
    left_running: list[tuple[int, str]] = field(default_factory=list)


class Hub:
    def __init__(self, job_id: str, command: list[str], options: Options, files: Files) -> None:
        self.job_id = job_id
        self.command = command
        self.files = files
        self.session = Session(options, time.monotonic)
        self.questions = Questions(self._to_agents)
        self.front_ends: set[Link] = set()
        self.on_output: Callable[[bytes], None] = lambda data: None
        self.is_ending = False
        self._loop = asyncio.get_running_loop()
        self._relays: dict[str, Link] = {}
        self._noted: set[str] = set()
        self._loading = Loading()
        self._next_advance: asyncio.Handle | None = None
        self._timer: asyncio.Handle | None = None

    async def run(self, relay: Link) -> Outcome:
        """Serve the relay that runs the user's command, until the job is over."""
        name = "0"
        self._relays[name] = relay
        outcome = Outcome(_OWN_FAILURE, "The relay process has died. The job runs on, without the debugger.")
        async for message in relay:
            if message["type"] == "finished":
                left = [(pid, command) for pid, command in message.get("left", ())]
                outcome = Outcome(message["status"], message.get("error", ""), left)
                break
            self._on_relay_message(name, message)
        relay.close()
        for process_id in list(self.session.roster.processes):
            self._on_agent_message(name, process_id, {"type": "left"})
        self.advance()
        if self.session.is_attended and self.session.roster.ever_had_a_rank and not self.is_ending:
            self._point_out_unhit_breakpoints()
        self.tell("exited", code=outcome.status, status=views.status(self.session))
        return outcome

    def _point_out_unhit_breakpoints(self) -> None:
        for point in self.session.breakpoints.all():
            spec = point.spec
            if point.hits == 0 and not spec.get("log_message"):
                place = spec["function"] if "function" in spec else f"{spec['file']}:{spec['line']}"
                self.note_once(
                    f"The breakpoint at {place} never stopped the job.{self._loading.excuse(spec)}"
                )

    def release_hold(self) -> None:
        """The editor that the job waits for will not come."""
        self.session.options.held = False
        self.advance()

    def let_go(self) -> None:
        """Detach every front end, so that nothing holds the job."""
        self.session.detach_all()
        self.release_hold()

    def to_relays(self, kind: str, **fields: Any) -> None:
        for relay in self._relays.values():
            relay.send({"type": kind, **fields})

    def terminate(self, *, quietly: bool = False) -> None:
        """End the job. `quietly` spares the user the long traceback that torchrun prints at SIGTERM."""
        self.is_ending = True
        for name, relay in self._relays.items():
            here = [each for each in self.session.roster.processes.values() if each.id.startswith(f"{name}.")]
            noisy = [each.pid for each in here if quietly and each.command.endswith(_TORCH_LAUNCHERS)]
            relay.send({"type": "terminate", "kill": noisy})

    def tell(self, event: str, **body: Any) -> None:
        data = encode({"event": event, **body})
        for front_end in self.front_ends:
            front_end.send_encoded(data)

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.tell("note", text=text)

    def advance(self) -> None:
        for handle in (self._next_advance, self._timer):
            if handle is not None:
                handle.cancel()
        self._next_advance = self._timer = None
        for item in self.session.advance():
            if isinstance(item, Send):
                self._to_agents(item)
            elif not self.is_ending:
                self._pass_on(item)
        if self.session.wake_at is not None:
            self._timer = self._loop.call_later(self.session.wake_at - time.monotonic(), self.advance)

    def _pass_on(self, notice: Notice) -> None:
        if notice.event in ("stopped", "joined", "slow"):
            self.tell(notice.event, **notice.body, status=views.status(self.session))
        else:
            self.tell(notice.event, **notice.body)

    def _on_relay_message(self, relay: str, message: Message) -> None:
        kind = message["type"]
        if kind == "from":
            self._on_agent_message(relay, f"{relay}.{message['process']}", message["message"])
        elif kind == "output":
            self.on_output(message["data"].encode("latin-1"))
        elif kind == "note":
            self.note_once(message["text"])
        elif kind == "lingering" and not self.is_ending:
            self.note_once("The command has ended. Waiting for the job that it left in the background.")

    def _on_agent_message(self, relay: str, process_id: str, message: Any) -> None:
        kind = message["type"]
        if kind == "reply":
            self.questions.on_reply(process_id, message)
        elif kind == "note":
            self.note_once(message["text"])
        elif kind == "files":
            for warning in self._loading.learn(message["files"]):
                self.note_once(warning)
        elif kind == "may-i":
            self.questions.on_intent(process_id, message)
        elif kind == "log":
            process = self.session.roster.processes.get(process_id)
            self.tell("log", rank=process and process.rank, text=message["text"])
        else:
            if kind == "hello":
                parent = message["parent"] and f"{relay}.{message['parent']}"
                self.session.on_hello(process_id, message, parent)
            else:
                self.session.on_message(process_id, message)
            if kind == "left":
                self.questions.give_up_on(process_id, "the process has exited")
            # Once for all that has arrived together, which keeps a thousand ranks cheap.
            self._next_advance = self._next_advance or self._loop.call_soon(self.advance)

    def _to_agents(self, send: Send) -> None:
        by_relay: dict[str, list[int]] = {}
        for process_id in send.processes:
            relay, _, number = process_id.rpartition(".")
            by_relay.setdefault(relay, []).append(int(number))
        for relay, numbers in by_relay.items():
            self._relays[relay].send({"type": "to", "processes": numbers, "message": send.message})
