"""Ranks that wait for a lock, a file or anything else that is no rank."""

import fcntl
import json
import os

import pytest

from rankdbg.common.domain import ranksets
from support.lab import until
from support.sandbox import plain_ranks
from support.terminal import Terminal

ABORTS = ["--hang-after=1", "--on-hang=abort", "--report=report.json"]
WAITS = {
    "a_baton": ("lock-file", "build/lock"),
    "an_exclusive_open": ("lock-file", "build/lock"),
    "a_soft_filelock": ("lock-file", "build/lock"),
    "a_filelock": ("lock", "cache.lock"),
    "a_flock": ("lock", "cache.lock"),
    "a_polled_flock": ("lock", "cache.lock"),
    "a_lock_in_a_pool": ("lock", "cache.lock"),
    "a_marker": ("file", "build/done0"),
    "a_listing": ("files", "build"),
    "a_dead_producer": ("thread", None),
    "a_full_pipe": ("full-pipe", None),
    "a_sleep": ("sleep", None),
    "a_daemon": ("nothing", None),
    "a_loop_that_works": ("poll", None),
    "a_server": ("nothing", None),
    "a_download": ("network", None),
    "a_prompt": ("input", None),
    "a_child": ("child", None),
    "a_late_writer": ("sleep", None),
}


@pytest.fixture
def job(box):
    """The test's own process holds one lock, and nobody the other."""
    box.write("", "build/lock")
    fcntl.flock(box.cleanups.enter_context((box.folder / "cache.lock").open("w")), fcntl.LOCK_EX)
    return box.copy("standstills.py")


def finding_of(box):
    (found,) = json.loads((box.folder / "report.json").read_text())["findings"]
    return found


@pytest.mark.matrix
def test_each_kind_of_wait_is_recognised(box, job):
    run = box.start("run", "--hang-after=1000", *plain_ranks(len(WAITS), job), *WAITS)
    run.stdout.wait_for("begun", times=len(WAITS))
    names, seen = list(WAITS), {}

    def are_all_seen():
        report = json.loads(box.call("why", "--json").out)
        assert report["findings"] == []  # a short look blames nobody
        for cohort in report["snapshot"]["cohorts"]:
            blocker = cohort.get("blocker", {})
            path = blocker.get("path") and os.path.relpath(blocker["path"], box.folder.resolve())
            for name in (names[rank] for rank in ranksets.parse(cohort["ranks"])):
                if (blocker.get("kind"), path) == WAITS[name] and ("holders" in blocker) == (
                    "lock" in WAITS[name][0]
                ):
                    seen[name] = [each["pid"] for each in blocker.get("holders", ())]
        return seen.keys() == WAITS.keys()

    until(are_all_seen)
    assert (seen["a_baton"], seen["a_flock"], seen["a_filelock"]) == ([], [os.getpid()], [os.getpid()])


def test_a_stale_lock_is_a_hang(box, job):
    run = box.rankdbg("run", *ABORTS, *plain_ranks(1, job), "a_baton")
    found = finding_of(box)
    assert (run.status, found["cause"], found["ranks"]) == (124, "stale-lock", [0])
    assert job.line("a_baton") - found["where"][0]["line"] in (0, 1)  # the loop's sleep, or its test
    assert f"{box.folder.resolve()}/build/lock" in found["message"]


@pytest.mark.matrix
def test_a_process_that_idles_with_a_lock_is_named(box):
    job = box.copy("standstills.py")
    holder = box.spawn(["flock", "--close", "cache.lock", "sh", "-c", "echo taken; exec sleep 1000"])
    holder.stdout.wait_for("taken")
    run = box.rankdbg("run", *ABORTS, *plain_ranks(2, job), "a_flock")
    assert (run.status, finding_of(box)["cause"]) == (124, "held-lock")
    assert "(flock)" in finding_of(box)["message"]


@pytest.mark.matrix
def test_why_repeats_the_verdict_once_the_job_is_paused(box, job):
    terminal = Terminal(box, "run", "--hang-after=1", *plain_ranks(1, job), "a_baton")
    terminal.wait_for_prompt("0")
    assert "Delete it" in " ".join(terminal.command("why").split())


POLLING = """
import time, torch.distributed as dist
dist.init_process_group("gloo")
while dist.get_rank() == 1:
    time.sleep(0.1)
dist.barrier()
"""


@pytest.mark.torch
def test_why_repeats_the_verdict_on_a_rank_that_the_pause_has_stopped_in_its_polling_loop(box):
    terminal = Terminal(box, "run", "--hang-after=2", *plain_ranks(2, box.write(POLLING)))
    terminal.wait_for_prompt("1")
    assert "hang: Rank 1" in terminal.command("why")


@pytest.mark.torch
def test_a_rank_that_holds_a_lock_in_a_barrier_is_the_culprit(box):
    job = box.copy("torch_errors.py")
    box.start("run", "--hang-after=1000", *plain_ranks(2, job), "a_barrier_in_a_lock")
    until((box.folder / "taken").exists)
    (found,) = until(
        lambda: [
            each
            for each in json.loads(box.call("why", "--json").out)["findings"]
            if each["cause"] == "lock-cycle"
        ]
    )
    assert found["ranks"] == [0]
    assert found["where"][0]["line"] == job.line("a_barrier_in_a_lock")
