"""Our thread works on the interpreter's state while the job's destructors give the GIL away."""

import os
import subprocess
import sys

import pytest

RACE = """
    import gc, os, sys, time
    from rankdbg.job.engine import cpython
    from rankdbg.job.runtime import live_frames, threads

    tracing = cpython.AllThreads(lambda *_: None, None, lambda: None)
    tracing.set_tracing(True)
    tracing.set_here()  # the first trace function is now gone
    tuples = []  # so that a new one is allocated, which may start a collection

    def agent():
        for _ in range(int(sys.argv[2])):
            tuples.append([(each, each, each) for each in range(7)])
            eval(sys.argv[1])
            time.sleep(0)
        os._exit(0)

    class Garbage:
        def __init__(self):
            self.cycle = self
        def __del__(self):
            time.sleep(0)

    def job(levels):
        Garbage()
        try:
            raise ValueError([levels])
        except ValueError:
            time.sleep(0)
        if levels:
            job(levels - 1)

    gc.set_threshold(3)
    sys.setswitchinterval(1e-5)
    threads.start_hidden(agent)
    while True:
        job(3)
"""


@pytest.mark.matrix
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="The engine uses sys.monitoring there")
@pytest.mark.parametrize(
    ("work", "rounds"), [("live_frames.thread_idents()", 1500), ("tracing.set_tracing(True)", 200)]
)
def test_no_freed_memory_is_used(box, work, rounds):
    command = [sys.executable, box.write(RACE).path, work, str(rounds)]
    env = {**os.environ, "PYTHONMALLOC": "debug"}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    assert (run.returncode, run.stderr) == (0, "")


COLLECTED_IN_A_GENERATORS_FIRST_MOMENT = """
    import gc, operator, sys
    from rankdbg.job.engine import cpython

    tracing = cpython.AllThreads(lambda *_: None, None, lambda: tracing.set_here())

    def numbers():
        yield 1

    for allocations in range(1, 20):
        tracing.set_tracing(True)
        gc.collect()
        garbage = [sys.gettrace()]
        garbage.append(garbage)
        sys.settrace(None)
        del garbage
        gc.set_threshold(gc.get_count()[0] + allocations)
        assert sum(map(next, list(map(operator.call, [numbers] * 30)))) == 30
        gc.set_threshold(700)
"""


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Only 3.11 has half-built frames")
def test_a_trace_function_may_be_collected_while_a_generator_is_made(box):
    command = [sys.executable, box.write(COLLECTED_IN_A_GENERATORS_FIRST_MOMENT).path]
    env = {**os.environ, "PYTHONMALLOC": "debug"}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    assert (run.returncode, run.stderr) == (0, "")
