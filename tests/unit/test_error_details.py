"""What a crash's verdict adds to the exception, judged on built evidence."""

import pytest

from rankdbg.analysis.diagnosis import diagnose
from rankdbg.common.formats import redaction
from rankdbg.common.formats.snapshots import cohort
from rankdbg.job.agent import failures
from rankdbg.job.runtime.errors import describe_error
from support.evidence import ending, frame, snapshot

SHAPES = {"body.weight": "[4, 4]", "head.weight": "[2, 4]"}
DEATH = {"signal": "SIGKILL", "status": None, "is_out_of_memory": False, "is_exact": False, "memory": []}


def failed(ranks="1", text="RuntimeError: no", order=1, workers=(), **details):
    end = {**ending("exception", text, order=order), **details}
    return cohort(ranks=ranks, state="exited", stack=[frame(5)], workers=list(workers), ending=end)


def scene(**parts):
    return {"peers": [], "writers": [], "models": [], **parts}


def told(*cohorts):
    (found,) = diagnose(snapshot(*cohorts))["findings"]
    return found


def test_a_long_message_keeps_both_ends_and_loses_a_native_trace():
    text = describe_error(
        RuntimeError("begin " + "x" * 9000 + "\nkey\n" * 50 + "the end\nframe #0: c10::Error")
    )
    message = told(failed(text=text))["message"]
    assert (": begin x" in message, message.endswith("the end"), len(message) < 1000) == (True, True, True)


def test_a_long_chain_keeps_its_root_and_a_suppressed_one_is_left_out():
    def fail(depth):
        try:
            return fail(depth - 1) if depth else {}["root"]
        except Exception as error:
            raise ValueError(f"level {depth}") from (error if depth != 9 else None)

    with pytest.raises(ValueError, match="level 5") as caught:
        fail(5)
    lines = told(failed(chain=failures.chain_of(caught.value)))["message"].splitlines()
    assert [line.rpartition(": ")[2] for line in lines[1:]] == [
        "level 4",
        "level 3",
        "... 3 more ...",
        "'root'",
    ]
    with pytest.raises(ValueError, match="level 9") as caught:
        fail(9)
    assert failures.chain_of(caught.value) == []


def test_a_chain_that_is_a_circle_ends():
    first, second = ValueError(), KeyError()
    first.__context__, second.__context__ = second, first
    assert [each["text"] for each in failures.chain_of(first)] == ["KeyError"]


def test_peers_that_have_failed_too_are_not_placed():
    peers = [{"ranks": "0,2", "top": frame(9), "op": "barrier"}]
    found = told(failed(scene=scene(peers=peers)), failed("2", order=2))
    assert found["message"].splitlines()[1:] == ["At that moment, rank 0 was in barrier at job.py:9 in main."]


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({**SHAPES, "extra.bias": "[4]"}, "Rank 0 has extra.bias, unlike ranks 1-2."),
        ({"body.weight": "[4, 4]"}, "Rank 0 lacks head.weight, unlike ranks 1-2."),
        ({**SHAPES, "head.weight": "frozen"}, "head.weight is frozen on rank 0, and [2, 4] on ranks 1-2."),
        (dict(reversed(SHAPES.items())), "Rank 0 has the parameters of ranks 1-2 in another order."),
    ],
)
def test_the_odd_model_is_blamed_whoever_has_failed(theirs, words):
    models = [{"ranks": "0", "parameters": theirs}, {"ranks": "1-2", "parameters": SHAPES}]
    found = told(failed(scene=scene(models=models)))
    assert (found["cause"], found["ranks"], found["message"].splitlines()[1]) == (
        "different-models",
        [0],
        words,
    )


def test_two_models_of_one_rank_each_are_a_tie():
    models = [{"ranks": "0", "parameters": {}}, {"ranks": "1", "parameters": SHAPES}]
    found = told(failed(scene=scene(models=models)))
    assert (found["ranks"], "either may be at fault" in found["message"]) == ([0, 1], True)


@pytest.mark.parametrize(
    ("death", "words"),
    [
        (
            {"memory": [2e8, 9e9]},
            "SIGKILL, and was last seen at job.py:2 in main. Its memory had grown from 200",
        ),
        ({"is_out_of_memory": True}, "was killed by the OOM killer"),
        (
            {"signal": "SIGBUS", "is_exact": True},
            "SIGBUS at job.py:2 in main. That usually means that /dev/shm",
        ),
        (
            {"is_out_of_memory": True, "last_memory": [[2.5, 1e9], [0.5, 2e9]]},
            "From 2.5 to 0.5 s before its end, its memory was 1 GB, 2 GB.",
        ),
        ({"signal": "", "status": 3}, "exited with status 3"),
    ],
)
def test_a_dead_workers_end_is_told(death, words):
    found = told(failed(workers=[{"name": "worker 0", "stack": [frame(2)]}], worker={**DEATH, **death}))
    assert (words in found["message"], found["where"][0]["line"]) == (True, 2)


def test_the_working_folder_is_no_secret():
    environment = {"PWD": "/home/me/work", "DB_PWD": "swordfish"}
    assert redaction.scrub("/home/me/work/a swordfish", environment) == "/home/me/work/a <secret>"


@pytest.mark.parametrize(
    ("spare", "words"),
    [
        ("3.10 GiB", "It is fragmentation: torch's allocator had 3.3 GB"),
        ("90.50 MiB", "It is not fragmentation"),
    ],
)
def test_fragmentation_is_told_by_what_the_allocator_had_to_spare(spare, words):
    text = (
        "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
        "79.15 GiB of which 1.25 GiB is free. Of the allocated memory 70.00 GiB is allocated by PyTorch, "
        f"and {spare} is reserved by PyTorch but unallocated."
    )
    assert words in told(failed(text=text))["message"]


def test_many_different_ends_of_the_other_ranks_make_one_sentence():
    ends = [ending("exit", status=rank, order=rank) for rank in range(2, 10)]
    others = [cohort(ranks=str(end["status"]), state="exited", ending=end) for end in ends]
    assert told(failed(), *others)["message"].endswith("; rank 6 exited with status 6; and 3 more.")
