"""What must agree in a call, and what follows where it does not."""

import pytest

from rankdbg.analysis import timeline
from rankdbg.analysis.diagnosis import diagnose
from rankdbg.analysis.snapshot_index import SnapshotIndex
from rankdbg.common.domain.collectives import parse_key, signature, transfer_key
from rankdbg.report.view import grid
from support.evidence import op, snapshot, verdict, wait, waiter


@pytest.mark.parametrize(
    ("one", "other", "fit"),
    [
        (op(), op(), True),
        (op(), op("barrier"), False),
        (op(), op(size=8), False),
        (op(), op(dtype="int32"), False),
        (op(), {**op(), "shapes": [[2, 2]]}, True),
        (op("send"), op("recv"), True),
        (op("send"), op("recv", size=8), False),
        (op("all_to_all_single"), op("all_to_all_single", size=8), True),
        (op("broadcast", root=0), op("broadcast", root=1), False),
        (op("broadcast", root=0), op("broadcast"), True),
        (op("recv", key=""), op("recv", size=8, key=""), True),
    ],
)
def test_the_log_marks_the_calls_that_do_not_fit(one, other, fit):
    assert timeline.is_mismatched([one, None, other]) != fit


def test_the_log_keeps_each_call_that_is_not_counted():
    first, second, other = (op("recv", seq=0, key="", line=line) for line in (1, 2, 3))
    rows = timeline.align([[first, second, op()], [other, op()]])
    assert rows == [[first, None], [second, None], [None, other], [op(), op()]]
    assert timeline.label_of(first) == "a call of the world group"


def test_a_signature_as_text_tells_the_same_calls_apart():
    calls = [
        ("broadcast", [[4]], "int8", 0),
        ("broadcast", [[4]], "int8", 1),
        ("broadcast", [[5]], "int8", 0),
    ]
    assert len({str(signature(*each)) for each in calls}) == len(calls)


def test_different_roots_are_named():
    def rank(ranks, root):
        return waiter(ranks, wait("broadcast", peers="0-2"), ops=[op("broadcast", root=root)])

    cause, ranks, line = verdict(diagnose(snapshot(rank("0,2", 0), rank("1", 1))))
    assert (cause, ranks) == ("root-mismatch", [1])
    assert line.startswith("Rank 1 called broadcast with [4] float32 and root 1 (job.py:10)")


def test_a_send_and_its_recv_are_counted_apart_and_share_a_track():
    send, recv = (transfer_key("0:0:4", each, 1, 2) for each in ("send", "recv"))
    assert (send, parse_key(send).track, parse_key(recv).track) == ("0:0:4 send 1>2", *["0:0:4 1>2"] * 2)
    assert parse_key(parse_key(send).track).of_caller("recv") == recv
    assert parse_key("0:0:4").track == parse_key("0:0:4").of_caller("barrier") == "0:0:4"


@pytest.mark.parametrize("is_moving", [False, True])
def test_unlike_calls_from_before_an_attach_are_told_apart_with_no_log(is_moving):
    def judged(theirs):
        odd = waiter("2", wait(theirs, peers="0-2", line=20), is_moving=is_moving)
        return verdict(diagnose(snapshot(waiter("0-1", wait(peers="0-2")), odd)))

    assert judged("all_gather")[:2] == ("different-calls", [2])
    assert judged("reduce_scatter_tensor")[0] == ("slow-call" if is_moving else "no-rank-missing")


def test_the_grid_leaves_a_blank_only_for_a_call_that_a_rank_has_not_made():
    calls = [op(seq=seq, finished=True) for seq in range(1, 5)]
    index = SnapshotIndex(
        snapshot(waiter("0", wait(seq=4), ops=calls), waiter("1", wait(seq=3), ops=calls[:3]))
    )
    rows = grid(index, set(), columns=2, rows=2).rows
    assert [row.cells for row in rows] == [[calls[1]] * 2, [calls[2]] * 2, [calls[3], None]]
