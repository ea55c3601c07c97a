"""Runs a training loop for each rank against the agent's real history, with no torch and no process.

Nothing blocks. Each rank's evidence is kept at every call, and the snapshot takes that of the first calls
which cannot meet.
"""

import asyncio
import itertools
import threading
from pathlib import Path

from rankdbg.analysis.diagnosis import diagnose
from rankdbg.common.formats.snapshots import cohort
from rankdbg.common.protocol.history import BACKWARD, FORWARD, STEP, ZERO_GRAD
from rankdbg.job.agent import evidence
from rankdbg.job.collectives.history import history
from rankdbg.job.collectives.oplog import Op, oplog
from rankdbg.job.runtime import threads
from rankdbg.report.excerpts import add_sources
from support.evidence import snapshot

# Under this name, the functions below are a library's, as torch's are.
_LIBRARY = """
def call(job, name="all_reduce", size=1, group="world", purpose=""):
    op = Op(name, None, f"the {group} group", f"0-{job.size - 1}", group)
    op.shapes, op.dtype, op.purpose = [(size,)], "float32", purpose
    oplog.recent.append(oplog.issue(op))
    history.call(op)
    job.moments.append((op.as_wait(), evidence.gather(job.log)["record"]))

def zero_grad(job):
    history.mark(ZERO_GRAD)

def batches(job, count):
    iterator = object()
    for number in range(count):
        history.mark("batch")
        history.count_batches(id(iterator), number + 1, False)
        yield number
    history.mark("end-of-data")
    history.count_batches(id(iterator), count, True)

def forward(job):
    history.mark(FORWARD)

def backward(job):
    history.mark(BACKWARD)
    job.call(size=100, purpose="DDP's gradients")

def step(job):
    history.mark(STEP)
    history.begin_step(history.step + 1)
"""
_NAMES = {"Op": Op, "oplog": oplog, "history": history, "evidence": evidence}
_NAMES |= {"ZERO_GRAD": ZERO_GRAD, "FORWARD": FORWARD, "BACKWARD": BACKWARD, "STEP": STEP}
_METHODS = {}
exec(compile(_LIBRARY, "/env/site-packages/library.py", "exec"), _NAMES, _METHODS)


class Job(type("Library", (), _METHODS)):
    def __init__(self, rank, size, log):
        self.rank, self.size, self.log, self.moments = rank, size, log, []


def findings_of(program, size=2, lookahead=0, log=16):
    """With `lookahead`, hosts make that many further calls before they block. `log` is its length."""
    jobs = [_run(program, Job(rank, size, log)) for rank in range(size)]
    rows = zip(*(job.moments for job in jobs), strict=False)
    fits = (len({(wait["key"], wait["signature"]) for wait, _ in row}) == 1 for row in rows)
    at = len(list(itertools.takewhile(bool, fits)))
    if all(at == len(job.moments) for job in jobs):
        return []
    seen = snapshot(*(_cohort(job, at, lookahead) for job in jobs))
    asyncio.run(add_sources(seen, _read))
    return diagnose(seen)["findings"]


def marks_in(finding):
    lines = (Path(place["file"]).read_text().splitlines()[place["line"] - 1] for place in finding["where"])
    return [line.partition("# @")[2] for line in lines if "# @" in line]


def _run(program, job):
    """On a thread of its own, so that the stacks hold nothing of the test's."""

    def run():
        oplog.forget_parent()
        threads.set_rank_ident(threading.get_ident())
        try:
            program(job)
        except KeyError:  # the one that a program lets through its `finally`
            pass
        finally:
            threads.set_rank_ident(None)
            oplog.forget_parent()

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return job


def _cohort(job, at, lookahead):
    if at == len(job.moments):
        record = job.moments[-1][1]
        ops = [{**op, "finished": True} for op in record["ops"]]
        return cohort(ranks=str(job.rank), **{**record, "state": "exited", "ops": ops, "stack": []})
    wait, (_, record) = job.moments[at][0], job.moments[at : at + lookahead + 1][-1]
    ops = [{**op, "finished": op["number"] <= at} for op in record["ops"]]
    known = {"state": "waiting", "wait": {**wait, "place": wait["called_at"]}, "ops": ops, "threads": []}
    known["started"] = {key: job.moments[at][1]["progress"].get(key, 0) for key in record["progress"]}
    return cohort(ranks=str(job.rank), **{**record, **known})


async def _read(file):
    return Path(file).read_text()
