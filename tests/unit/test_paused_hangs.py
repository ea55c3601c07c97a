"""Whether `why` may repeat a hang once the pause has stopped ranks. The culprit is rank 1."""

from rankdbg.analysis import branches, paused_hangs
from rankdbg.common.formats.snapshots import cohort
from support.evidence import frame, op, snapshot, wait, waiter

SOURCE = """\
while not is_ready():
    sleep(1)
while shards:
    fetch(shards.pop())
while step < 9:
    all_reduce(x)
    sleep(70)
read()
all_reduce(x)
"""
BRANCHES = {"/job.py": branches.find(SOURCE, range(1, 10))}


def in_a_library(function):
    return {**frame(50), "file": "/lib/library.py", "function": function, "library": True}


def outlasts(old, new, waits_at=9, seq_now=1):
    before = snapshot(waiter("0", wait(line=waits_at)), old, branches=BRANCHES)
    after = snapshot(waiter("0", wait(line=waits_at, seq=seq_now)), new)
    return paused_hangs.still_holds(before, after, {1})


def still(line, kind="poll", **more):
    return cohort(ranks="1", stack=[frame(line)], blocker={"kind": kind}, **more)


def paused(line, *inside):
    return cohort(ranks="1", state="stopped", stack=[*inside, frame(line)])


def test_a_hang_outlasts_the_pause_of_a_rank_that_polls():
    assert outlasts(still(2), paused(1))
    assert outlasts(still(8, "lock"), paused(8, in_a_library("acquire")))


def test_no_hang_outlasts_the_pause_of_a_rank_that_has_got_on():
    assert not outlasts(still(8, "sleep"), paused(9))  # its call has returned
    assert not outlasts(still(8, "network"), paused(8, in_a_library("read")))  # or the library's has
    assert not outlasts(still(2), paused(3))  # it has left the loop
    assert not outlasts(still(4, "network"), paused(3))  # it takes the next shard
    assert not outlasts(still(7), paused(5), waits_at=6)  # the loop leads to the call that its peer waits in
    assert not outlasts(still(7, ops=[op(line=6)]), paused(5))  # or to one of its own
    assert not outlasts(still(2), paused(1), seq_now=2)  # its peer has moved


def test_a_hang_outlasts_the_pause_of_a_rank_that_polls_its_call_until_that_ends():
    waiting = waiter("0", wait(line=9))
    before = snapshot(waiting, still(8, "sleep"))

    def holds(finished=False, culprit_at=8, **changes):
        stopped = {**waiting, "state": "stopped", "wait": None, "ops": [{**op(), "finished": finished}]}
        return paused_hangs.still_holds(before, snapshot({**stopped, **changes}, still(culprit_at)), {1})

    assert holds()
    assert not holds(finished=True)
    assert not holds(progress={})
    assert not holds(culprit_at=9)


def test_a_stuck_loader_outlasts_the_pause_while_its_worker_stays():
    def loading(state, worker_at):
        workers = [{"name": "worker 0", "stack": [worker_at]}]
        return cohort(
            ranks="1", state=state, stack=[in_a_library("_try_get_data"), frame(8)], workers=workers
        )

    assert outlasts(loading("running", frame(20)), loading("stopped", frame(20)))
    assert not outlasts(loading("running", frame(20)), loading("stopped", in_a_library("get")))
