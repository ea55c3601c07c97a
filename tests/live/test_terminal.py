"""The job's own terminal, Ctrl-Z, and parts of ours that are stopped or killed under it."""

import os
import shlex
import signal
import time

import psutil
import pytest

from support.lab import until
from support.parts import in_a_shell, parts, stand_in_for_ssh, title_of
from support.sandbox import plain_ranks
from support.terminal import Terminal

EPOCHS = """
    import multiprocessing, os, time
    print("up", flush=True)  # @up
    while not os.path.exists("end"):
        time.sleep(0.02)  # @tick
    began = time.monotonic()
    for _ in range(3):
        worker = multiprocessing.Process(target=int)
        worker.start(), worker.join()
    print("x" * 100_000, end="\\r")  # more than a terminal holds
    print("\\nworkers were", "stalled" if time.monotonic() - began > 30 else "quick", flush=True)
"""


def the_rank(box):
    (rank,) = [each for each in box.processes() if title_of(each).startswith("python")]
    return rank


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.mark.matrix(but=["prompt"])
@pytest.mark.parametrize("session", ["prompt", "paused", "shared", "ssh"])
def test_control_z_suspends_the_job_and_fg_resumes_it(box, session):
    job = box.write(EPOCHS)
    options = {
        "prompt": [],
        "paused": ["-b", job.at("tick")],
        "shared": ["--listen", "0", "--no-wait"],  # with no prompt, the job shares our terminal
        "ssh": stand_in_for_ssh(box),
    }[session]
    terminal = in_a_shell(box, "rankdbg", "run", *options, "python", job)
    terminal.wait_for_prompt() if session == "paused" else terminal.wait_for(r"up\Z")
    rank = the_rank(box)
    terminal.press("\x1a")
    terminal.wait_for("Stopped")
    until(lambda: is_stopped(rank))
    (box.folder / "end").touch()
    terminal.press("fg; echo status $?\r")
    if session == "paused":
        assert terminal.command("6 * 7") == "rank 0: 42\n"
        terminal.command("clear")
        terminal.press("continue\r")
    terminal.wait_for_output(rb"(?s)workers were quick.*status 0")


@pytest.mark.matrix
def test_after_bg_the_job_runs_and_the_shell_keeps_the_keyboard(box):
    terminal = in_a_shell(box, "rankdbg", "run", "python", box.write(EPOCHS))
    terminal.wait_for(r"up\Z")
    rank = the_rank(box)
    terminal.press("\x1a")
    until(lambda: is_stopped(rank))
    terminal.press("bg\r")
    until(lambda: not is_stopped(rank))
    terminal.press("touch end; wait %1; echo status $?\r")
    terminal.wait_for_output(rb"(?s)workers were quick.*status 0")


@pytest.mark.matrix
def test_a_suspended_job_is_found_by_its_name_and_why_waits_for_it(box):
    terminal = in_a_shell(box, "rankdbg", "run", "--name", "epochs", "python", box.write(EPOCHS))
    terminal.wait_for(r"up\Z")
    terminal.press("\x1a")
    terminal.wait_for("Stopped")
    why = box.start("why", "--json", "epochs")
    why.stderr.wait_for(r"Waiting for job \w+, which does not answer.*`fg`")
    terminal.press("fg\r")
    assert why.finish().answers[0]["findings"] == []


@pytest.mark.matrix
def test_a_suspended_job_runs_on_if_run_is_killed(box):
    terminal = in_a_shell(box, "rankdbg", "run", "python", box.write(EPOCHS))
    terminal.wait_for(r"up\Z")
    terminal.press("\x1a")
    terminal.wait_for("Stopped")
    terminal.press("kill -9 %1; touch end\r")
    terminal.wait_for_output(rb"workers were quick")


@pytest.mark.torch
@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP])
def test_time_spent_suspended_is_no_hang(box, number):
    job = box.write("""
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        print("up", flush=True)
        while dist.get_rank() == 0 and not os.path.exists("end"):
            pass
        dist.barrier()
    """)
    options = ["--listen", "0", "--no-wait", "--hang-after", "2", "--on-hang", "abort"]
    box.write(shlex.join(map(str, ["rankdbg", "run", *options, *plain_ranks(2, job)])), "go.sh")
    terminal = in_a_shell(box, "bash", "go.sh")
    terminal.wait_for(r"(?s)up.*up")
    (hub,) = parts(box, "hub")
    for seconds_running in (1, 0.1, 0.1):  # the time itself is what is tested
        time.sleep(seconds_running)
        os.killpg(os.getpgid(hub.pid), number)
        time.sleep(4)
        terminal.press("bg\r")
        until(lambda: not is_stopped(hub))
    terminal.press("sleep 2; touch end; wait %1; echo status $?\r")
    assert terminal.wait_for(r"status (\d+)")[1] == "0", terminal.text
    assert "hang:" not in terminal.text


@pytest.mark.matrix(but=["hub"])
@pytest.mark.parametrize("role", ["hub", "relay"])
def test_a_stopped_part_holds_up_no_worker(box, role):
    run = box.start("run", "python", box.write(EPOCHS))
    run.stdout.wait_for("up")
    (part,) = parts(box, role)
    part.suspend()
    (box.folder / "end").touch()
    run.stdout.wait_for("workers were quick")
    part.resume()
    assert (run.finish().status, run.err) == (0, "")


@pytest.mark.matrix
@pytest.mark.parametrize("role", ["hub", "relay"])
def test_a_rank_with_much_to_say_does_not_wait_for_a_stopped_part(box, role):
    job = box.write("""
        from rankdbg.job.agent import boot
        print("up", flush=True)
        open("gate").read()
        for _ in range(2000):
            boot.current.state.send({"type": "note", "text": "x" * 1000})
    """)
    open_gate = box.gate()
    run = box.start("run", "sh", "-c", f"python {job}; echo ended")
    run.stdout.wait_for("up")
    (part,) = parts(box, role)
    part.suspend()
    open_gate()
    run.stdout.wait_for("ended")
    part.resume()
    assert (run.finish().status, "crash" in run.err) == (0, False)


@pytest.mark.matrix(but=["hub keeper relay"])
@pytest.mark.parametrize("roles", ["keeper", "relay", "hub", "keeper relay", "hub keeper relay"])
def test_at_a_terminal_the_job_and_its_output_outlive_our_processes(box, roles):
    job = box.write(EPOCHS)
    terminal = in_a_shell(box, "rankdbg", "run", "-b", job.at("up"), "python", job)
    terminal.wait_for_prompt()
    rank = the_rank(box)
    for part in parts(box, *roles.split()):
        part.kill()
    (box.folder / "end").touch()
    if roles == "keeper":
        terminal.press("c\r")
    terminal.wait_for_output(rb"workers were quick")
    until(lambda: len(box.processes()) == 1)  # the shell
    assert (b"crash" in terminal.raw, rank in box.processes()) == (False, False)


@pytest.mark.matrix
def test_the_job_outlives_a_keeper_that_is_killed_well_after_the_hub(box):
    job = box.write(EPOCHS)
    terminal = in_a_shell(box, "rankdbg", "run", "-b", job.at("up"), "python", job)
    terminal.wait_for_prompt()
    parts(box, "hub")[0].kill()
    terminal.wait_for_output(rb"up\r")
    parts(box, "keeper")[0].kill()
    (box.folder / "end").touch()
    terminal.wait_for_output(rb"workers were quick")


@pytest.mark.matrix
def test_the_job_can_ask_its_terminal_for_a_password_and_hears_of_a_new_size(box):
    job = box.write("""
        import getpass, os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        with open("/dev/tty"):
            print("length", len(getpass.getpass("password? ")))
        while os.get_terminal_size().columns != 99:
            signal.sigwait([signal.SIGWINCH])
    """)
    terminal = Terminal(box, "run", "python", job)
    terminal.wait_for(r"password\?")
    terminal.press("secret\r")
    terminal.wait_for("length 6")
    terminal.child.setwinsize(50, 99)
    assert (terminal.finish(), "secret" in terminal.text) == (0, False)


@pytest.mark.matrix
def test_a_script_is_in_the_foreground_before_and_after_its_ranks(box):
    """mpirun and salloc look. tests/slow/test_nodes.py has the real mpirun."""
    wait = "until ps -o stat= -p $$ | grep -q +; do sleep 0.02; done"
    terminal = Terminal(box, "run", "sh", "-ec", f"ps -o stat= -p $$ | grep -q +; python -c 0; {wait}")
    assert terminal.finish() == 0
