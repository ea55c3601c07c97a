"""Parts of the agent that need no job."""

import _thread
import os
import sys
import threading
import weakref
from unittest import mock

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankdbg.common.formats.crash_buffer import CrashBuffer
from rankdbg.job.agent import evidence
from rankdbg.job.agent.agent import Agent
from rankdbg.job.collectives import activity
from rankdbg.job.collectives.oplog import Op
from rankdbg.job.runtime.descriptors import map_file, move_up
from rankdbg.job.runtime.live_frames import FrameCopy
from rankdbg.job.values.array import flat_views
from rankdbg.job.values.interruptible import InterruptibleCall
from rankdbg.job.values.variables import Child


def test_expressions_that_overlap_each_keep_their_prints(capsys):
    second_began, first_ended, stdout = threading.Event(), threading.Event(), sys.stdout

    def second_work():
        second_began.set()
        first_ended.wait()
        print("second")

    def first_work():
        thread.start()
        second_began.wait()
        print("first")

    first, second = InterruptibleCall(first_work), InterruptibleCall(second_work)
    thread = threading.Thread(target=second.run)
    first.run()
    first_ended.set()
    thread.join()
    assert (first.output, second.output, capsys.readouterr().out) == ("first\n", "second\n", "")
    assert sys.stdout is stdout


@pytest.fixture
def agent():
    with mock.patch("rankdbg.job.agent.agent.notes"), mock.patch("rankdbg.job.agent.agent.faults"):
        return Agent()


def test_a_child_that_is_forked_after_a_reconnect_waits_for_its_settings(agent):
    settings = {"paused": False, "offline": False, "epoch": 0, "keep_timeouts": True, "exceptions": []}
    agent._handle({"type": "cut-off", "paused": False, "cause": ""})
    assert not agent._must_wait(float("inf"))
    agent._handle({"type": "settings", "settings": {**settings, "has_client": False}})
    agent.state.reset()  # as in the child
    assert agent._must_wait(float("inf"))


def test_a_process_that_an_earlier_session_has_cut_off_waits_for_the_next_ones_settings(agent):
    agent._handle({"type": "cut-off", "paused": False, "cause": ""})
    agent.start_over({})
    assert agent._must_wait(float("inf"))


def test_a_second_session_hears_of_a_file_that_was_edited_during_the_first(agent, tmp_path):
    (file := tmp_path / "job.py").touch()
    state = agent.state
    state.started_at -= 60
    agent.start_over({})
    state.settings, state.rank, state.channel = {}, 0, mock.Mock()
    with mock.patch("rankdbg.job.agent.state.users_files", return_value={str(file)}):
        state.tell_of_new_files()
    state.channel.send.assert_called_once_with(
        {"type": "loaded", "files": [str(file)], "edited": [str(file)]}
    )


def test_an_agent_that_has_lost_its_hub_keeps_no_value_alive_that_was_looked_at(agent):
    agent._debugger, value = mock.Mock(), threading.Event()
    agent._request_server()._variables.handle_for(Child("value", value))
    reference = weakref.ref(value)
    del value
    assert reference() is not None
    agent._handle({"type": "cut-off", "paused": False, "cause": ""})
    assert reference() is None


def test_a_thread_keeps_its_name_in_the_evidence_and_one_without_is_a_native_one():
    begun, done = threading.Barrier(3), threading.Event()

    def wait():
        begun.wait()
        done.wait()

    threading.Thread(target=wait, name="native-loader").start()
    _thread.start_new_thread(wait, ())
    begun.wait()
    try:
        names = {each["name"] for each in evidence.gather(1)["record"]["threads"]}
    finally:
        done.set()
    assert names >= {"native-loader", "a native thread"}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_flat_views_hold_just_the_elements_asked_for(shape, data):
    array = numpy.arange(numpy.prod(shape)).reshape(shape).T
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    held = [element for view in flat_views(array, start, stop) for element in view.flat]
    assert held == list(array.flat[start:stop])


def test_a_rank_in_a_counted_wait_does_not_seem_to_run_when_another_steps(monkeypatch):
    monkeypatch.setattr(activity, "_STILL_SECONDS", 1e-9)
    frame = FrameCopy(1, 1, compile("", "train.py", "exec"), 1, None)
    monkeypatch.setattr(activity.threads, "copy_of_top_frame", lambda _: frame)
    rank, waits = activity.Activity(), [Op("all_reduce", None, key="world")]
    rank.start_over()
    assert [rank.sample(waits, 0)["wait"] is not None for _ in range(2)] == [False, True]
    rank.begin_epoch()
    assert rank.sample(waits, 1)["wait"]["op"] == "all_reduce"


def test_the_crash_buffer_closes_no_file_that_a_thread_of_the_job_opens_meanwhile():
    buffer, jobs = CrashBuffer(), []

    def move_up_while_the_job_runs(descriptor):
        moved = move_up(descriptor)
        jobs.append(os.open(os.devnull, os.O_RDONLY))
        return moved

    before = set(os.listdir("/proc/self/fd"))
    buffer.open(move_up_while_the_job_runs, map_file)
    assert os.readlink(f"/proc/self/fd/{jobs[0]}") == os.devnull
    os.close(jobs[0])
    os.close(buffer.descriptor)
    assert set(os.listdir("/proc/self/fd")) <= before
