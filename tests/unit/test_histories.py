"""Who is blamed when ranks fall out of step, and from which earlier event the verdict starts."""

import pytest

from rankdbg.analysis import branches
from rankdbg.analysis.diagnosis import diagnose
from rankdbg.common.formats.snapshots import cohort
from rankdbg.common.protocol.history import blank_history
from rankdbg.job.collectives.history import history
from support.evidence import frame, op, snapshot, wait, waiter
from support.loops import findings_of, marks_in

TIE = "either may be at fault"


def training(bug, culprits, when, steps=8):
    def program(job):
        try:
            for step in range(steps):
                strikes = bug if job.rank in culprits and step == when else ""
                if strikes == "uneven":
                    break  # @uneven
                job.zero_grad()
                try:
                    load(strikes)
                except MemoryError as error:
                    history.raised(error)
                    continue  # @oom
                job.forward()
                if strikes == "skip":
                    continue  # @skip
                job.backward()
                job.step()
                if strikes == "extra":
                    job.call("all_gather")  # @extra
                job.call(size=2 if strikes == "shape" else 1)  # @shape
                if strikes == "swap":
                    job.call(group="second")  # @swap
                    job.call(group="first")
                else:
                    job.call(group="first")
                    job.call(group="second")
        finally:
            job.call("barrier")

    return program


def load(bug):
    if bug == "oom":
        raise MemoryError("no room")
    if bug == "finally":
        raise KeyError("labels")  # @finally


BUGS = {
    "oom": "caught MemoryError at step 3",
    "skip": "one backward fewer",
    "finally": "raised KeyError at step 3",
    "uneven": "left its pattern at step 3: it called barrier",
    "extra": "it called all_gather",
    "shape": "with [2] float32, and 3 times before with [1] float32",
    "swap": "on the second group",
}


@pytest.mark.parametrize(("size", "culprit", "lookahead"), [(2, 0, 0), (2, 1, 2), (3, 1, 0)])
@pytest.mark.parametrize("bug", BUGS)
def test_the_rank_that_left_its_pattern_is_the_culprit(bug, size, culprit, lookahead):
    (found,) = findings_of(training(bug, [culprit], 3), size, lookahead)
    assert (found["ranks"], marks_in(found)[0]) == ([culprit], bug)
    assert BUGS[bug] in found["message"]
    assert TIE not in found["message"]


@pytest.mark.parametrize("bug", BUGS)
def test_what_all_ranks_do_alike_is_healthy(bug):
    assert findings_of(training(bug, [0, 1], 3, steps=5)) == []


@pytest.mark.parametrize("bug", ["oom", "skip", "finally"])
@pytest.mark.parametrize("when", [0, 2])
def test_an_earlier_event_outweighs_the_majority_also_in_the_first_step(bug, when):
    (found,) = findings_of(training(bug, [0, 2], when, steps=4), size=3)
    assert (found["ranks"], marks_in(found)[0]) == ([0, 2], bug)


@pytest.mark.parametrize("bug", ["uneven", "extra", "shape", "swap"])
def test_with_no_earlier_step_the_tie_stays(bug):
    (found,) = findings_of(training(bug, [1], 0, steps=2))
    assert (found["ranks"], TIE in found["message"]) == ([0, 1], True)


@pytest.mark.parametrize("steps", [6, 30])
def test_an_extra_call_that_fits_is_blamed_and_not_the_peer_that_then_ends_first(steps):
    def program(job):
        for step in range(steps):
            job.call()
            if (job.rank, step) == (0, 2):
                job.call()  # @extra
        job.call("barrier")

    (found,) = findings_of(program)
    assert (found["ranks"], marks_in(found)[0]) == ([0], "extra")


@pytest.mark.parametrize("steps", [4, 30])
def test_a_rank_is_not_blamed_for_its_peers_habit(steps):
    def program(job):
        for _ in range(steps):
            if job.rank % 2:
                job.call()
            job.call()
        job.call("barrier")

    assert 1 in findings_of(program)[0]["ranks"]


def test_an_old_departure_that_did_no_harm_is_no_evidence():
    def program(job):
        for step in range(6):
            job.zero_grad()
            if (job.rank, step) == (0, 2):
                job.forward()
            job.call("barrier" if (job.rank, step) == (1, 4) else "all_reduce")

    assert findings_of(program)[0]["ranks"] == [1]


def test_sizes_that_always_vary_keep_the_tie():
    def program(job):
        for step in range(5):
            job.call(size=step + (job.rank if step == 4 else 0))

    assert findings_of(program)[0]["ranks"] == [0, 1]


def test_an_epoch_that_is_shorter_than_the_earlier_ones():
    def program(job):
        for epoch in range(3):
            for _ in range(3 if (job.rank, epoch) == (1, 2) else 4):
                job.backward()
            job.call("barrier")

    (found,) = findings_of(program)
    assert (found["ranks"], "after fewer rounds than before" in found["message"]) == ([1], True)


@pytest.mark.parametrize(("lookahead", "epochs", "meets"), [(0, 2, True), (2, 2, True), (0, 3, False)])
def test_uneven_data_is_told_in_batches(lookahead, epochs, meets):
    def program(job):
        for _ in range(epochs):
            for _ in job.batches(14 if job.rank == 1 else 13):  # @loader
                job.backward()
            if meets:
                job.call("barrier")
        job.call("barrier")

    (found,) = findings_of(program, size=3, lookahead=lookahead)
    assert (found["ranks"], marks_in(found)[0]) == ([1], "loader")
    assert found["message"].startswith("The DataLoader of ranks 0,2 ")
    assert "ended after 13 batches, while rank 1 took a 14th." in found["message"]


@pytest.mark.parametrize("joins", [False, True])
def test_uneven_data_that_did_no_harm_is_not_told(joins):
    def program(job):
        for _ in job.batches(2 + job.rank):
            if joins:
                job.call()
        if joins and job.rank == 0:
            job.call()
        for _ in job.batches(2 if joins else 0):
            job.call()
        job.call("barrier" if job.rank else "broadcast")

    assert "DataLoader of" not in findings_of(program)[0]["message"]


@pytest.mark.parametrize(("how", "told"), [("loop", "It has no `break`"), ("exit", "It has a `break`")])
def test_the_loop_that_a_rank_has_left_is_named(how, told):
    def epoch(job):
        for _ in range(2):
            job.zero_grad()
            job.backward()
        job.call()

    def by_its_end(job):
        for _ in range(4 + job.rank):  # @loop
            epoch(job)
        job.call("barrier")

    def by_a_return(job):
        def train():
            for number in range(5):
                for _ in range(2):
                    job.backward()
                job.call()
                if (job.rank, number) == (0, 3):
                    return  # @exit

        train()
        job.call("barrier")

    (found,) = findings_of(by_its_end if how == "loop" else by_a_return)
    assert (found["ranks"], marks_in(found)[0]) == ([0], how)
    assert f"while rank 1 went round again. {told}" in found["message"]


def test_a_call_between_two_runs_of_a_loop_is_not_taken_for_leaving_it():
    def program(job):
        for epoch in range(4):
            for _ in range(2):
                job.backward()
            if (job.rank, epoch) == (0, 2):
                job.call("barrier")

    (found,) = findings_of(program)
    assert (found["ranks"], "left the loop" in found["message"]) == ([0], False)


@pytest.mark.parametrize(("steps", "culprits"), [((2, None, 2), [0, 2]), ((1, 2, 1), None)])
def test_a_backward_that_reduces_nothing_counts_unless_the_peers_have_had_one_too(steps, culprits):
    maker = {**frame(3), "function": "training_step"}

    def program(job):
        for step in range(5):
            if step == steps[job.rank]:
                history.reduces_nothing(maker)
            else:
                job.backward()
        job.call("broadcast" if job.rank == 1 else "barrier")

    (found,) = findings_of(program, size=3)
    assert found["ranks"] == (culprits or [1])
    assert ("no reduction. The loss from training_step (job.py:3)" in found["message"]) == bool(culprits)


@pytest.mark.parametrize(("ends_with_a_call", "cause"), [(True, "op-mismatch"), (False, "extra-call")])
def test_a_call_under_a_condition_on_the_rank_needs_no_past(ends_with_a_call, cause):
    def program(job):
        job.call()
        if job.rank == 0:  # @guard
            job.call("broadcast")
        if ends_with_a_call:
            job.call("barrier")

    (found,) = findings_of(program)
    assert (found["cause"], found["ranks"], marks_in(found)) == (cause, [0], ["guard"])


@pytest.mark.parametrize(
    ("source", "guard"),
    [
        ("if dist.get_rank() == 0:\n    call()", 1),
        ("if step % 9 == 0 and accelerator.is_main_process:\n    call()", 1),
        ("if args.local_rank in [-1, 0]:\n    call()", 1),
        ("def f():\n    if rank != 0:\n        return\n    call()", 2),
        ("@rank_zero_only\ndef f():\n    call()", 1),
        ("if rank != 0:\n    call()", None),
        ("if step == 0:\n    call()", None),
        ("if rank == 0:\n    call()\nelse:\n    other()", None),
        ("if rank == 0:\n    def f():\n        call()", None),
        ("if rank == 0:\n    call() oops", None),
    ],
)
def test_which_conditions_let_only_one_rank_through(source, guard):
    line = source[: source.index("call()")].count("\n") + 1
    assert branches.find(source, [line]).get(str(line), {}).get("guard") == guard


def test_an_exception_behind_a_wait_is_told_also_with_no_finding():
    error = {"step": 0, "calls": 0, "text": "KeyError: 'labels'", "stack": [frame(5)]}
    past = {**blank_history(), "handling": error}
    report = diagnose(snapshot(waiter("0", wait("barrier"), history=past), cohort(ranks="1", is_moving=True)))
    assert (report["findings"], report["note_codes"]) == ([], ["slow-rank", "hidden-exception"])
    assert report["notes"][1].startswith("Rank 0 raised KeyError (job.py:5: 'labels')")


def test_under_a_framework_the_frames_that_part_and_the_callback_are_named():
    def inside(*calls):
        file = "/env/site-packages/fit/loop.py"
        return [{"file": file, "line": line, "function": name, "library": True} for name, line in calls]

    past = {**blank_history(), "asked_at": {"a sync": [{**frame(3), "function": "validate"}]}}
    ours = {"stack": [*inside(("sync", 9), ("run", 21)), frame(10)], "history": past}
    theirs = {"stack": [*inside(("advance", 5), ("run", 20)), frame(10)]}
    ranks = (
        waiter("0", wait("barrier"), ops=[op("barrier", purpose="a sync")], **ours),
        waiter("1", wait(), ops=[op()], **theirs),
    )
    (found,) = diagnose(snapshot(*ranks))["findings"]
    assert found["message"].splitlines()[-2:] == [
        "Rank 0 asked for a sync in validate, at job.py:3.",
        "Their stacks part in run of fit/loop.py: "
        "rank 0 at loop.py:21, in sync; rank 1 at loop.py:20, in advance.",
    ]
    assert (found["ranks"], found["where"][0]["line"]) == ([0, 1], 3)
