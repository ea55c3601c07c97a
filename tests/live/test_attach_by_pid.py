"""`attach --pid`, on jobs that were started without rankdbg."""

import json
import os
import shutil
import sys

import pytest

from rankdbg.api import sync
from rankdbg.errors import UsageError
from support.edits import saving
from support.sandbox import PATIENCE, lines_of, places, plain_ranks, require, values
from support.terminal import Terminal

TIMES = int(os.environ.get("TEST_ATTACHES", "5"))


@pytest.fixture
def python():
    require(shutil.which("gdb"), "gdb")
    return sys.executable


def attach(box, job, *commands, options=()):
    flags = [word for each in commands for word in ("-x", each)]
    run = box.rankdbg("attach", "--pid", job.process.pid, "--json", *options, *flags)
    assert run.status == 0 and "goes on without it" not in run.err, run.err
    return run


SPINNING = """
import os, sys

def work(total):
    return total + 1  # @work

print("begun", flush=True)
total, is_over = 0, False
while not is_over:
    total = work(total)
print("traced", sys.gettrace(), work(1), sys.modules["threading"].main_thread().native_id == os.getpid())
"""


def test_a_busy_process_gets_the_whole_session_twice(box, python):
    program = box.write(SPINNING)
    job = box.spawn([python, program])
    job.stdout.wait_for("begun")
    first = attach(box, job, "p total >= 0", "next", "quit", options=["-b", program.at("work")])
    assert (values(first.answers[0]), "The job runs on" in first.err) == ({0: "True"}, True)
    commands = [saving(box, program, "total + 1", "total + 2"), "reload", "!globals().update(is_over=True)"]
    assert "attach --pid" in attach(box, job, *commands, "detach").answers[-1]["message"]
    assert (job.finish().status, job.out.splitlines()[-1], job.err) == (0, "traced None 3 True", "")


@pytest.mark.matrix
def test_quit_does_not_offer_to_end_the_job(box, python):
    job = box.spawn([python, box.write(SPINNING)])
    job.stdout.wait_for("begun")
    terminal = Terminal(box, "attach", "--pid", job.process.pid)
    terminal.wait_for_prompt()
    terminal.press("quit\r")
    assert terminal.wait_for("End the job|The job runs on")[0] == "The job runs on"


@pytest.mark.matrix
def test_edits_that_were_saved_before_each_attach(box, python):
    program = box.write(SPINNING.replace("(total):", "(total, by=1):").replace("total + 1", "total + by"))
    job = box.spawn([python, program])
    job.stdout.wait_for("begun")
    text = program.path.read_text().replace("def work", "import math\ndef ten(): return 10\n\ndef work")
    program.path.write_text(text.replace("total + by", "math.floor(total + by * ten())"))
    reloaded, result = attach(box, job, "reload", "p work(0)").answers
    (file,) = reloaded["groups"][0]["files"]
    assert (file["changed"], file["added"], values(result)) == (["work"], ["math", "ten"], {0: "10"})
    program.path.write_text(program.path.read_text().replace("by=1", "by=2"))
    attach(box, job, "reload", "!globals().update(is_over=True)")
    assert (job.finish().status, job.out.splitlines()[-1]) == (0, "traced None 21 True")
    assert json.loads(box.rankdbg("ps", "--json").out) == {"jobs": []}


WAITING = """
import datetime, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
rank, x, is_held = dist.get_rank(), torch.ones(2), True
for _ in range(3):
    dist.all_reduce(x)
if rank < 2:  # gloo's own count has these too
    dist.recv(x, 0) if rank else dist.send(x, 1)
work = None if rank == 1 else dist.all_reduce(x, async_op=True)
print("begun", flush=True)
while rank == 1 and is_held:
    time.sleep(0.1)  # @held
work.wait() if work else dist.all_reduce(x)  # @waits
dist.barrier()  # @after
print("rank", rank, "has", x.tolist(), flush=True)
"""


@pytest.mark.torch
def test_ranks_that_are_blocked_in_a_collective(box, python):
    program = box.write(WAITING)
    job = box.spawn(plain_ranks(3, program, python, fresh=True))
    job.stdout.wait_for("begun", 3)
    commands = [
        "status",
        "compare rank",
        "rank 1",
        "!is_held = False",
        f"break {program.at('after')}",
        "continue",
    ]
    run = attach(box, job, *commands, "ranks 0", "next", "clear")
    status, compared, *_, after, _, stepped, _ = run.answers
    waiting = next(each for each in status["groups"] if each["state"] == "waiting")
    assert (waiting["ranks"], waiting["line"]) == ([0, 2], program.line("waits"))
    assert (waiting["detail"], len(compared["groups"])) == ("waiting in all_reduce for rank 1", 3)
    assert places(after) == dict.fromkeys(range(3), ("stopped", program.line("after")))
    assert places(stepped)[0] == ("stopped", program.line("after") + 1)
    assert "began before the attach, so its timeout cannot be lifted" in run.err
    assert (job.finish().status, job.out.count("has [81.0, 81.0]")) == (0, 3)


TRAINING = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer, steps = torch.optim.SGD(model.parameters(), 1e-4), int(os.environ.get("STEPS", 10**9))
for step in range(steps):
    model(torch.randn(8, 64)).sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    is_over = torch.tensor(float(os.path.exists("end") and steps == 10**9))
    dist.all_reduce(is_over)
    step or print("begun", flush=True)
    if is_over:
        break
print(f"rank {dist.get_rank()} ran {step + 1} to {model.module.weight.sum().item().hex()}\\n", end="")
"""


@pytest.mark.torch
@pytest.mark.timeout(60 + 20 * TIMES)
def test_many_attaches_leave_the_result_unchanged(box, python):
    command = plain_ranks(2, box.write(TRAINING), python, fresh=True)
    job = box.spawn(command)
    job.stdout.wait_for("begun", 2)
    for _ in range(TIMES):
        status, why = attach(box, job, "status", "why").answers
        assert (set(places(status)), why["findings"]) == ({0, 1}, [])
    (box.folder / "end").touch()
    (result,) = lines_of(0, job.finish().out)
    assert lines_of(0, box.spawn(command, env={"STEPS": result.split()[3]}).finish().out) == [result]


def test_with_no_gdb_it_says_how_to_get_one_and_looks_from_outside(box):
    job = box.spawn(["python", box.write("import time\nprint('begun', flush=True)\ntime.sleep(600)")])
    job.stdout.wait_for("begun")
    only_ours = {"PATH": os.path.dirname(sys.executable)}
    run = box.rankdbg("attach", "--pid", job.process.pid, "--json", "-x", "status", env=only_ours)
    assert (run.status, "conda install" in run.err, job.process.poll()) == (125, True, None)
    assert json.loads(run.out)["snapshot"]["cohorts"][0]["stack"][0]["line"] == 3


NATIVE = """
import ctypes
def wait(_):
    print("begun", flush=True)
    ctypes.PyDLL(None).sleep(600)
sorted([0], key=wait)
"""


@pytest.mark.matrix
def test_where_native_shows_c_between_the_frames_of_python(box):
    job = box.start("run", "python", box.write(NATIVE))
    job.stdout.wait_for("begun")
    (where,) = box.rankdbg("attach", "--gather=0", "--json", "-x", "where native").answers
    names = [each["function"] for each in where["groups"][0]["stack"]]
    assert names.index("sleep") < names.index("wait") < names.index("<module>")


@pytest.mark.matrix
def test_the_api_neither_ends_such_a_job_nor_claims_to_know_its_status(box, inside_the_box, python):
    job = box.spawn([python, box.write(SPINNING + "sys.exit(3)\n")])
    job.stdout.wait_for("begun")
    with sync.attach(pid=job.process.pid, timeout=PATIENCE) as attached:
        with pytest.raises(UsageError, match="does not end it"):
            attached.terminate(timeout=PATIENCE)
        attached.pause(timeout=PATIENCE)
        attached.evaluate("globals().update(is_over=True)")
        attached.resume()
        assert (attached.wait_for_stop(PATIENCE), attached.exit_status) == (None, None)
    assert job.finish().status == 3


def test_the_api_attaches_by_pid_and_leaves_the_job_running(box, inside_the_box, python):
    job = box.spawn([python, box.write(SPINNING)])
    job.stdout.wait_for("begun")
    with sync.attach(pid=job.process.pid, timeout=PATIENCE) as attached:
        attached.pause(timeout=PATIENCE)
        attached.evaluate("globals().update(is_over=True)")
    assert (job.finish().status, job.out.splitlines()[-1]) == (0, "traced None 2 True")


@pytest.mark.matrix
def test_a_launcher_is_recognised_behind_pythons_own_options(box, python):
    launcher = box.write("import subprocess, sys\nsubprocess.run([sys.executable, sys.argv[1]])", "torchrun")
    job = box.spawn([python, "-W", "ignore", launcher, box.write(SPINNING)])
    job.stdout.wait_for("begun")
    total, _ = attach(box, job, "p total >= 0", "!globals().update(is_over=True)").answers
    assert (values(total), job.finish().status) == ({0: "True"}, 0)
