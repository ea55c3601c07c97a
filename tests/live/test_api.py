"""`rankdbg.api` on real jobs, from this process."""

import asyncio
import dataclasses
import os
import signal
import sys

import psutil
import pytest

from rankdbg import __version__, api
from rankdbg.api import LaunchSpec, RankdbgError, RankGroup, sync
from support.sandbox import PATIENCE, plain_ranks, still_alive

EXAMPLE = """
    from rankdbg.api import LaunchSpec, sync

    spec = LaunchSpec(["torchrun", "--nproc_per_node=2", "train.py"], breakpoints=["train.py:30"])
    with sync.launch(spec) as job:
        job.wait_for_stop(timeout=60)
        for group in job.evaluate("step"):
            print(group.ranks, group.value)
"""
LOOP = "import time\ngoing = True\nprint('up', flush=True)\nwhile going: time.sleep(0.01)"


pytestmark = pytest.mark.usefixtures("inside_the_box")


def failure_of(call, *arguments, **options):
    with pytest.raises(RankdbgError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.torch
def test_a_script_reads_a_variable_on_all_ranks_of_torchrun(box):
    box.write("step = 7\n" * 29 + "print('past the breakpoint')", "train.py")
    run = box.spawn(["python", "-W", "error", box.write(EXAMPLE)], env={"PET_STANDALONE": "1"}).finish()
    assert (run.status, run.out) == (0, "(0, 1) 7\n")
    assert "Traceback" not in run.err


def test_a_whole_session(box):
    program = box.copy("count.py")

    async def session():
        spec = LaunchSpec(plain_ranks(2, program), breakpoints=[f"count.py:{program.line('call')}"])
        async with await api.launch(spec) as job:
            stop = await job.wait_for_stop(PATIENCE)
            assert [(each.rank, each.place.line) for each in stop.threads] == [
                (rank, program.line("call")) for rank in (0, 1)
            ]
            assert [each.id for each in await api.jobs()] == [job.id]
            assert await job.evaluate("step") == [RankGroup((0, 1), "0")]
            assert await job.evaluate("print('hi')") == [RankGroup((0, 1), "None", output="hi\n")]
            assert await job.evaluate("1 // RANK") == [
                RankGroup((0,), None, "ZeroDivisionError: integer division or modulo by zero", "exception"),
                RankGroup((1,), "1"),
            ]
            compared = await job.compare("{'same': 1, 'own': RANK}")
            assert [group.ranks for group in compared.groups] == [(0,), (1,)]
            assert compared.differences == (api.Difference((1,), "['own']", "1 against 0"),)
            sources = ["RANK", "[1]", "iter([RANK])"]  # the last one only reads alike
            assert [(await job.compare(each)).is_identical for each in sources] == [False, True, False]

            assert (await job.step("into")).focused.place.function == "double"
            (stacks,) = await job.stacks()
            assert [frame.function for frame in stacks.value] == ["double", "main", "<module>"]
            assert await job.source(stacks.value[0].file) == program.path.read_text()
            assert await job.evaluate("total", level=1) == [RankGroup((0, 1), "0")]

            (first,) = await job.breakpoints()
            assert (first.file, first.hits) == (str(program), 2)
            await job.remove_breakpoint(first.id)
            added = await job.add_breakpoint(f"{program.line('end')} if RANK == 1")
            await job.resume()
            assert (await job.wait_for_stop(PATIENCE)).focused.breakpoints == (added.id,)
            assert await job.evaluate("total") == [RankGroup((1,), "30")]
            await job.resume()
            assert await job.wait_for_stop(PATIENCE) is None
            assert (job.exit_status, await api.jobs()) == (0, [])
            assert [event.ranks async for event in job.events()] == [(0, 1), (0, 1), (1,)]
            with pytest.raises(dataclasses.FrozenInstanceError):
                stop.focus = None

    asyncio.run(session())


def test_leaving_the_block_ends_the_job_and_leaves_this_process_as_it_was(box, capfd):
    def state():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        return os.getcwd(), handlers, dict(os.environ), psutil.Process().children()

    program, before = box.write(LOOP, "sub/job.py"), state()
    spec = LaunchSpec([sys.executable, program.path], cwd=program.path.parent, breakpoints=["job.py:3"])
    with pytest.raises(KeyError), sync.launch(spec) as job:
        assert job.wait_for_stop(PATIENCE).focused.place.line == 3
        assert job.evaluate("__import__('os').getcwd()")[0].value == repr(str(program.path.parent))
        tree = psutil.Process().children(recursive=True)
        raise KeyError
    assert (job.exit_status, still_alive(tree), os.listdir(box.runtime)) == (143, [], [])
    assert (state(), capfd.readouterr()) == (before, ("", ""))
    assert failure_of(job.evaluate, "1").code == "job-ended"


def test_a_wait_can_be_taken_up_again_and_an_endless_expression_is_interrupted(box):
    program = box.write("open('gate').read()\nvalue = 1\nprint(value)")
    open_gate = box.gate()
    with sync.launch(LaunchSpec(["python", program.path], breakpoints=["job.py:3"])) as job:
        error = failure_of(job.wait_for_stop, timeout=0.01)
        assert (isinstance(error, TimeoutError), error.code) == (True, "timeout")
        assert failure_of(next, job.events(timeout=0.01)).code == "timeout"
        assert failure_of(job.step).code == "refused"
        open_gate()
        assert job.wait_for_stop(PATIENCE)
        assert failure_of(job.evaluate, "while True: pass", timeout=0.2).code == "timeout"
        assert job.evaluate("value", timeout=PATIENCE)[0].value == "1"


def test_a_crash_stops_the_job_and_its_diagnosis_outlives_it(box):
    program = box.write("import os, sys\nprint(os.environ['WORD'], repr(sys.stdin.read()))\n1 / 0")
    spec = LaunchSpec(["python", program.path], env={"WORD": "given"}, reports=["run.json"])
    with open("out", "w") as out, open("err", "w") as err, sync.launch(spec, stdout=out, stderr=err) as job:
        assert job.wait_for_stop(PATIENCE).focused.fatal
        job.resume()
        assert job.wait_for_stop(PATIENCE) is None
        diagnosis = job.why()
        assert [event.finding for event in job.events() if event.finding] == list(diagnosis.findings)
    (finding,) = diagnosis.findings
    assert (job.exit_status, finding.kind, finding.ranks, finding.where[0].line) == (1, "crash", (0,), 3)
    assert (box.folder / "out").read_text() == "given ''\n"
    assert "ZeroDivisionError" in (box.folder / "err").read_text()
    diagnosis.save(box.folder / "saved.html")
    assert sync.load_report("saved.html") == sync.load_report("run.json") == diagnosis


@pytest.mark.torch
def test_a_hang_stops_the_job_with_its_diagnosis(box):
    program = box.write("""
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            time.sleep(1000)  # @stuck
        dist.barrier()
    """)
    with sync.launch(LaunchSpec(plain_ranks(2, program), hang_after=2, gather=0)) as job:
        assert job.wait_for_stop(PATIENCE)
        findings = job.why().findings
    assert (findings[0].kind, findings[0].ranks) == ("hang", (1,))
    assert findings[0].where[0] == api.Location(str(program), program.line("stuck"))


def test_a_job_that_was_attached_to_runs_on(box):
    run = box.start("run", "python", box.write(LOOP))
    run.stdout.wait_for("up")
    (listed,) = sync.jobs()
    assert failure_of(sync.attach, "nosuch").code == "not-found"
    with sync.attach(listed.id) as job:
        assert job.status().threads[0].state == "running"
        assert job.pause(timeout=PATIENCE).focused.reason == "pause"
        assert failure_of(job.focus, 5).code == failure_of(job.remove_breakpoint, 5).code == "not-found"
    assert [each.state for each in sync.jobs()] == ["running"]
    with sync.attach() as job:
        job.terminate(timeout=PATIENCE)
    assert job.exit_status == run.finish().status == 143


def test_leaving_does_not_end_a_pause_of_somebody_elses(box):
    with sync.launch(LaunchSpec(["python", box.write(LOOP).path], stop_on_entry=True)) as owner:
        owner.wait_for_stop(PATIENCE)
        with sync.attach(owner.id) as visitor:
            visitor.resume()
            visitor.pause(timeout=PATIENCE)
            visitor.resume()
            owner.status()  # the events before its answer have arrived
            owner.pause(timeout=PATIENCE)
        assert owner.status().threads[0].state == "stopped"


def test_the_source_is_the_one_that_runs(box):
    program = box.write(LOOP)
    with sync.launch(LaunchSpec(["python", program.path], breakpoints=[f"{program}:4"])) as job:
        place = job.wait_for_stop(PATIENCE).focused.place
        job.evaluate("1")
        program.path.write_text("# edited")
        assert job.source(place.file, revision=place.revision).strip() == LOOP


def test_a_job_without_rankdbg_is_inspected_from_outside(box):
    run = box.spawn(["python", box.write(LOOP)])
    run.stdout.wait_for("up")
    sync.inspect(pid=run.process.pid).save("outside.json")
    assert "job.py" in box.call("why", "outside.json").out
    assert failure_of(sync.inspect).code == "usage"


def test_a_launch_that_fails_says_why_and_leaves_nothing(box):
    before = psutil.Process().children()
    error = failure_of(sync.launch, LaunchSpec(["true"], breakpoints=["gone.py:1"]))
    assert (error.code, error.cause) == ("not-found", "There is no file gone.py.")
    assert failure_of(sync.launch, LaunchSpec(["true"]), timeout=0.02).code == "timeout"
    assert (os.listdir(box.runtime), psutil.Process().children()) == ([], before)
    with sync.launch(LaunchSpec(["no-such-command"])) as job:
        assert "Command not found" in str(failure_of(job.wait_for_stop, PATIENCE))
    assert job.exit_status == 127
    with sync.launch(LaunchSpec(["true"])) as job:
        assert [event.kind for event in job.events(PATIENCE)] == ["no-ranks"]


def test_a_remote_job_writes_to_the_given_files_and_can_itself_run_rankdbg(box, monkeypatch):
    box.write("#!/bin/sh\necho 'a banner' >&2\nexec sh", "bin/ssh").path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{box.folder}/bin", prepend=os.pathsep)
    spec = LaunchSpec(["sh", "-c", "cat; rankdbg --version"], ssh="stand-in")
    with open("out", "w") as out, open("err", "w") as err, sync.launch(spec, stdout=out, stderr=err) as job:
        assert job.wait_for_stop(PATIENCE) is None
    assert (box.folder / "err").read_text() == "a banner\n"
    assert (job.exit_status, (box.folder / "out").read_text()) == (0, f"rankdbg {__version__}\n")
