"""`rankdbg dap`, as an editor starts it."""

import json
import sys

import pytest

from support.editor import RefusedError, adapter, launch
from support.sandbox import BIN, ODD_WORDS, plain_ranks, starts_in, still_alive


@pytest.mark.matrix
def test_a_written_entry_runs_through_the_shim(box):
    job = box.copy("started.py")
    box.write('exec python started.py "$@"', "go.sh")
    assert box.rankdbg("config", "--ranks", "0", "bash", "go.sh", *ODD_WORDS).status == 0
    entry = json.loads((box.folder / ".vscode/launch.json").read_text())["configurations"][0]
    shim = entry["debugAdapterPath"].replace("${workspaceFolder}", str(box.folder))
    # A Python without rankdbg, and a PATH without it.
    editor = adapter(box, [sys.executable, "-S", shim, "--log-dir", "."], env={**box.env, "PATH": "/nowhere"})
    launch(box, editor, **entry).run_to(job, "start")
    assert editor.finish(job) == 0
    assert starts_in(editor.run.finish().out)[0]["args"] == ODD_WORDS
    assert editor.process.wait() == 0


def test_the_shim_says_when_rankdbg_is_missing(box):
    box.call("config", "python", box.copy("started.py"))
    shim = box.folder / ".vscode/rankdbg_adapter.py"
    editor = adapter(box, [sys.executable, "-S", shim], env={"PATH": "/nowhere", "HOME": str(box.folder)})
    with pytest.raises(RefusedError, match="needs rankdbg"):
        editor.initialize()


@pytest.mark.torch
@pytest.mark.parametrize("start", [{"module": "torch.distributed.run"}, {"program": str(BIN / "torchrun")}])
def test_an_entry_for_debugpy_works_as_it_is(box, start):
    job = box.copy("started.py")
    box.write("\ufeffMY_FILE='from file'\r\nMY_BOTH=file\r\n", ".env")
    (box.folder / "sub").mkdir()
    args = ["--standalone", "--nproc_per_node", 2, "../started.py", "a b"]
    editor = launch(box, **start, args=args, env={"MY_BOTH": "entry"}, cwd=str(box.folder / "sub"))
    editor.run_to(job, "start", ranks=2)
    assert editor.finish(job) == 0
    expected = {
        "args": ["a b"],
        "cwd": str(box.folder / "sub"),
        "env": {"MY_FILE": "from file", "MY_BOTH": "entry"},
    }
    assert starts_in(editor.run.finish().out) == [expected] * 2


def test_with_no_terminal_the_output_goes_to_the_console(box):
    job = box.write("print('模型 is out')\nprint(2)  # @second")
    editor = launch(box, program=str(job), console="internalConsole")
    editor.run_to(job, "second")
    assert "模型 is out" in "".join(body["output"] for body in editor.events("output"))
    assert editor.finish(job) == 0


@pytest.mark.matrix(but=["terminate"])
@pytest.mark.parametrize("request_", ["terminate", "disconnect"])
def test_stop_ends_the_whole_job(box, request_):
    job = box.copy("count.py")
    editor = launch(box, command=plain_ranks(2, job))
    editor.run_to(job, "call", ranks=2)
    processes = editor.run.tree()
    editor.request(request_)
    editor.event("terminated")
    editor.run.finish()
    assert not still_alive(processes)


@pytest.mark.matrix(but=["True"])
@pytest.mark.parametrize("is_configured", [False, True])
def test_the_job_outlives_the_adapter(box, is_configured):
    job = box.copy("started.py")
    editor = launch(box, program=str(job))
    if is_configured:
        editor.run_to(job, "start")
    editor.process.kill()
    assert len(starts_in(editor.run.finish().out)) == 1


def test_run_without_debugging_never_stops(box):
    job = box.write("raise SystemExit(3)  # @line")
    editor = launch(box, program=str(job), noDebug=True)
    editor.set_breakpoints(job, "line")
    editor.request("configurationDone")
    assert editor.event("exited")["exitCode"] == 3


@pytest.mark.matrix(but=["--rnks", "no such file"])
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "names nothing to run"),
        ({"program": "gone.py"}, "no such file"),
        ({"module": "a", "program": "b"}, "both"),
        ({"command": ["true"], "cwd": "/no/such"}, "no such folder"),
        ({"command": ["true"], "options": ["--rnks", "0"]}, "--rnks"),
        ({"command": ["true"], "options": ["--ranks", "x"]}, "not a set of ranks"),
        ({"command": ["true"], "args": [["a"]]}, "list of strings"),
    ],
)
def test_a_wrong_entry_is_explained(box, entry, message):
    with pytest.raises(RefusedError, match=message):
        launch(box, **entry)


@pytest.mark.matrix
def test_the_attach_entry_finds_the_job_with_no_port(box):
    job = box.copy("count.py")
    with pytest.raises(RefusedError, match="no job"):
        adapter(box).attach(listen={"port": 0})
    run = box.start("run", "--listen", "0", "python", job)
    run.stderr.wait_for("listening")
    editor = adapter(box).attach(listen={"port": 0})
    editor.run_to(job, "call")
    editor.request("disconnect")
    assert run.finish().status == 0


def test_map_serves_an_editor_on_another_machine(box):
    job = box.copy("count.py")
    run = box.start("run", "--listen", "0", "--map", "C:\\code=.", "python", job)
    run.stderr.wait_for("listening")
    editor = adapter(box).attach()
    source = {"path": "C:\\code\\count.py"}
    editor.request("setBreakpoints", source=source, breakpoints=[{"line": job.line("call")}])
    editor.request("configurationDone")
    assert editor.top(editor.event("stopped")["threadId"])["source"]["path"] == source["path"]


LIBRARY = "def work():\n    first = 1\n    second = 2\n    return first + second  # @line\n"


def test_a_breakpoint_in_a_copy_names_the_file_that_was_loaded(box):
    copy, loaded = box.write(LIBRARY, "src/lib.py"), box.write(LIBRARY, "lib.py")
    run = box.debug(["python", box.write("import lib; lib.work()")], "status", breaks=[copy.at("line")])
    assert f"is in {copy}, but the job has loaded {loaded}" in run.err
    assert f"No rank loaded that file. Did you mean {loaded}?" in run.err


def test_a_file_edited_after_it_was_loaded_is_pointed_out(box):
    library = box.write(LIBRARY, "lib.py")
    job = box.write("import lib; breakpoint(); lib.work()")
    editor = launch(box, program=str(job))
    editor.request("configurationDone")
    editor.event("stopped")
    box.write("import os\n" + LIBRARY, "lib.py")
    editor.set_breakpoints(library, "line")
    assert str(library) in editor.output("has changed since the job loaded it")


def test_a_loaded_file_gets_no_warning(box):
    job = box.write("if False:\n    pass\ndef f():\n    return 1  # @never\n")
    run = box.debug(["python", job], "status", breaks=[job.at("never")])
    assert "never stopped the job. The file was loaded" in run.err
    assert " loaded " not in run.err


def test_with_no_terminal_each_notice_comes_once(box):
    job = box.write("pass  # @logged\npass  # @stop")
    editor = launch(box, program=str(job), console="internalConsole")
    points = [{"line": job.line("logged"), "logMessage": "it is {6 * 7}"}, {"line": job.line("stop")}]
    editor.request("setBreakpoints", source={"path": str(job)}, breakpoints=points)
    editor.request("configurationDone")
    editor.event("stopped")
    assert editor.finish(job) == 0
    assert "".join(body["output"] for body in editor.events("output")) == "rank 0: it is 42\n"


@pytest.mark.matrix
def test_with_no_terminal_the_summary_comes_before_the_session_ends(box):
    editor = launch(box, program=str(box.write("pass")), options=["--trace", "t"], console="internalConsole")
    editor.request("configurationDone")
    editor.event("terminated")
    assert "Nothing was traced" in "".join(body["output"] for body in editor.events("output"))


@pytest.mark.matrix
def test_a_note_names_commands_as_the_debug_console_takes_them(box):
    job = box.write("def work():\n    raise ValueError\nwork()")
    editor = launch(box, program=str(job), options=["--retry", "work"])
    editor.request("configurationDone")
    assert "type `:reload` and `:retry`. `:continue` lets" in editor.output("The call is held")


@pytest.mark.matrix
def test_a_hint_names_commands_as_the_debug_console_takes_them(box):
    job = box.write("big = list(range(100_000))\npass  # @here")
    editor = launch(box, command=plain_ranks(2, job))
    editor.run_to(job, "here", ranks=2)
    for line in ("big", ":p big"):
        assert editor.evaluate(1, line, "repl")["result"].endswith("`:compare` checks the content.")
