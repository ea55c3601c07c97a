"""A session outlives its terminal and its link. tests/slow has the same with real Slurm and ssh."""

import json
import re

import pytest

from support.lab import until
from support.parts import in_a_shell, parts, stand_in_for_ssh
from support.sandbox import places, plain_ranks, values
from support.terminal import Terminal

pytestmark = pytest.mark.matrix

STEPS = """
    import os, time
    step = 0
    while not os.path.exists("end"):
        step += 1  # @step
        print("at", step, flush=True)
        time.sleep(0.05)
    if os.environ.get("RANK") == "1":
        raise ValueError("in the night")  # @raise
"""


def listed(box, *place):
    return json.loads(box.rankdbg("ps", "--json", *place).out)["jobs"]


def output_of(box):
    return "".join(path.read_text() for path in box.folder.glob("rankdbg-*.out"))


def test_detach_returns_the_shell_and_the_verdict_is_there_after_a_logout(box):
    job = box.write(STEPS)
    terminal = in_a_shell(box, "rankdbg", "run", "-b", job.at("step"), *plain_ranks(2, job))
    terminal.wait_for_prompt("0-1")
    terminal.press("detach\r")
    name = terminal.wait_for(r"(?s)attach (\w+)` comes back.*\.out\.\n\$")[1]
    terminal.child.close(force=True)
    until(lambda: "at 3" in output_of(box))

    again = Terminal(box, "attach", name)
    assert "rank 0" in again.command("p RANK")
    again.press("continue\r")
    again.wait_for(r"\nat \d+")
    again.child.close(force=True)
    until(lambda: len(parts(box, "hub")) == 1 and listed(box)[0]["state"] == "running")
    (box.folder / "end").touch()
    until(lambda: not box.processes())

    assert "has ended, with status 1." in output_of(box)
    assert "\x1b" not in output_of(box).partition("ValueError")[0]
    for words in ([], [name]):
        why = box.call("why", "--json", *words)
        (finding,) = json.loads(why.out)["findings"]
        assert (finding["ranks"], finding["where"][0]["line"]) == ([1], job.line("raise"))
        assert re.search(rf"Job {name} .* ended on .* with status 1", why.err)
    assert f"`rankdbg why {name}`" in box.call("attach", name).err


def test_what_the_job_prints_after_the_note_of_a_detach_is_in_the_file(box):
    job = box.write("""
        import itertools, os, time
        for number in itertools.count():  # @loop
            os.write(1, b"<%d>\\n" % number)
            time.sleep(0.0001)
    """)
    terminal = in_a_shell(box, "rankdbg", "run", "-b", job.at("loop"), "python", job)
    terminal.wait_for_prompt("0")
    terminal.press("detach\r")
    assert b"<" not in terminal.wait_for_output(rb"(?s)output goes to(.*)\$ ")[1]
    until(lambda: output_of(box).count(">") > 10)
    numbers = re.findall(r"<(\d+)>", terminal.raw.decode() + output_of(box))
    assert list(map(int, numbers)) == list(range(len(numbers)))


def test_a_stop_of_a_detached_job_waits_for_attach(box):
    job = box.write(STEPS)
    run = box.rankdbg("run", "--detach", "--name", "night-1", "-b", job.at("step"), *plain_ranks(2, job))
    until(lambda: f"rankdbg attach {run.out.strip()}" in output_of(box))
    assert [(each["id"] + "\n", each["name"], each["state"]) for each in listed(box)] == [
        (run.out, "night-1", "stopped")
    ]
    assert values(box.rankdbg("attach", "night-1", "--json", "-x", "p step").answers[0]) == {0: "0", 1: "0"}
    until(lambda: "at 2" in output_of(box))
    assert box.call("stop", "night-1").status == 0
    until(lambda: not box.processes())
    why = box.call("why", "night-1")
    assert (why.status, why.out) == (0, "The job was ended.\n")
    assert (
        "no job nigth running under rankdbg. `why` also knows these names: night-1."
        in box.call("why", "nigth").err
    )


def test_a_stop_that_nobody_comes_to_holds_the_job_only_once(box):
    job = box.copy("count.py")
    run = box.rankdbg("run", "--wait-for-attach", "--hold", "0.2", "-b", job.at("call"), "python", job)
    assert (run.status, run.err.count("Nobody came")) == (0, 1)


def test_a_detached_command_that_cannot_start_says_so(box):
    run = box.rankdbg("run", "--detach", "no-such-command")
    assert (run.status, "Command not found" in run.err) == (127, True)


def test_control_c_opens_the_prompt_before_any_rank_runs(box):
    job, begin = box.copy("count.py"), box.gate()
    terminal = Terminal(box, "run", "sh", "-c", f"echo queued; cat gate; python {job}")
    terminal.wait_for("queued")
    terminal.press("\x03")
    terminal.wait_for(r"\(rankdbg\)\Z")
    terminal.press(f"break {job.at('call')}\r")
    terminal.wait_for(r"(?s)Breakpoint 1.*\(rankdbg\)\Z")
    begin()
    terminal.wait_for_prompt("0")
    assert terminal.command("p step") == "rank 0: 0\n"


def paused_over_ssh(box, *options):
    job, place = box.write(STEPS), stand_in_for_ssh(box)
    terminal = Terminal(box, "run", *place, *options, "-b", job.at("step"), *plain_ranks(2, job))
    terminal.wait_for_prompt("0-1")
    return job, place, terminal


def test_a_job_whose_run_has_died_is_still_paused_and_can_be_reached(box):
    job, place, terminal = paused_over_ssh(box)
    terminal.command("next")
    (hub,) = parts(box, "hub")
    hub.kill()
    ours = until(lambda: [each for each in listed(box, *place) if "no session" in each["state"]])[0]
    assert "rankdbg ps --ssh stand-in" in box.call("attach").err
    assert json.loads(box.rankdbg("why", *place, ours["id"], "--json").out)["findings"] == []
    run = box.rankdbg("attach", *place, ours["id"], "--json", "-x", "status", "-x", "p step")
    assert places(run.answers[0]) == dict.fromkeys([0, 1], ("stopped", job.line("step") + 1))
    assert values(run.answers[1]) == {0: "1", 1: "1"}
    assert box.rankdbg("stop", *place, ours["id"]).status == 0
    until(lambda: not box.processes())
    (log,) = box.folder.glob("cache/rankdbg/*.log")
    assert log.read_text().count("at 1\n") == 2


def test_ssh_reaches_a_session_that_runs_over_there(box):
    job, place = box.write(STEPS), stand_in_for_ssh(box)
    box.rankdbg("run", "--detach", "-b", job.at("step"), "python", job)
    until(lambda: "waits up to" in output_of(box))
    elsewhere = {"RANKDBG_RUNTIME_DIR": str(box.runtime / "laptop")}
    box.write(f"#!/bin/sh\nRANKDBG_RUNTIME_DIR={box.runtime} exec sh", "bin/ssh")
    run = box.rankdbg("attach", *place, "--json", "-x", "p step", env=elsewhere)
    assert values(run.answers[0]) == {0: "0"}


def test_an_inner_run_leaves_the_job_to_the_outer_one(box):
    job = box.copy("count.py")
    run = box.debug(["rankdbg", "run", "--check", "nan", "python", job], "p RANK", breaks=[job.at("call")])
    assert values(run.answers[0]) == {0: "0"}
    assert "Give `--check nan` to the outer one." in run.err


def test_ps_cuts_a_long_command_to_the_terminal(box):
    box.start("run", "sh", "-c", "echo up\nsleep 600", *["word"] * 100).stdout.wait_for("up")
    terminal = Terminal(box, "ps")
    terminal.finish()
    assert re.fullmatch(r"ID .* COMMAND\n\w+ +running +0 +sh -c 'echo up sleep 600' word .*…", terminal.text)
