"""Drives the session with made-up agents and a clock that the test turns."""

from rankdbg.hub.core import labels
from rankdbg.hub.core.model import Send
from rankdbg.hub.core.options import Options
from rankdbg.hub.core.session import Session


def place(line):
    return {"file": "/job.py", "line": line, "function": "main"}


class Simulation:
    def __init__(self, ranks=0, **options):
        self.now = 0.0
        self.session = Session(Options(**options), lambda: self.now)
        self.session.attach(1)
        self.sent, self.notices = [], []
        for rank in range(ranks):
            self.join(f"r{rank}", claim=(rank, ranks))
        self.forget()

    def forget(self):
        self.sent.clear()
        self.notices.clear()

    def advance(self, seconds=0.0):
        self.now += seconds
        for item in self.session.advance():
            (self.sent if isinstance(item, Send) else self.notices).append(item)

    def do(self, method, *arguments):
        getattr(self.session if hasattr(self.session, method) else self.session.selection, method)(*arguments)
        self.advance()

    def join(
        self, process, claim=None, parent=None, launcher=False, launch="1", name="worker 0", world="", **more
    ):
        hello = {
            "host": "here",
            "crash_buffer": None,
            "pid": 1,
            "command": "job.py",
            "claim": claim and {"rank": claim[0], "size": claim[1], "world": world},
            "launcher": launcher,
            "name": name,
            "launch": launch,
            **more,
        }
        self.session.on_hello(process, hello, parent)
        self.advance()

    def say(self, process, kind, **fields):
        known = self.session.table.processes.get(process)
        message = labels.of_message({"type": kind, **fields}, known.offset if known else 0)
        self.session.on_message(process, message)
        self.advance()

    def stop(
        self, process, line, reason="breakpoint", done=0, thread=0, fatal=False, breakpoints=(), text=""
    ):
        fields = {"name": "", "text": text, "progress": {"world": done}, "breakpoints": breakpoints}
        self.say(process, "stopped", thread=thread, reason=reason, place=place(line), fatal=fatal, **fields)

    def wait(self, process, seq, op="all_reduce", line=50, stands_at=None):
        peers = f"0-{len(self.session.table.ranks) - 1}"
        wait = {
            "op": op,
            "group": "the world group",
            "peers": peers,
            "key": "world",
            "seq": seq,
            "called_at": place(line),
        }
        self.say(
            process,
            "activity",
            wait={**wait, "place": place(stands_at or line)},
            progress={"world": seq},
            epoch=0,
        )

    def events(self, name):
        named = [event for event in self.notices if event["event"] == name]
        return [{key: each[key] for key in each.keys() - {"event", "status"}} for each in named]

    def orders(self, kind):
        """The latest message of this kind for each process."""
        sends = [send for send in self.sent if send.message["type"] == kind]
        return {process: send.message for send in sends for process in send.processes}

    @property
    def status(self):
        return self.session.status()

    @property
    def group(self):
        return [thread.process.rank for thread in self.session.selection.group()]

    def rank_of(self, process):
        return self.session.table.processes[process].rank
