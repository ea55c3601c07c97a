"""Plants one fault in a generated schedule. The analysis must find it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdbg.analysis.diagnosis import diagnose
from support.evidence import frame, snapshot, wait, waiter
from support.schedules import OPS, STALL, call, play, schedules


@given(schedules(), st.integers(0, 2))
def test_a_healthy_schedule_has_no_finding(programs, lookahead):
    assert diagnose(play(programs, lookahead))["findings"] == []


@given(schedules(), st.sampled_from(["op", "size", "extra", "stall"]), st.integers(0, 2), st.data())
def test_the_rank_and_the_line_of_a_planted_fault_are_found(programs, fault, lookahead, data):
    culprit = data.draw(st.sampled_from(list(programs)))
    program = programs[culprit]
    at = data.draw(st.integers(0, len(program) - 1))
    if fault == "stall":
        program.insert(at, STALL)
    else:
        changes = {"op": "all_reduce", "size": 1000} if fault == "size" else {"op": "gather"}
        program[at : at + (fault != "extra")] = [{**program[at], **changes, "line": 999}]
    first = diagnose(play(programs, lookahead))["findings"][0]
    assert first["ranks"] == [culprit]
    assert {"file": "/job.py", "line": 999} in first["where"]


@given(schedules(), st.data())
def test_a_rank_that_skips_a_call_is_among_the_culprits(programs, data):
    culprit = data.draw(st.sampled_from(list(programs)))
    del programs[culprit][data.draw(st.integers(0, len(programs[culprit]) - 1))]
    assert culprit in diagnose(play(programs))["findings"][0]["ranks"]


def test_with_no_majority_neither_side_is_singled_out():
    (found,) = diagnose(play({rank: [call(OPS[rank], [0, 1], rank + 1)] for rank in (0, 1)}))["findings"]
    assert found["ranks"] == [0, 1]
    assert "either may be at fault" in found["message"]


def test_the_calls_that_are_not_listed_are_counted():
    calls = [waiter(str(rank), wait("barrier", key="", peers="", line=rank + 1)) for rank in range(20)]
    (found,) = diagnose(snapshot(*calls))["findings"]
    assert "And 15 more." in found["message"].splitlines()


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ([], [1]),
        (["--nproc-per-node", "2"], [2, 3]),
        (["--nproc=2"], [2, 3]),
        (["--nproc_per_node=gpu"], []),
        (["--nnode", "3"], [1, 2]),
        (["train.py", "--nproc", "8", "--node_rank=1"], [1]),
    ],
)
def test_the_ranks_of_a_missing_node_are_named_only_if_their_number_is_known(options, missing):
    stack = [{**frame(1), "file": "/torch/distributed/elastic/rendezvous/api.py"}]
    launcher = {"host": "a", "arguments": ["torchrun", "--nnodes=2", *options, "job.py"], "stack": stack}
    (found,) = diagnose(snapshot(launchers=[launcher]))["findings"]
    assert (found["cause"], found["ranks"]) == ("rendezvous", missing)


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ("--num_machines 2 --num_processes 4 --machine_rank 1", [[0, 1]]),
        ("--num_machines 2 --num_processes 4", [[]]),
        ("--num_machines 2 --machine_rank 0", [[]]),
        ("--num_machines 1 --num_processes 4 --machine_rank 0", []),
    ],
)
def test_accelerate_misses_a_node_only_if_it_wants_several(options, missing):
    stack = [{**frame(1), "file": "/torch/distributed/elastic/rendezvous/api.py"}]
    arguments = ["accelerate", "launch", "--multi_gpu", *options.split(), "job.py"]
    report = diagnose(snapshot(launchers=[{"host": "a", "arguments": arguments, "stack": stack}]))
    assert [each["ranks"] for each in report["findings"]] == missing
