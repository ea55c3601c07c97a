"""Real frameworks under their real launchers."""

import json
import re
from pathlib import Path

import pytest

from support import tools
from support.editor import listen
from support.sandbox import free_port, lines_of, places, values
from support.terminal import Terminal


@pytest.fixture
def finetune(box):
    tools.package("peft")
    box.copy("finetune.sh")
    return box.copy("finetune.py")


def test_the_fine_tune_at_the_prompt(box, finetune):
    terminal = Terminal(box, "run", "-b", finetune.at("backward"), "--", "bash", "finetune.sh")
    terminal.wait_for_prompt("0-1")
    assert f"ranks 0-1 stopped at finetune.py:{finetune.line('after')}" in terminal.command("next")
    losses = re.fullmatch(r"rank 0: ([\d.]+)\nrank 1: ([\d.]+)\n", terminal.command("p loss.item()"))
    assert losses[1] != losses[2]
    terminal.command("clear")
    terminal.press("continue\r")
    assert terminal.finish() == 0
    assert terminal.text.count("finished 3 steps") == 2


def test_the_fine_tune_in_an_editor(box, finetune):
    run, editor = listen(box, ["bash", "finetune.sh"])
    editor.run_to(finetune, "backward", ranks=2)
    editor.step("next", 1)
    assert [editor.top(thread)["line"] for thread in (1, 2)] == [finetune.line("after")] * 2
    assert len({float(editor.evaluate(thread, "loss.item()")["result"]) for thread in (1, 2)}) == 2
    assert editor.finish(finetune) == 0
    assert run.finish().out.count("finished 3 steps") == 2


def test_a_breakpoint_inside_the_stock_trainer(box, finetune):
    run = box.debug(["bash", "finetune.sh"], "next", "p RANK", breaks=["transformers.Trainer.compute_loss"])
    assert run.answers[0]["groups"][0]["file"].endswith("transformers/trainer.py")
    assert values(run.answers[1]) == {0: "0", 1: "1"}


@pytest.mark.parametrize(
    ("name", "launcher", "env"),
    [
        ("zero.py", "deepspeed --num_gpus 2 --master_port", {"DS_ACCELERATOR": "cpu"}),
        (
            "accelerated.py",
            "accelerate launch --multi_gpu --num_processes 2 --main_process_port",
            {"ACCELERATE_USE_CPU": "true"},
        ),
    ],
)
def test_ranks_step_over_backward_together(box, name, launcher, env):
    tools.package(launcher.split()[0])
    job = box.copy(name)
    run = box.debug(
        [*launcher.split(), free_port(), job], "next", "p loss.item()", breaks=[job.at("backward")], env=env
    )
    assert places(run.answers[0]) == dict.fromkeys(range(2), ("stopped", job.line("after")))
    assert len(set(values(run.answers[1]).values())) == 2
    assert len(re.findall(r"rank \d finished", run.err)) == 2


@pytest.mark.parametrize(
    ("launcher", "flags", "library"),
    [
        ("mpirun.openmpi", ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"], "libmpi.so.40"),
        ("mpirun.mpich", [], "libmpi.so.12"),
    ],
)
def test_mpi4py_ranks_wait_and_catch_up(box, launcher, flags, library):
    tools.package("mpi4py")
    job = box.copy("mpi_sum.py")
    command = [tools.program(launcher), *flags, "-np", "3", "python", job]
    breaks = [job.at("reduce") + " if RANK == 0", job.at("before") + " if RANK == 1"]
    # mpi4py's wheel looks for MPICH under its usual name, which Debian changes.
    for found in Path("/usr/lib").glob("*/libmpich.so.12"):
        (box.folder / "libmpi.so.12").symlink_to(found)
    env = {"MPI4PY_LIBMPI": library, "LD_LIBRARY_PATH": str(box.folder)}
    run = box.debug(command, "status", "next", "p total", "p comm.allreduce(1)", breaks=breaks, env=env)
    assert "allreduce is refused: it needs rank 2 too" in run.answers[3]["groups"][0]["error"]
    assert run.answers[0]["groups"][2]["detail"] == "waiting in allreduce for ranks 0-1"
    assert values(run.answers[2]) == {0: "6", 1: "6"}
    assert run.err.count("total 6") == 3


def test_a_zero_3_parameter_shows_its_full_shape(box):
    tools.package("deepspeed")
    job = box.copy("zero.py")
    command = ["deepspeed", "--num_gpus", "2", "--master_port", free_port(), job]
    env = {"DS_ACCELERATOR": "cpu", "STAGE": "3"}
    run = box.debug(
        command,
        "p model[0].weight",
        "compare model[0].weight",
        "compare model",
        breaks=[job.at("after")],
        env=env,
    )
    for shown in values(run.answers[0]).values():
        assert shown.startswith("Parameter[8, 8] float32 cpu (ZeRO-3) local shard [32] min=")
    assert "these are local shards" in run.answers[1]["groups"][1]["differences"][0]["text"]
    assert len(run.answers[2]["groups"]) == 1
    assert "sharded on purpose" in run.answers[2]["skipped"][0]


@pytest.mark.parametrize("name", ["finetune.py", "zero.py"])
def test_no_finding_and_replay_and_solo(box, name):
    tools.package("peft")
    tools.package("deepspeed")
    box.copy("finetune.sh")
    box.copy(name)
    deepspeed = [
        "env",
        "DS_ACCELERATOR=cpu",
        "deepspeed",
        "--num_gpus=2",
        f"--master_port={free_port()}",
        name,
    ]
    command = deepspeed if name == "zero.py" else ["bash", "finetune.sh"]
    watching = ["--check=all", "--hang-after=3", "--on-hang=abort", "--report=report.json"]
    recorded = box.rankdbg("run", *watching, "--record", "rec", "--record-ranks", "1", *command)
    assert json.loads((box.folder / "report.json").read_text())["findings"] == []
    assert "goes on without it" not in recorded.err
    assert lines_of(1, box.rankdbg("replay", "rec").out) == lines_of(1, recorded.out) != []
    assert "rank 5 finished" in box.rankdbg("solo", "--rank=5", "--world-size=8", *command).out


def test_a_node_that_accelerate_waits_for(box):
    tools.package("accelerate")
    layout = "--multi_gpu --num_machines 2 --num_processes 4 --machine_rank 0 --main_process_ip 127.0.0.1"
    command = ["accelerate", "launch", *layout.split(), "--main_process_port", free_port(), "job.py"]
    run = box.rankdbg("run", "--hang-after=1", "--on-hang=abort", "--report=report.json", *command)
    (found,) = json.loads((box.folder / "report.json").read_text())["findings"]
    assert (run.status, found["cause"], found["ranks"]) == (124, "rendezvous", [2, 3])
    assert found["message"].startswith("accelerate on ")


def test_solo_has_accelerates_own_settings(box):
    tools.package("accelerate")
    job = box.write("import os; print(os.environ['ACCELERATE_MIXED_PRECISION'], os.environ['RANK'])")
    run = box.rankdbg(
        "solo", "accelerate", "launch", "--multi_gpu", "--num_processes=2", "--mixed_precision", "fp16", job
    )
    assert run.out == "fp16 0\n"


def test_with_only_mpi4py_the_odd_rank_out_is_named(box):
    tools.package("mpi4py")
    job = box.write("""
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            MPI.COMM_WORLD.recv(source=0)  # @odd
        MPI.COMM_WORLD.Barrier()
    """)
    mpirun = [tools.program("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    run = box.rankdbg("run", "--hang-after=2", "--on-hang=abort", *mpirun, "-np", "3", "python", job)
    assert f"Rank 1 is the odd one out.\nRank 1 waits in recv (job.py:{job.line('odd')})" in run.err
