"""A DAP client that behaves as editors do."""

import contextlib
import io
import json
import socket
import subprocess
import sys
import threading
from itertools import count

from support.sandbox import PATIENCE, RANKDBG


class RefusedError(Exception):
    pass


class Editor:
    def __init__(self, reader, write, close):
        self._write = write
        self.close = close
        self.messages = []
        self._taken = set()
        self._seq = count(1)
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, args=(reader,), daemon=True).start()

    @classmethod
    def connect(cls, port):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as editors do

        def close():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

        return cls(connection.makefile("rb"), connection.sendall, close)

    def _read(self, reader):
        with reader, contextlib.suppress(OSError):
            while header := reader.readline():
                reader.readline()
                message = json.loads(reader.read(int(header.split(b":")[1])))
                with self._changed:
                    self.messages.append(message)
                    self._changed.notify_all()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def take(self, fits):
        """The first message that fits and has not been taken before."""

        def find():
            return next((m for m in self.messages if m["seq"] not in self._taken and fits(m)), None)

        with self._changed:
            self._changed.wait_for(lambda: self._closed or find(), PATIENCE)
            message = find()
        assert message is not None, self.messages[-20:]
        self._taken.add(message["seq"])
        return message

    def write(self, message):
        message = {"seq": next(self._seq), **message}
        data = json.dumps(message).encode()
        self._write(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
        return message["seq"]

    def send(self, command, /, **arguments):
        return self.write({"type": "request", "command": command, "arguments": arguments})

    def response(self, seq):
        response = self.take(lambda message: message.get("request_seq") == seq)
        if not response["success"]:
            raise RefusedError(response["message"])
        return response.get("body")

    def request(self, command, /, **arguments):
        return self.response(self.send(command, **arguments))

    def event(self, name, fits=lambda body: True):
        return self.take(lambda each: each.get("event") == name and fits(each.get("body"))).get("body")

    def output(self, part):
        return self.event("output", lambda body: part in body["output"])["output"]

    def events(self, name):
        return [message["body"] for message in self.messages if message.get("event") == name]

    def initialize(self, **more):
        return self.request("initialize", adapterID="debugpy", supportsInvalidatedEvent=True, **more)

    def attach(self, **configuration):
        self.capabilities = self.initialize()
        self.request("attach", **{"justMyCode": True, **configuration})
        self.event("initialized")
        return self

    def set_breakpoints(self, program, *marks, **options):
        wanted = [{"line": program.line(mark), **options} for mark in marks]
        return self.request("setBreakpoints", source={"path": str(program)}, breakpoints=wanted)[
            "breakpoints"
        ]

    def run_to(self, program, mark, ranks=1, **options):
        """Set a breakpoint, finish configuring, and wait until `ranks` ranks stand on it."""
        self.set_breakpoints(program, mark, **options)
        self.request("configurationDone")
        stop = self.event("stopped")
        self.await_ranks_at(program.line(mark), ranks)
        return stop

    def await_ranks_at(self, line, ranks):
        """A rank that was slower than the grace joins with an event of its own."""
        while self.request("evaluate", expression=":ranks", context="repl")["result"].split()[1] != (
            f"0-{ranks - 1}" if ranks > 1 else self.request("evaluate", expression="RANK")["result"]
        ):
            self.event("stopped")
        assert all(self.top(rank + 1)["line"] == line for rank in range(ranks) if ranks > 1)

    def threads(self):
        return {thread["id"]: thread["name"] for thread in self.request("threads")["threads"]}

    def stack(self, thread):
        return self.request("stackTrace", threadId=thread)["stackFrames"]

    def top(self, thread):
        return self.stack(thread)[0]

    def step(self, command, thread):
        self.request(command, threadId=thread)
        return self.event("stopped")

    def evaluate(self, thread, expression, context="watch"):
        return self.request(
            "evaluate", expression=expression, frameId=self.top(thread)["id"], context=context
        )

    def scope(self, thread, name="Locals"):
        scopes = self.request("scopes", frameId=self.top(thread)["id"])["scopes"]
        return next(scope for scope in scopes if scope["name"] == name)

    def children(self, parent, **paging):
        found = self.request("variables", variablesReference=parent["variablesReference"], **paging)
        return {variable["name"]: variable for variable in found["variables"]}

    def finish(self, program):
        self.set_breakpoints(program)
        self.request("continue", threadId=1)
        status = self.event("exited")["exitCode"]
        self.event("terminated")
        self.request("disconnect")
        return status


def connect_to(box, run, **configuration):
    port = int(run.stderr.wait_for(r"rankdbg: listening on 127\.0\.0\.1:(\d+)\n")[1])
    editor = Editor.connect(port)
    box.cleanups.callback(editor.close)
    return editor.attach(**configuration)


def listen(box, command, *options, env=None, **configuration):
    """Start a job under `--listen`, and attach an editor."""
    run = box.start("run", "--listen", "0", *options, "--", *command, env=env)
    return run, connect_to(box, run, **configuration)


def adapter(box, command=(RANKDBG, "dap"), **options):
    """An editor that has started the adapter itself."""
    process = subprocess.Popen(
        [*box.prefix, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        **{"env": box.env, "cwd": "/", **options},
    )
    box.cleanups.callback(process.wait, PATIENCE)
    box.cleanups.callback(process.stdin.close)
    editor = Editor(io.BufferedReader(process.stdout), process.stdin.write, process.stdin.close)
    editor.process = process
    return editor


def launch(box, editor=None, **entry):
    """Launch an entry with the fields that VS Code adds. `editor.run` is the terminal's process."""
    editor = editor or adapter(box)
    editor.initialize(supportsRunInTerminalRequest=True)
    added = {"python": sys.executable, "console": "integratedTerminal", "envFile": str(box.folder / ".env")}
    entry = {"cwd": str(box.folder), "workspaceFolder": str(box.folder), **added, **entry}
    seq = editor.send("launch", **entry)
    asked = editor.take(lambda message: message["type"] == "request" or message.get("request_seq") == seq)
    if asked["type"] == "request":
        editor.run = box.spawn(asked["arguments"]["args"], cwd=asked["arguments"]["cwd"])
        editor.write({"type": "response", "request_seq": asked["seq"], "success": True, "body": {}})
        editor.response(seq)
    elif not asked["success"]:
        raise RefusedError(asked["message"])
    editor.event("initialized")
    return editor
