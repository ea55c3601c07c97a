"""`run --record` and `rankdbg replay`."""

import stat
import sys

import pytest

from support.sandbox import RANKDBG, free_port, lines_of, plain_ranks, torchrun, values


def record(box, command, *options, ranks="1", status=0, **more):
    run = box.rankdbg("run", "--record", "rec", "--record-ranks", ranks, *options, *command, **more)
    assert status is None or run.status == status, run.err
    assert "goes on without it" not in run.err
    return run


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tensor", "pipeline"])
def test_the_losses_are_the_same_bit_for_bit(box, backend, kind):
    job = box.copy("parallel.py")
    recorded = lines_of(1, record(box, [*plain_ranks(2, job, fresh=True), kind], env={"STEPS": "5"}).out)
    run = box.rankdbg("replay", "rec", "--rank", "1")
    assert (run.status, len(recorded)) == (0, 5)
    assert lines_of(1, run.out) == recorded
    assert run.err == "rankdbg: Replaying rank 1 of 2. The program will write its own files again.\n"


EVERYTHING = """
    import os, time, torch, torch.distributed as dist, torch.multiprocessing as mp
    import torch.distributed._functional_collectives as functional

    def main(rank, port):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
        torch.manual_seed(int(os.environ.get("SEED") or time.time_ns()) + rank)
        got, store, pair = [], dist.distributed_c10d._get_default_store(), dist.new_group([1, 2])
        store.set(f"of {rank}", str(torch.rand(1).item()))
        got.append(store.get("of 0"))
        objects = [None] * 3
        dist.all_gather_object(objects, {"value": torch.rand(1).item(), "text": "x" * rank})
        got.append(objects)
        # Only once rank 1 has gone on from its call does rank 0 make its own.
        late, note = torch.rand(2, 3).t().contiguous(), torch.rand(1)
        if rank == 0:
            dist.recv(note, 1)
        work = dist.all_reduce(late, async_op=True)
        if rank == 1:
            dist.send(note, 0)
        work.wait()
        got.append(late.tolist())
        late.zero_()
        got.append(dist.all_reduce(torch.rand(1), async_op=True).get_future().wait()[0].tolist())
        got.append(functional.reduce_scatter_tensor(torch.rand(3), "sum", 0, dist.group.WORLD).tolist())
        mixed = torch.empty(3, dtype=torch.bfloat16)
        dist.all_to_all_single(mixed, torch.rand(3).bfloat16())
        if rank == 2:
            dist.send(torch.rand(1), 1)
        if rank == 1:
            source = None if dist.get_backend() == "gloo" else 2  # NCCL cannot receive from just anybody
            got.append((dist.recv(note, source), note.item()))
        if rank:
            dist.broadcast(mixed[:1], 2, pair)
        os.write(1, f"rank {rank} {got} {mixed.tolist()}\\n".encode())
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        mp.spawn(main, (os.environ["PORT"],), nprocs=3)
"""


@pytest.mark.torch
def test_all_that_a_spawned_rank_receives_is_recorded(box, backend):
    recorded = record(box, ["python", box.write(EVERYTHING)], env={"PORT": str(free_port())})
    assert lines_of(1, box.rankdbg("replay", "rec").out) == lines_of(1, recorded.out) != []


@pytest.mark.torch
def test_recording_changes_no_result(box, backend):
    command = ["env", "SEED=1", "python", box.write(EVERYTHING)]
    plain = box.spawn(command, env={"PORT": str(free_port())}).finish()
    recorded = record(box, command, ranks="all", env={"PORT": str(free_port())})
    assert sorted(recorded.out.splitlines()) == sorted(plain.out.splitlines()) != []


COUNTS = """
    import os, signal, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, token, everything = dist.get_rank(), os.environ.get("HF_TOKEN"), dict(os.environ)
    for step in range(50):
        total = torch.full([1000], float(step))  # @make
        dist.all_reduce(total)  # @reduce
        os.write(1, f"rank {rank} step {step} total {total[0].item()}\\n".encode())
        if (rank, step) == (1, 40) and os.path.exists("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        assert (rank, step) != (1, 40) or not os.path.exists("fail"), "at step 40"
    dist.destroy_process_group()
"""


@pytest.mark.torch
def test_a_crash_comes_again_and_can_be_debugged(box, backend):
    job = box.write(COUNTS)
    (box.folder / "fail").touch()
    record(box, torchrun(2, job), status=1)
    run = box.debug(["rankdbg", "replay", "rec"], "p step, total[0].item()", status=1)
    assert values(run.answers[0]) == {1: "(40, 80.0)"}
    assert "AssertionError: at step 40" in run.err


BY_CHANCE = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    store.set("key", "value")
    torch.manual_seed(time.time_ns())  # @seed
    import numpy.random
    print("rank 0", torch.rand(1).item(), numpy.random.rand(), store.get("key"), flush=True)
    dist.destroy_process_group()
"""


@pytest.mark.torch
def test_what_is_typed_at_a_stop_is_neither_recorded_nor_replayed(box):
    job = box.write(BY_CHANCE)
    typed = "p torch.manual_seed(7).initial_seed(), store.get('key'), __import__('numpy.random').__name__"
    recorded, replayed = (
        box.debug(command, typed, "continue", breaks=[job.at("seed")], options=options)
        for command, options in [
            (plain_ranks(1, job, fresh=True), ["--record", "rec"]),
            (["rankdbg", "replay", "rec"], []),
        ]
    )
    assert values(replayed.answers[0]) == values(recorded.answers[0]) == {0: "(7, b'value', 'numpy')"}
    assert lines_of(0, replayed.err)[-1:] == lines_of(0, recorded.err) != []


@pytest.mark.torch
def test_a_recording_that_is_cut_short_replays_up_to_its_last_whole_entry(box):
    (box.folder / "kill").touch()
    record(box, plain_ranks(2, box.write(COUNTS), fresh=True), status=None)
    (box.folder / "kill").unlink()
    file = box.folder / "rec/rank-1.rec"
    for steps in (41, 40):
        run = box.rankdbg("replay", "rec")
        assert (run.status, len(lines_of(1, run.out))) == (0, steps)
        assert "The recording ends here" in run.err
        file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.torch
def test_a_program_that_leaves_the_recording_is_told_where(box):
    job = box.write(COUNTS)
    record(box, plain_ranks(2, job, fresh=True))
    line = job.line("reduce")
    for old, new, how in [
        ("float(step)", "float(step + (step == 3))", "call 4 sends other data"),
        ("[1000]", "[999]", "call 1 is another"),
    ]:
        box.write("\n    # a line more" + COUNTS.replace(old, new))
        run = box.rankdbg("replay", "rec")
        assert run.status == 1
        for part in (
            how,
            f"recorded: all_reduce of [1000] float32 on ranks 0-1 at {job}:{line}\n",
            f"{job}:{line + 1}\n",
        ):
            assert part in run.err
    run = box.rankdbg("replay", "rec", "--keep-going")
    assert (run.status, len(lines_of(1, run.out)), run.err.count("has left")) == (0, 50, 1)


@pytest.mark.torch
def test_a_recording_is_private_has_no_secrets_and_keeps_to_its_limit(box):
    secrets = {"HF_TOKEN": "first-secret", "ODD_NAME": "second-secret"}
    command = [*plain_ranks(2, box.write(COUNTS), fresh=True), "--api_key", "third-secret"]
    run = record(box, command, "--record-limit", "100K", env=secrets)
    assert "reached its limit of 102,400 bytes" in run.err
    assert len(lines_of(1, run.out)) == 50
    file = box.folder / "rec/rank-1.rec"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    assert 90_000 < file.stat().st_size <= 102_400
    assert b"-secret" not in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"recording 1", b"recording 9", 1))
    assert "newer than this rankdbg" in box.rankdbg("replay", "rec").err
    assert "holds rank 1, and not rank 0" in box.rankdbg("replay", "rec", "--rank", "0").err


INTERRUPTED = """
    import random, signal, sys

    def out_of_time(number, frame):
        raise RuntimeError("out of time")

    def signal_inside_the_recorder(frame, event, argument):
        if frame.f_code.co_name == "write" and frame.f_code.co_filename.endswith("recording.py"):
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, out_of_time)
    try:
        sys.setprofile(signal_inside_the_recorder)
        random.seed(1)
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.matrix
def test_what_a_signals_handler_raises_in_the_recorder_reaches_the_job(box):
    run = box.rankdbg("run", "--record", "rec", sys.executable, box.write(INTERRUPTED))
    assert (run.status, run.out) == (0, "out of time\n")


@pytest.mark.matrix
def test_a_seed_with_only_a_version_is_passed_on_as_it_is(box):
    job = box.write(
        "import random; random.seed(version=2); print(random.random() != random.Random(2).random())"
    )
    run = box.rankdbg("run", "--record", "rec", sys.executable, job)
    assert (run.status, run.out) == (0, "True\n")


@pytest.mark.torch
def test_on_a_full_disk_the_job_goes_on(box):
    (box.folder / "rec").mkdir()
    small_disk = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=100k tmpfs rec && exec "$@"', "sh"]
    run = box.spawn(
        [*small_disk, RANKDBG, "run", "--record", "rec", *plain_ranks(2, box.write(COUNTS), fresh=True)]
    ).finish()
    assert (run.status, len(lines_of(0, run.out))) == (0, 50)
    assert "The recording of rank 0 stops here: the disk" in run.err
