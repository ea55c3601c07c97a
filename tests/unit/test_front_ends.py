"""The console, DAP and the client's link, on a hub with scripted ranks."""

import asyncio
import json
import socket

import pytest

from rankdbg.api import RankdbgError, RankGroup, directory
from rankdbg.api.client import Client
from rankdbg.common.client import calls
from rankdbg.common.system.link import Link
from rankdbg.frontends.dap import advice
from support.editor import RefusedError
from support.samples import RELEASED
from support.sandbox import places, values
from support.scripted import ScriptedJob

SILENT = {"code": "no-answer", "message": "it is busy", "fix": ""}


@pytest.fixture
def job(inside_the_box, box, monkeypatch):
    return ScriptedJob(box, monkeypatch, 3)


def error_of(editor, command, **arguments):
    seq = editor.send(command, **arguments)
    return editor.take(lambda message: message.get("request_seq") == seq)["body"]["error"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("until x", "usage"),
        ("rank 7", "not-found"),
        ("clear 9", "not-found"),
        ("break gone.py:1", "not-found"),
        ("break 99", "usage"),
        ("ranks 7", "refused"),
        ("up", "refused"),
    ],
)
def test_a_command_that_fails_has_a_code(job, line, code):
    answer = job.json(line)
    assert (answer["ok"], answer["code"], answer["error"]) == (False, code, job.text(line))


def test_after_the_end_a_command_says_so(job):
    assert places(job.json("continue")) == dict.fromkeys(range(3), ("exited", None))
    assert job.json("p line")["code"] == "job-ended"


@pytest.mark.parametrize("line", ["p 6 // RANK", "compare 6 // RANK"])
def test_each_group_that_fails_has_its_own_code(job, line):
    job.relay.failures[2] = SILENT
    raised, fine, silent = job.json(line)["groups"]
    assert (raised["code"], fine) == ("exception", {"ranks": [1], "value": "6"})
    assert silent == {"ranks": [2], "error": "it is busy", "code": "no-answer"}


def test_compare_keeps_to_the_narrowed_ranks(job):
    assert job.json("compare RANK")["sparkline"] == "▁▅█"
    job.json("ranks 1-2")
    assert values(job.json("compare RANK")) == {1: "1", 2: "2"}
    assert job.text("compare line") == "ranks 1-2: 2\nIdentical on all of them."


@pytest.mark.matrix
def test_thousands_of_ranks_share_one_answer(inside_the_box, box, monkeypatch):
    job = ScriptedJob(box, monkeypatch, 4096)
    assert job.text("p line") == "ranks 0-4095: 2"
    assert job.api.evaluate("RANK > 0") == [RankGroup((0,), "False"), RankGroup((*range(1, 4096),), "True")]


def test_an_answer_that_is_too_large_costs_only_itself(job, monkeypatch):
    monkeypatch.setattr("rankdbg.common.system.link.MAX_MESSAGE_BYTES", 20_000)
    assert job.json("p 'x' * 10_000")["code"] == "too-large"
    assert values(job.json("p line")) == dict.fromkeys(range(3), "2")


def test_daps_error_id_follows_the_code(job):
    editor = job.editor()
    errors = [
        error_of(editor, "stackTrace"),
        error_of(editor, "stackTrace", threadId=77),
        error_of(editor, "exceptionInfo", threadId=1),
        error_of(editor, "evaluate", expression="nope"),
        error_of(editor, "evaluate", expression="nope", context="repl"),
        error_of(editor, "evaluate", expression=":rank 7", context="repl"),
    ]
    assert [error["id"] for error in errors] == [2, 3, 4, 5, 5, 3]
    assert "`threadId`" in errors[0]["variables"]["_text"]


def test_what_the_debug_console_advises_can_be_typed_there(job):
    editor = job.editor()

    def answer(line):
        return editor.request("evaluate", expression=line, context="repl")["result"]

    with pytest.raises(RefusedError, match="`:status` lists the ranks"):
        answer(":rank 7")
    with pytest.raises(RefusedError, match="Use `:up` or `:up 2`"):
        answer(":up x")
    assert answer("!line") == "ranks 0-2: 2"
    assert answer(":p '`up`'") == "ranks 0-2: '`up`'"
    answer(":ranks 1")
    assert "`:ranks all` undoes that" in answer(":status")
    assert "`ranks all` undoes that" in job.text("status")


def test_only_a_command_gets_a_colon():
    others = "`step N`, `source /etc/profile`, `rankdbg stop`, `:n`"
    assert advice.with_colons(f"{others} and `step`") == f"{others} and `:step`"


def test_null_stands_for_an_argument_that_is_left_out(job):
    editor = job.editor(pathMappings=None, justMyCode=None)
    wanted = [{"line": 5, "condition": None, "hitCondition": None, "logMessage": None, "column": None}]
    source = {"path": str(job.program), "sourceReference": None}
    assert editor.request("setBreakpoints", source=source, breakpoints=wanted)["breakpoints"][0]["verified"]
    editor.request("setExceptionBreakpoints", filters=None)
    assert editor.request("stackTrace", threadId=1, startFrame=None, levels=None)["totalFrames"] == 1
    assert editor.request("evaluate", expression="line", frameId=None, context=None)["result"] == "2"


def test_a_wrong_mapping_is_named(job):
    with pytest.raises(RefusedError, match="remoteRoot"):
        job.editor(pathMappings=[{"localRoot": "/here"}])


@pytest.mark.parametrize("first", [0, 1])
def test_lines_and_columns_count_as_the_editor_says(job, first):
    editor = job.editor({"linesStartAt1": bool(first), "columnsStartAt1": bool(first)})
    assert (editor.top(1)["line"], editor.top(1)["column"]) == (first + 1, first)
    wanted = {"source": {"path": str(job.program)}, "breakpoints": [{"line": first + 4}]}
    assert editor.request("setBreakpoints", **wanted)["breakpoints"][0]["line"] == first + 4
    editor.step("continue", 1)
    assert editor.evaluate(1, "line")["result"] == "5"
    completed = editor.request("completions", text="R\nlix", line=first + 1, column=first + 2)
    assert completed["targets"] == [{"label": "line", "length": 2}]


@pytest.mark.parametrize(
    ("root", "uri"),
    [("/my 项目", "file:///my%20%E9%A1%B9%E7%9B%AE/job.py"), ("C:\\a b", "file:///C:/a%20b/job.py")],
)
def test_an_editor_that_speaks_in_uris_gets_them(job, box, root, uri):
    editor = job.editor(
        {"pathFormat": "uri"}, pathMappings=[{"localRoot": root, "remoteRoot": str(box.folder)}]
    )
    assert editor.top(1)["source"]["path"] == uri
    editor.request("setBreakpoints", source={"path": uri}, breakpoints=[{"line": 5}])
    assert [(each.file, each.line) for each in job.api.breakpoints()][1] == (str(job.program), 5)


def test_a_remote_root_of_a_dot_is_the_jobs_folder_and_not_the_adapters(job, monkeypatch):
    monkeypatch.chdir("/")
    editor = job.editor(pathMappings=[{"localRoot": "/laptop", "remoteRoot": "."}])
    assert editor.top(1)["source"]["path"] == "/laptop/job.py"


def test_a_client_of_another_protocol_can_only_list_explain_and_end_the_job(job):
    async def call_all(*methods):
        link = Link(*await asyncio.open_unix_connection((await directory.find(None)).socket))
        for number, method in enumerate(methods):
            link.send({"id": number, "method": method, "params": {}})
        replies = [await link.receive() for _ in methods]
        link.close()
        return replies

    described, refused, unknown, ended = job.run(call_all("describe", "resume", "teleport", "terminate"))
    assert (described["result"]["state"], ended["result"]) == ("stopped", None)
    assert "this one cannot debug it" in refused["error"] == unknown["error"]


@pytest.mark.parametrize(
    ("greeting", "release"),
    [
        ({"error": "rankdbg's hub failed at hello: AttributeError()"}, "0.1.0"),
        ({"result": {"protocol": calls.PROTOCOL + 1, "release": "7.0"}}, "7.0"),
    ],
)
def test_a_hub_of_another_protocol_is_named_and_still_explains_its_job(greeting, release):
    report = json.loads((RELEASED / "page.json").read_text())

    async def hub(link):
        async for call in link:
            link.send({"id": call["id"], **{"hello": greeting, "why": {"result": report}}[call["method"]]})
        link.close()

    async def session():
        ours, theirs = [await Link.over(end) for end in socket.socketpair()]
        serving = asyncio.create_task(hub(theirs))
        client = await Client.over(ours)
        with pytest.raises(RankdbgError, match=rf"another rankdbg \({release}\)"):
            await client.resume()
        assert (await client.why())["findings"][0]["message"] == report["findings"][0]["message"]
        await client.close()
        await serving

    asyncio.run(session())
