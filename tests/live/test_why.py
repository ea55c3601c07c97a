"""Hangs and crashes of real jobs."""

import json
import os

import pytest

from support.bugs import FAILURES, HANGS, assert_stored_is_true
from support.editor import listen
from support.sandbox import free_port, plain_ranks, require, torchrun
from support.terminal import Terminal

QUICKLY = ["--hang-after", "2", "--report", "report.json"]


def findings(box):
    return json.loads((box.folder / "report.json").read_text())["findings"]


def blame(finding):
    return finding["kind"], finding["ranks"], [place["line"] for place in finding["where"]]


@pytest.mark.torch(but=["the_gil", "a_worker"])
@pytest.mark.parametrize("bug", HANGS)
def test_a_hang_gets_its_culprit(box, backend, bug):
    ranks, words = HANGS[bug]
    job = box.copy("bugs.py")
    run = box.rankdbg("run", *QUICKLY, "--on-hang", "abort", *plain_ranks(3, job), bug)
    (found,) = findings(box)
    assert (run.status, found["kind"], found["ranks"]) == (124, "hang", ranks)
    assert job.line(bug) in blame(found)[2]
    assert words in found["message"]
    assert found["message"] in run.err
    if backend == "gloo":
        assert_stored_is_true(box, bug)


@pytest.mark.torch
@pytest.mark.parametrize("bug", FAILURES)
def test_a_failure_gets_its_first_cause(box, backend, bug):
    kind, words = FAILURES[bug]
    job = box.copy("bugs.py")
    status, options = 1, ["--report", "report.json"]
    if (bug, backend) == ("another_shape", "nccl") or (bug == "an_exit" and backend != "gloo"):
        status, kind, options = 124, "hang", [*QUICKLY, "--on-hang=abort"]  # a kernel just waits
    run = box.rankdbg("run", *options, *torchrun(3, job, bug))
    (found,) = findings(box)
    assert (run.status, found["kind"], found["ranks"]) == (status, kind, [1])
    assert job.line(bug) in blame(found)[2] or bug == "a_kill"
    assert words in found["message"]
    assert found["message"] in box.call("why", "report.json").out
    if backend == "gloo":
        assert_stored_is_true(box, bug)


def test_a_rank_that_dies_without_a_word_leaves_its_line_and_its_calls(box):
    job = box.copy("bugs.py")
    box.rankdbg("run", "--report", "report.json", *plain_ranks(3, job), "a_segfault")
    kind, ranks, lines = blame(*findings(box))
    assert (kind, ranks, lines[0]) == ("crash", [1], job.line("a_segfault"))
    assert_stored_is_true(box, "a_segfault")


def test_the_oom_killer_is_named(box):
    root = next(
        (each for each in ("/sys/fs/cgroup/memory", "/sys/fs/cgroup") if os.access(each, os.W_OK)), None
    )
    group = f"{require(root, 'a cgroup of its own')}/{box.runtime.name}"
    os.mkdir(group)
    box.cleanups.callback(os.rmdir, group)
    for name in sorted(
        {"memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"} & set(os.listdir(group))
    ):
        with open(f"{group}/{name}", "w") as limit:
            limit.write("50M")
    grow = "import time\nkept = [(b'x' * 10**6, time.sleep(0.01)) for _ in range(1000)]"
    job = box.write(f"open('{group}/cgroup.procs', 'wb', 0).write(b'0')\n{grow}")
    told = box.rankdbg("run", "python", job).err
    assert "Rank 0 was killed by the OOM killer" in told
    assert "s before its end, its memory was" in told


@pytest.mark.torch
def test_a_rank_that_never_joined(box):
    variables = ["WORLD_SIZE=2", "RANK=0", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    box.rankdbg("run", *QUICKLY, "--on-hang=abort", "env", *variables, "python", box.copy("bugs.py"))
    assert blame(*findings(box)) == ("hang", [1], [])


@pytest.mark.torch
def test_a_node_that_was_never_started(box):
    command = ["torchrun", "--nnodes=2", "--nproc-per-node", "2", f"--master-port={free_port()}", "job.py"]
    run = box.rankdbg("run", *QUICKLY, "--on-hang=abort", *command)
    assert (run.status, blame(*findings(box))) == (124, ("hang", [2, 3], []))


@pytest.mark.torch
def test_a_slow_rank_and_a_long_checkpoint_get_notes(box, backend):
    run = box.start("run", *QUICKLY, "--on-hang=abort", *plain_ranks(3, box.copy("bugs.py")), "a_slow_rank")
    for rank, go in ((1, "computed"), (2, "written")):
        run.stderr.wait_for(
            f"Rank {rank} is slow but moving.* wait in {'barrier' if rank == 2 else 'all_reduce'}"
        )
        assert json.loads(box.rankdbg("why", "--json").out)["findings"] == []
        (box.folder / go).touch()
    assert (run.finish().status, findings(box)) == (0, [])


@pytest.mark.torch
def test_a_paused_rank_is_no_hang(box, backend):
    job = box.copy("bugs.py")
    command, breaks = [*plain_ranks(3, job), "a_late_wait"], [job.at("a_late_wait")]
    options = [*QUICKLY, "--on-hang=abort"]
    run = box.debug(command, "time.sleep(4)", "why", "quit", breaks=breaks, options=options, status=143)
    assert run.answers[1]["findings"] == findings(box) == []
    assert run.answers[1]["notes"][0].startswith("Rank 1 is paused")


@pytest.mark.torch
def test_why_keeps_a_hang_whose_pause_has_stopped_the_ranks_that_poll(box):
    command = [*plain_ranks(3, box.copy("bugs.py")), "a_late_wait"]
    run = box.debug(command, "why", "quit", options=QUICKLY, status=143)
    (found,) = run.answers[0]["findings"]
    assert (found["ranks"], "Ranks 0,2 wait in all_reduce" in found["message"]) == ([1], True)


@pytest.mark.torch
def test_a_hang_opens_the_prompt_at_the_culprit(box):
    terminal = Terminal(box, "run", "--hang-after=2", *plain_ranks(3, box.copy("bugs.py")), "another_op")
    terminal.wait_for_prompt("1")
    assert "They can never meet" in terminal.command("why")


@pytest.mark.torch
def test_why_in_an_editor_at_an_exception(box):
    _, editor = listen(box, [*plain_ranks(3, box.copy("bugs.py")), "an_exception"])
    editor.request("configurationDone")
    editor.event("stopped")
    assert editor.evaluate(2, ":why", "repl")["result"].startswith("crash: Rank 1 raised AssertionError")


@pytest.mark.torch
@pytest.mark.parametrize("bug", ["another_op", "a_worker"])
def test_a_job_without_rankdbg_is_examined_from_outside(box, bug):
    job = box.copy("bugs.py")
    run = box.spawn(torchrun(3, job, bug))
    run.stdout.wait_for("begun" if bug == "another_op" else "loading", times=3)
    before = run.tree()
    named = run.process if bug == "another_op" else before[0]  # the launcher, or any rank
    report = json.loads(box.rankdbg("why", "--json", "--pid", named.pid).out)
    kind, ranks, lines = blame(*report["findings"])
    assert (kind, ranks, job.line(bug) in lines) == ("hang", [1], True)
    assert "no log of collectives" in report["snapshot"]["unseen"][-1]
    assert {each.status() for each in before} <= {"sleeping", "running"}


@pytest.mark.torch
def test_a_report_holds_no_secret_and_is_written_for_a_healthy_job_too(box):
    reports = ["--report", "report.json", "--report", "deep/report.html"]
    command = [*plain_ranks(3, box.copy("bugs.py")), "an_exception", "--password=hunter22"]
    box.rankdbg("run", *reports, *command, env={"MY_TOKEN": "swordfish"})
    for name in reports[1::2]:
        text = (box.folder / name).read_text()
        assert "swordfish" not in text
        assert "hunter22" not in text
        assert "<b>bad</b> <secret>" in box.call("why", name).out
    box.rankdbg("run", *reports, "python", box.write("pass"))
    assert findings(box) == []


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"format": 2}', '{"format": 1, "findings": [{}]}'])
def test_a_file_that_is_no_report_is_refused(box, text):
    run = box.call("why", box.write(text, "report.json"))
    assert (run.status, "Traceback" in run.err) == (2, False)


@pytest.mark.torch
def test_an_exit_under_spawn_is_placed_in_the_users_code(box):
    job = box.write("""
        import sys, time, torch.multiprocessing as mp
        def main(rank):
            sys.exit("config missing") if rank else time.sleep(1000)  # @exit
        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
    """)
    said = f"Rank 1 exited with status 1 at job.py:{job.line('exit')} in main: config missing"
    assert said in box.rankdbg("run", "python", job).err
