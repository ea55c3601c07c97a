"""The whole hub, with the test in the relay's place."""

import asyncio
import contextlib
import functools
import inspect
import socket

import pytest

from rankdbg.common.client.calls import PROTOCOL
from rankdbg.common.protocol import requests
from rankdbg.common.protocol.framing import MAX_MESSAGE_BYTES
from rankdbg.common.system.link import Link
from rankdbg.errors import RankdbgError
from rankdbg.hub.core.options import Options
from rankdbg.hub.core.readings import Reading, Sample
from rankdbg.hub.server.calls import CallServer
from rankdbg.hub.server.collector import Collector
from rankdbg.hub.server.hub import Identity, build_hub
from rankdbg.hub.server.requests import NO_ANSWER
from rankdbg.report.excerpts import add_sources
from support.simulation import place

HELLO = {"type": "hello", "host": "gpu1", "pid": 1, "command": "job.py", "name": "", "launch": "1"}
HELLO |= {"parent": None, "launcher": False}


@pytest.fixture(autouse=True)
def state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


class Job:
    """`answers` has a function for each request, from the rank to its reply's fields."""

    def __init__(self, link, relay):
        self.hub, self.relay = build_hub(Identity("job", ["train"]), Options(), link, remote="gpu1"), relay
        self.answers = {"ping": lambda rank: {"result": None}}
        self.running = asyncio.create_task(self.hub.run(redial=None))
        self.answering = asyncio.create_task(self._answer())

    def say(self, rank, message):
        self.relay.send({"type": "from", "process": rank, "message": message})

    async def settle(self):
        """Returns once the hub has read all that was said."""
        await self.hub.router.ask_about_files(requests.REAL_PATHS, [])

    @property
    def ranks(self):
        return self.hub.session.table.live_ranks()

    async def snapshot(self):
        """Of ranks that have stood still for a minute."""
        hub = self.hub
        readings = {rank: Reading(Sample(60, rank.wait), 0, 0) for rank in self.ranks}
        return await Collector(hub.session, hub.requests, hub.unresponsive, []).of_live_job(readings, {}, 60)

    async def _answer(self):
        async for message in self.relay:
            if message["type"] == "files" and message["ask"] == "real":
                self.relay.send({"type": "files", "id": message["id"], "result": []})
            elif message["type"] == "to" and (answer := self.answers.get(message["message"].get("method"))):
                for rank in message["processes"]:
                    self.say(rank, {"type": "reply", "id": message["message"]["id"], **answer(rank)})


def with_three_ranks(test):
    async def run(**arguments):
        with contextlib.ExitStack() as stack:
            links = [await Link.over(end) for end in socket.socketpair()]
            for link in links:
                stack.callback(link.close)
            job = Job(*links)
            for rank in range(3):
                job.say(rank, {**HELLO, "claim": {"rank": rank, "size": 3}})
            await job.settle()
            await test(job, **arguments)

    wrapper = functools.wraps(test)(lambda **arguments: asyncio.run(run(**arguments)))
    wrapper.__signature__ = inspect.signature(functools.partial(test, None))
    return wrapper


@with_three_ranks
async def test_a_lost_link_is_not_taken_for_a_missing_file(job):
    files = job.hub.files
    under_way = asyncio.create_task(files.source("/job.py"))
    await job.settle()
    job.relay.close()
    for question in (
        under_way,
        files.source("/job.py"),
        files.users_path(__file__),
        files.settle("/", [], []),
    ):
        with pytest.raises(RankdbgError, match="cannot be reached") as raised:
            await question
        assert raised.value.code == "host-lost"


@with_three_ranks
async def test_each_way_of_getting_no_answer_has_its_code(job):
    threads = [rank.main for rank in job.ranks]
    asking = asyncio.create_task(job.hub.requests.ask(threads, requests.POSITION({}), None))
    assert (await job.hub.requests.ask(threads, requests.POSITION({}), 0))[0].error["code"] == "no-answer"
    await job.settle()
    job.say(0, {"type": "left"})
    job.relay.close()
    assert [each.error["code"] for each in await asking] == ["process-exited", "host-lost", "host-lost"]


@with_three_ranks
async def test_a_request_that_is_too_large_is_refused_and_the_link_survives(job):
    threads = [rank.main for rank in job.ranks]
    with pytest.raises(RankdbgError) as raised:
        await job.hub.requests.ask(threads, requests.FIND_FILE({"name": "x" * MAX_MESSAGE_BYTES}), None)
    assert (raised.value.code, job.hub.requests.busy_processes()) == ("too-large", [])
    assert [each.error for each in await job.hub.requests.ask(threads, requests.PING({}), None)] == [None] * 3


@with_three_ranks
async def test_a_message_that_the_hub_fails_on_costs_only_itself(job, tmp_path):
    job.say(0, {"type": "stopped"})
    await job.settle()
    job.relay.send_encoded(b"no JSON\n")
    await job.running
    log = (tmp_path / "rankdbg/logs/job.log").read_text()
    assert "Handling a message failed\nTraceback" in log
    assert "ProtocolError: a message is not valid JSON" in log


@with_three_ranks
async def test_a_fault_in_the_background_reaches_the_jobs_log(job, tmp_path):
    job.hub.files.cells = None
    job.say(0, {"type": "loaded", "files": ["/job.py"], "edited": []})
    await job.settle()
    await job.hub.files.revisions.edits()
    assert "Reading the job's files failed" in (tmp_path / "rankdbg/logs/job.log").read_text()


def frames(*lines):
    return [{**place(line), "library": False} for line in lines]


@with_three_ranks
async def test_ranks_with_one_digest_are_one_cohort(job):
    def evidence(rank):
        record = {"stack": frames(5 + rank % 2), "threads": [], "progress": {}, "ops": []}
        return {"result": {"digest": str(rank % 2), "record": record}}

    job.answers["evidence"] = evidence
    cohorts = (await job.snapshot())["cohorts"]
    assert [(each["ranks"], each["stack"]) for each in cohorts] == [("0,2", frames(5)), ("1", frames(6))]


@pytest.mark.parametrize(
    ("stack", "on_device", "state"),
    [
        ((9, 7), False, "running"),
        ((9, 5), False, "waiting"),
        ((), False, "waiting"),
        ((9, 7), True, "waiting"),
    ],
)
@with_three_ranks
async def test_a_silent_ranks_last_wait_holds_unless_its_stack_has_left_it(job, stack, on_device, state):
    call = {"op": "barrier", "group": "", "peers": "0-2", "key": "0", "seq": 1, "called_at": place(5)}
    wait = {**call, "place": place(5), "on_device": on_device}
    job.say(0, {"type": "activity", "wait": wait, "progress": {"0": 1}, "epoch": 0})
    await job.settle()
    thread = {"name": "MainThread", "stack": frames(*stack), "holds_gil": True}
    job.answers[requests.EVIDENCE.name] = lambda rank: {"error": NO_ANSWER}
    job.answers[requests.CRASH_BUFFER.name] = lambda rank: {"result": []}
    job.answers[requests.EXTERNAL_STACKS.name] = lambda rank: {"result": [thread]}
    job.answers[requests.NATIVE_STACKS.name] = lambda rank: {"error": NO_ANSWER}
    first = (await job.snapshot())["cohorts"][0]
    assert (first["state"], bool(first["wait"]), first["is_moving"]) == (state, state == "waiting", False)


@with_three_ranks
async def test_a_client_that_leaves_before_its_calls_are_answered_leaves_nothing_behind(job):
    client, served = [await Link.over(end) for end in socket.socketpair()]
    asked = {
        "hello": {"protocol": PROTOCOL, "release": ""},
        "attach": None,
        "configure": {"just_my_code": False},
        "add_breakpoint": {"file": "/job.py", "line": 1},
    }
    reading, has_left = asyncio.Event(), asyncio.Event()

    async def complete(spec):
        reading.set()
        await has_left.wait()
        return spec

    job.hub.files.complete = complete
    serving = asyncio.create_task(CallServer(job.hub, served).serve())
    for number, (method, params) in enumerate(asked.items()):
        client.send({"id": number, "method": method, "params": params})
    await reading.wait()
    client.close()
    while job.hub.events.clients:
        await job.settle()
    has_left.set()
    await serving
    await job.settle()
    session = job.hub.session
    assert (session.has_client, session.options.just_my_code, session.breakpoints.all()) == (False, True, [])


def test_a_secret_where_a_long_line_is_cut_does_not_reach_the_report():
    snapshot = {"cohorts": [], "sources": {}}

    async def read(file):
        return f"a\nb\n{' ' * 285}hf_{'x' * 30}{' ' * 50}\nd\ne\nf"

    asyncio.run(add_sources(snapshot, read, [{"file": "/job.py", "line": 4}]))
    cut = f"{' ' * 285}<secret>{' ' * 7}"
    assert snapshot["sources"] == {"/job.py": {"2": "b", "3": cut, "4": "d", "5": "e", "6": "f"}}
