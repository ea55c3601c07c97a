"""`rankdbg mcp`, through the official client."""

import asyncio
import contextlib
import os
import re
import shutil
import signal

import pytest
from mcp import Client, StdioServerParameters

from rankdbg.api import JobStatus, Location, RankGroup, ThreadStatus
from rankdbg.frontends.mcp import answers
from support.lab import until
from support.parts import title_of
from support.sandbox import PATIENCE, RANKDBG, TESTS, free_port, plain_ranks, torchrun, values


class Agent:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, fails=False, **arguments):
        result = await self.client.call_tool(tool, arguments)
        print(text := result.content[0].text)
        assert result.is_error == fails, text
        return text


@contextlib.asynccontextmanager
async def agent_in(box):
    async with Client(
        StdioServerParameters(command=RANKDBG, args=["mcp"], env=box.env, cwd=box.folder)
    ) as client:
        yield Agent(client)


@pytest.mark.torch
def test_the_demos_hang_is_found_through_the_tools_alone(box):
    shutil.copy(TESTS.parent / "src/rankdbg/frontends/demo/train.py", box.folder)

    async def session():
        async with agent_in(box) as call:
            found = await call("run", command=torchrun(4, "train.py"), hang_after=2, seconds=PATIENCE)
            assert "Rank 0 called barrier (train.py:11" in found and "dist.barrier()" in found
            assert re.search(r"rank 0, innermost first:\n.*train.py:11 in save", await call("stacks"))

    asyncio.run(session())
    until(lambda: not box.processes())


@pytest.mark.torch
def test_a_missing_node_ends_the_wait(box):
    command = ["torchrun", "--nnodes=2", f"--master-port={free_port()}", "job.py"]

    async def session():
        async with agent_in(box) as call:
            found = await asyncio.wait_for(
                call("run", command=command, hang_after=1, seconds=2 * PATIENCE), PATIENCE
            )
            assert "It wants 2 nodes" in found and "`evaluate`" not in found

    asyncio.run(session())


NAN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for step in range(4):
    scale = torch.tensor(1.0 - 2 * (dist.get_rank() == 1 and step == 2))
    loss = model(torch.ones(2)).sum() * scale.sqrt()  # @sqrt
    loss.backward()
"""


@pytest.mark.torch
def test_a_nan_is_found_through_the_tools_alone(box):
    job = box.write(NAN)

    async def session():
        async with agent_in(box) as call:
            found = await call("run", command=plain_ranks(2, job), checks=["nan"], seconds=PATIENCE)
            assert re.search(rf"Finding \(nan\): .*ank 1(.|\n)*job.py:{job.line('sqrt')}", found)
            assert "rank 1: -1.0" in await call("evaluate", source="scale.item()")

    asyncio.run(session())


COUNTING = """
import os
rank, token = int(os.environ["RANK"]), os.environ.get("API_TOKEN")
print("begun with", token, flush=True)
open(f"gate{rank}").read()
for step in range(3):
    total = step + rank  # @add
    double = 2 * total
"""


def test_a_wait_is_taken_up_and_the_job_is_stepped(box):
    job, gates = box.write(COUNTING), [box.gate(f"gate{rank}") for rank in (0, 1)]

    async def session():
        async with agent_in(box) as call:
            tools = {
                each.name: each.annotations.read_only_hint for each in (await call.client.list_tools()).tools
            }
            assert (len(tools), tools["why"], tools["evaluate"]) == (12, True, False)
            assert "Use `run` or `attach` first" in await call("why", fails=True)
            start = {"stop_at": job.at("add"), "expressions": ["rank"], "env": {"API_TOKEN": "sesame123"}}
            said = await call("run", command=plain_ranks(2, job), seconds=0.1, **start)
            assert "is running" in said and "`wait`" in said
            await asyncio.to_thread(lambda: [open_it() for open_it in gates])
            said += await call("wait", seconds=PATIENCE)
            assert "rank 0: 0\n  rank 1: 1" in said and "begun with <secret>" in said
            assert "sesame123" not in said + await call("evaluate", source="token")
            assert "rank 1: 1" in await call("step", expressions=["total"])
            assert "ranks 0-1: 2" in await call(
                "run_to", place=job.at("add") + " if step == 2", expressions=["step"]
            )
            assert "is identical" in await call("compare", source="step")
            person = await asyncio.to_thread(box.rankdbg, "attach", "--json", "-x", "p step")
            assert values(person.answers[0]) == {0: "2", 1: "2"}
            assert "has ended, with status 0" in await call("run_to", seconds=PATIENCE)
            stored = TESTS / "stored/traces"
            assert "blocks.1.norm" in await call("diff", first=f"{stored}/one", second=f"{stored}/epsilon")

    asyncio.run(session())


@pytest.mark.matrix
@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_it_has_started_ends_with_it(box, number):
    # Like torchrun's ranks, it is out of reach of a signal to its launcher's group.
    job = box.write("import signal\nsignal.pause()  # @wait")
    command = ["setsid", "--fork", "--wait", "python", str(job)]

    async def session():
        async with agent_in(box) as call:
            assert "stopped" in await call("run", command=command, stop_at=job.at("wait"))
            if number:
                (server,) = (each for each in box.processes() if title_of(each).endswith("rankdbg mcp"))
                os.killpg(server.pid, number)

    asyncio.run(session())
    until(lambda: not box.processes())


def test_a_job_that_it_has_attached_to_runs_on(box):
    job = box.write(
        "import os, time\nprint('begun', flush=True)\nwhile not os.path.exists('end'):\n    time.sleep(0.01)"
    )
    run = box.start("run", "python", job)
    run.stdout.wait_for("begun")

    async def session():
        async with agent_in(box) as call:
            await call("attach", job=(await call("list_jobs")).partition(":")[0])
            assert "is stopped" in await call("evaluate", source="1 + 1")

    asyncio.run(session())
    (box.folder / "end").touch()
    assert run.finish().status == 0


def test_an_answer_is_bounded_at_4096_ranks():
    def thread(rank):
        place = Location("/work/train.py", rank % 500, "main")
        return ThreadStatus(f"{rank}/0", rank, "", "host", 1, "stopped", place, "pause", "", (), False)

    status = JobStatus(tuple(map(thread, range(4096))), "4095/0", (), None)
    groups = [RankGroup((rank,), "x" * 9000) for rank in range(4095)] + [RankGroup((4095,), None, "KeyError")]
    text = answers.joined([answers.places(status), answers.values("`x`:", groups)], {})
    assert len(text) < 6000 and "train.py:95 in main" in text.splitlines()[0]
    assert "rank 4095: KeyError" in text and "4088 more values" in text


def test_slips_and_a_job_in_another_folder(box):
    text = "import os\nprint('first line', *range(2000), sep='\\n', flush=True)\na = 1\nb = 2\npass"
    box.write(text)
    box.write(text, "sub/job.py")

    async def session():
        async with agent_in(box) as call:
            await call("run", command=["false"], seconds=PATIENCE)
            said = await call(
                "run", command=["python", "job.py"], cwd="sub", stop_at="job.py:4", seconds=PATIENCE
            )
            assert "sub/job.py:4" in said and re.search(r"first line\n(.|\n)*\[\.\.\.\](.|\n)*\n1999", said)
            assert "has no `line`. It takes place," in await call("run_to", line=5, fails=True)
            assert "`wait` lists the ranks" in await call("step", rank=7, fails=True)
            assert "sub/job.py:5" in await call("run_to", place="job.py:5", seconds=PATIENCE)
            await call("end_job")
            assert "There is no job" in await call("why", fails=True)

    asyncio.run(session())
