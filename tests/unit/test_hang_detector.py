"""When the hub looks for a hang, on a clock that the test turns."""

import pytest

from rankdbg.hub.core.hang_detector import Abort, Announce, HangDetector, TakeSample, TakeSnapshot
from rankdbg.hub.core.readings import Sample
from support.simulation import Simulation

HANG = {"kind": "hang", "cause": "stall", "ranks": [1], "message": "", "where": []}


class Watch:
    """Plays the hub's shell. A rank stands still and idles, unless the test names it in one of the sets."""

    def __init__(self, ranks=2, **options):
        self.job = Simulation(ranks, **{"hang_after": 10, **options})
        self.detector = HangDetector(self.job.session, lambda: self.job.now)
        self.moving, self.computing, self.on_device, self.silent, self.unmeasured = (set() for _ in range(5))
        self.findings = [HANG]
        self.while_collecting = lambda: None
        self.sampled_at, self.snapshots_at, self.outcomes = [], [], []

    def samples(self):
        now, samples = self.job.now, {}
        for number, rank in enumerate(self.job.session.table.live_ranks()):
            position = {"position": now * (number in self.moving), "on_device": number in self.on_device}
            usage = None if number in self.unmeasured else [now * (number in self.computing), 0, 0]
            position = None if number in self.silent else position
            samples[rank] = Sample(now, rank.wait, position, usage, wait_number=rank.wait_number)
        return samples

    def until(self, moment):
        while self.detector.wake_at <= moment:
            self.job.advance(self.detector.wake_at - self.job.now)
            commands = self.detector.advance()
            while commands:
                commands += self._carry_out(commands.pop(0))
        self.job.advance(moment - self.job.now)
        return self

    def _carry_out(self, command):
        if isinstance(command, TakeSample):
            self.sampled_at.append(self.job.now)
            return self.detector.on_samples(self.samples())
        if isinstance(command, TakeSnapshot):
            self.snapshots_at.append(self.job.now)
            self.readings = list(command.readings.values())
            self.while_collecting()
            return self.detector.on_report({"findings": self.findings, "notes": ["a note"]})
        self.outcomes.append(command)
        return []


def waiting(ranks=2, **options):
    watch = Watch(ranks, **options)
    watch.job.wait("r0", seq=1)
    return watch


@pytest.mark.parametrize(("hang_after", "interval"), [(0.5, 0.25), (10, 2), (600, 5)])
def test_samples_come_five_times_in_a_timeout_within_bounds(hang_after, interval):
    assert Watch(hang_after=hang_after).until(2 * interval).sampled_at == [interval, 2 * interval]


def test_a_wait_is_examined_once_it_has_been_seen_for_the_timeout_and_only_once():
    watch = waiting().until(100)
    assert watch.snapshots_at == [12]
    assert [(each.notes, each.pauses) for each in watch.outcomes] == [(["a note"], True)]


@pytest.mark.parametrize("is_sampling", [False, True])
def test_a_suspension_does_not_count_and_a_hang_after_it_is_still_found(is_sampling):
    watch = waiting().until(6)
    if is_sampling:
        assert watch.detector.advance() == [TakeSample()]
    watch.job.advance(100)
    watch.job.session.on_suspension_over()
    if is_sampling:
        assert watch.detector.on_samples(watch.samples()) == []
    else:
        assert watch.detector.advance() == [TakeSample()]
    assert watch.until(200).snapshots_at == [118]


@pytest.mark.parametrize("ends", [False, True])
def test_a_call_that_lacks_no_rank_is_looked_at_twice_since_it_may_be_ending(ends):
    watch = waiting(aborts_on_hang=True)
    watch.findings = [{**HANG, "cause": "no-rank-missing", "ranks": []}]
    assert (watch.until(13).snapshots_at, watch.outcomes) == ([12], [])
    if ends:
        watch.job.wait("r0", seq=2)
        watch.findings = []
    assert any(isinstance(each, Abort) for each in watch.until(20).outcomes) != ends


def test_ranks_that_go_from_call_to_call_are_never_examined():
    watch = Watch()
    for seq in range(1, 20):
        watch.job.wait("r0", seq)
        watch.until(9 * seq)
    assert watch.snapshots_at == []


def test_a_rank_that_polls_its_call_over_several_lines_is_still_waiting():
    watch = waiting()
    watch.moving = {0}
    assert watch.until(20).snapshots_at == [12]


@pytest.mark.parametrize("runs_between", [False, True], ids=["polls", "works on"])
def test_a_wait_goes_on_when_its_loop_is_first_seen_on_another_line(runs_between):
    watch = waiting(3)
    watch.job.wait("r1", seq=1)
    watch.until(11)
    if runs_between:
        watch.job.say("r0", "activity", wait=None, progress={"world": 1}, epoch=0)
    watch.job.wait("r0", seq=1, stands_at=51)
    watch.until(20)
    assert [each.has_waited_for(10) for each in watch.readings] == [not runs_between, True, False]


def test_ranks_that_all_stand_still_are_examined_once_for_each_standstill():
    watch = Watch()
    watch.findings = []
    assert watch.until(100).snapshots_at == [12]
    watch.moving = {0}
    watch.until(104).moving.clear()
    assert watch.until(200).snapshots_at == [12, 116]
    assert [each.notes for each in watch.outcomes] == [[], []]


def test_a_rank_that_sleeps_while_another_works_is_left_alone():
    watch = Watch()
    watch.computing = {1}
    assert watch.until(100).snapshots_at == []


def test_a_rank_that_stands_still_beside_its_worker_is_examined_without_notes():
    watch = Watch()
    watch.job.join("w", parent="r1")
    assert watch.until(100).snapshots_at == [12]
    assert watch.outcomes[0].notes == []


@pytest.mark.parametrize(
    ("how", "is_still"), [("moving", False), ("computing", False), ("unmeasured", False), ("silent", True)]
)
def test_what_counts_as_standing_still(how, is_still):
    watch = waiting()
    getattr(watch, how).add(1)
    assert watch.until(12).readings[1].is_still_for(10) is is_still


def test_a_slow_rank_is_examined_again_once_it_stands_still():
    watch = waiting()
    watch.computing, watch.findings = {1}, []
    watch.until(30).computing.clear()
    assert watch.until(100).snapshots_at == [12, 40]


def test_the_snapshot_waits_for_ranks_that_began_to_wait_later():
    watch = waiting(3).until(5)
    watch.job.wait("r1", seq=1)
    assert watch.until(100).snapshots_at == [16]


def test_but_not_for_ever():
    watch = waiting(3)
    for seq in range(1, 20):
        watch.job.wait("r1", seq)
        watch.until(2 * seq)
    assert watch.snapshots_at == [20]


@pytest.mark.parametrize(("resumed_at", "examined_at"), [(9.5, 20), (51, 62)], ids=["brief", "long"])
def test_a_pause_starts_the_count_anew(resumed_at, examined_at):
    watch = waiting().until(9)
    watch.job.stop("r1", line=3)
    watch.until(resumed_at).job.do("resume")
    assert watch.until(100).snapshots_at == [examined_at]
    assert not [moment for moment in watch.sampled_at if 9 < moment < resumed_at]


def test_a_diagnosis_is_dropped_if_the_job_was_stopped_meanwhile():
    watch = waiting()
    watch.while_collecting = lambda: watch.job.stop("r1", line=3)
    assert (watch.until(20).snapshots_at, watch.outcomes) == ([12], [])


@pytest.mark.parametrize("option", [{"pycharm": "localhost:1"}, {"awaits_client": True}])
def test_a_job_that_may_be_held_elsewhere_is_not_sampled(option):
    assert waiting(**option).until(100).sampled_at == []


@pytest.mark.parametrize(("findings", "commands"), [([HANG], [Announce, Abort]), ([], [Announce])])
def test_only_a_finding_aborts(findings, commands):
    watch = waiting(aborts_on_hang=True)
    watch.findings = findings
    assert [type(each) for each in watch.until(12).outcomes] == commands


def test_launchers_must_be_seen_waiting_twice():
    watch = Watch(0)
    watch.job.join("torchrun", launcher=True)
    assert (watch.until(12).snapshots_at, watch.outcomes) == ([12], [])
    assert (watch.until(24).snapshots_at, len(watch.outcomes)) == ([12, 24], 1)


def test_a_job_with_no_process_yet_is_left_alone():
    assert Watch(0).until(100).snapshots_at == []


@pytest.mark.parametrize(("moving", "snapshots_at"), [(set(), [12]), ({1}, [])], ids=["stuck", "healthy"])
def test_a_rank_that_spins_for_its_device_is_judged_by_its_position_alone(moving, snapshots_at):
    watch = Watch()
    watch.on_device, watch.computing, watch.moving = {1}, {1}, moving
    assert watch.until(100).snapshots_at == snapshots_at


def test_a_rank_stays_overdue_on_its_device_over_a_pause_until_it_moves():
    watch = Watch()
    watch.on_device = {1}

    def is_overdue_at(moment):
        return watch.until(moment).detector.is_overdue_on_device(watch.samples())

    assert [is_overdue_at(10), is_overdue_at(12)] == [False, True]
    watch.job.stop("r0", line=3)
    assert is_overdue_at(20)
    watch.job.do("resume")
    assert is_overdue_at(24)
    watch.moving = {1}
    assert not is_overdue_at(26)
    watch.moving = set()  # a loop comes back to the same place
    assert not is_overdue_at(28)
