"""A job behaves as it does without us. tests/slow/test_pythons.py runs these on other Pythons."""

import pytest

from support.sandbox import places, values

pytestmark = pytest.mark.matrix(but=["x < 0", "f(f)", "mocks", "inner"])


@pytest.fixture
def python():
    return "python"


TIME_LIMITS = """
    import functools, signal, time
    def on_alarm(*_):
        raise TimeoutError
    def once(number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise TimeoutError
    def forgetful(error, number, frame):
        del number, frame
        raise error
    def work(x):
        return x + 1  # @work
    def grade(handler):
        signal.signal(signal.SIGALRM, handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                work(1)
            time.sleep(0.2)
            return "lost"
        except TimeoutError:
            return "raised"  # @raised
    handlers = [on_alarm, once, functools.partial(forgetful, TimeoutError)]
    results = set(map(grade, handlers * 30))
    print(results)  # @last
"""


@pytest.mark.parametrize("condition", [" if x < 0", " if sum(range(300)) < 0", None])
def test_what_a_signals_handler_raises_reaches_the_job_and_breakpoints_live_on(box, python, condition):
    job = box.write(TIME_LIMITS)
    breaks = [job.at("last"), *([job.at("work") + condition] if condition else [])]
    (answer,) = box.debug([python, job], "p results", breaks=breaks).answers
    assert values(answer) == {0: "{'raised'}"}


def test_a_handlers_exit_during_an_expression_ends_the_rank(box, python):
    job = box.write("""
        import os, signal, sys, time
        def time_limit(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, time_limit)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        print("went on")  # @here
    """)
    own_alarm = "signal.setitimer(signal.ITIMER_REAL, 0.01), time.sleep(100)"
    commands = ["p sys.exit(3)", f"p {own_alarm}", "p os.kill(os.getpid(), 15), time.sleep(100)"]
    run = box.debug([python, job], *commands, breaks=[job.at("here")], status=7)
    assert [each["groups"][0]["error"] for each in run.answers[:2]] == ["SystemExit: 3", "TimeoutError"]
    assert "went on\n" not in run.err


@pytest.mark.parametrize("recursion", ["deep()", "copy.deepcopy(nested)", "f(f)"])
def test_breakpoints_outlive_a_recursion_error(box, python, recursion):
    job = box.write(f"""
        import copy, functools
        nested = functools.reduce(lambda inner, _: [inner], range(2000))
        f = eval('lambda f: f(f)')  # in a file with no breakpoint
        def deep():
            deep()
        def depth():
            try:
                return 1 + depth()
            except RecursionError:
                return 0
        before = depth()
        try:
            {recursion}
        except RecursionError:
            caught = True  # @caught
        print("the limit has moved by", depth() - before)
    """)
    run = box.debug([python, job], "status", "continue", breaks=[job.at("caught")])
    assert places(run.answers[0]) == {0: ("stopped", job.line("caught"))}
    assert run.err.splitlines()[-1:] == ["the limit has moved by 0"]


def test_the_job_may_close_our_descriptors_and_use_their_numbers(box, python):
    job = box.write("""
        import os, resource, time
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        os.closerange(3, 1024)
        files = [open("out.txt", "a") for _ in range(1000)]
        time.sleep(0.6)  # two of the agent's looks
        if not os.fork():
            for file in files:
                print("c", end="", file=file, flush=True)
            os._exit(0)
        os.wait()
        for file in files:
            file.write("p")  # each is flushed as the interpreter ends
    """)
    run = box.rankdbg("run", python, job)
    assert (run.status, (box.folder / "out.txt").read_text()) == (0, "c" * 1000 + "p" * 1000)
    assert "crash" not in run.err


def test_closing_the_usual_descriptors_costs_no_breakpoint(box, python):
    job = box.write("""
        import os
        os.closerange(3, 256)
        first = os.open(".", os.O_RDONLY)
        pass  # @here
    """)
    assert values(box.debug([python, job], "p first", breaks=[job.at("here")]).answers[0]) == {0: "3"}


PLAIN_PROGRAMS = {
    "sigwait": """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.1)
        print(int(signal.sigwait({signal.SIGUSR1})))
    """,
    "mocks": """
        import os, time
        from unittest import mock
        sleep, names = time.sleep, ("time.monotonic", "os.fstat", "os.path.realpath", "builtins.open")
        patches = [mock.patch(name) for name in names]
        mocks = [each.start() for each in patches]
        sleep(0.6)  # two of the agent's looks
        mock.patch.stopall()
        print([each.call_count for each in mocks])
    """,
    "subinterpreter": """
        import sys, time
        name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
        interpreters = __import__(name)
        until = time.monotonic() + 1  # a few of the agent's looks
        while time.monotonic() < until:
            interpreters.destroy(interpreters.create())
        print("ok")
    """,
    "warnings": """
        import multiprocessing, warnings
        class Child(multiprocessing.Process):
            def _check_closed(self):
                warnings.warn("aimed at the caller of start", stacklevel=3)
                raise SystemExit
        Child().start()
    """,
}


@pytest.mark.parametrize("name", PLAIN_PROGRAMS)
def test_a_program_prints_what_it_prints_without_us(box, python, name):
    job = box.write(PLAIN_PROGRAMS[name])
    plain, debugged = box.spawn([python, job]).finish(), box.rankdbg("run", python, job)
    assert (debugged.status, debugged.out, debugged.err) == (0, plain.out, plain.err)
    assert plain.out + plain.err


@pytest.mark.parametrize("folder", [".", "on_the_path"])
def test_the_jobs_modules_keep_the_standard_names_that_it_gives_them(box, python, folder):
    names = ["json", "queue", "socket", "token", "signal", "dis"]
    for name in names:
        box.write("mine = True", f"{folder}/{name}.py")
    listed = ", ".join(names)
    job = box.write(f"import {listed}\nall_mine = [each.mine for each in ({listed})]\npass")
    command = ["sh", "-c", f'PYTHONPATH="$PYTHONPATH:{folder}" exec "$@"', "sh", python, job]
    run = box.debug(command, "p all_mine", "compare all_mine", "why", breaks=[f"{job}:3"])
    assert values(run.answers[0]) == {0: str([True] * len(names))}
    assert all(answer["ok"] for answer in run.answers)


DELETES = """
    import weakref
    class Big:
        pass
    def inner():
        return 0  # @inner
    def train():
        freed = []
        for step in range(3):
            big = Big()
            reference = weakref.ref(big)
            inner()  # @call
            del big
            freed.append(reference() is None)
        print("freed", freed)
    train()
"""


@pytest.mark.parametrize(
    ("mark", "commands"),
    [
        ("call", ["p big", "clear", "continue"]),
        ("call", ["step = 0", "next", "compare", "clear", "continue"]),
        ("inner", ["up", "p big", "clear", "continue"]),
        ("call if step > 99", ["continue"]),
    ],
)
def test_a_look_at_a_frame_keeps_nothing_alive(box, python, mark, commands):
    job = box.write(DELETES)
    name, space, condition = mark.partition(" ")
    run = box.debug([python, job], *commands, breaks=[job.at(name) + space + condition])
    assert "freed [True, True, True]" in run.err


@pytest.mark.parametrize(
    "commands", [["continue"], ["next", "where", "why", "p big", "compare big", "continue"]]
)
def test_no_frame_of_the_jobs_is_left_for_the_collector(box, python, commands):
    job = box.write("""
        import gc, time, weakref
        class Big:
            pass
        def step():
            big = Big()
            time.sleep(0.3)  # @here
            time.sleep(0.3)  # the agent looks meanwhile
            return weakref.ref(big)
        gc.disable()
        print("freed", step()() is None)
    """)
    assert "freed True" in box.debug([python, job], *commands, breaks=[job.at("here")]).err


def test_a_calls_variables_go_when_it_returns_and_on_its_own_thread(box, python):
    job = box.write("""
        import sys, time
        from _thread import get_ident
        ends, odd = [], 0
        class Guard:  # as torch's, which restore their thread's state when they go
            def __del__(self):
                ends.append(get_ident())
        def guarded():
            guard = Guard()
            sum(range(50))
        sys.setswitchinterval(1e-6)  # so that the job runs on in the middle of each look at it
        until = time.monotonic() + 2
        while time.monotonic() < until:
            guarded()
            odd += ends != [get_ident()]
            ends.clear()
        print("odd", odd)
    """)
    run = box.rankdbg("run", "--hang-after", "1", "env", "RANK=0", "WORLD_SIZE=1", python, job)
    assert (run.status, run.out) == (0, "odd 0\n")


def test_a_look_leaves_the_jobs_own_locals_dictionary_whole(box, python):
    job = box.write("""
        def configure(rate):
            settings = locals()
            pass  # @here
            print("rate", settings["rate"])
        configure(3)
    """)
    assert "rate 3" in box.debug([python, job], "p rate", "continue", breaks=[job.at("here")]).err


def test_del_frees_a_variable(box, python):
    job = box.write(DELETES)
    left = "big" if "3.14" in python else "reference()"  # 3.14 keeps what a debugger has overwritten
    commands = ["del big, weakref", f"p {left}, step", "p weakref", "quit"]
    run = box.debug([python, job], *commands, breaks=[job.at("call")], status=None)
    assert values(run.answers[1]) == {0: "(None, 0)"}
    assert "NameError" in run.answers[2]["groups"][0]["error"]


def test_next_stays_in_its_frame_over_an_await_and_a_yield(box, python):
    job = box.write("""
        import asyncio
        async def other():
            while True:
                await asyncio.sleep(0)
        def numbers():
            yield 1  # @yield
            yield from range(2)  # @from
            yield 3  # @thrown
        async def inner():
            await asyncio.sleep(0.01)  # @await
            await asyncio.sleep(0.01)  # @again
            return 5
        async def main():
            task = asyncio.ensure_future(other())
            await inner()  # @call
            task.cancel()
        asyncio.run(main())
        source = numbers()
        for number in range(4):
            next(source)
        try:
            source.throw(KeyError)
        except KeyError:  # @handler
            pass
    """)
    commands = ["next", "return", "continue", "next", "next", "next"]
    run = box.debug([python, job], *commands, breaks=[job.at("await"), job.at("yield")])
    marks = ["again", "call", "yield", "from", "thrown", "handler"]
    assert [places(answer)[0][1] for answer in run.answers] == list(map(job.line, marks))


COLLECTS_IN_OUR_THREAD = """
    import gc, threading, time
    from _thread import get_ident
    main, collected_elsewhere = get_ident(), threading.Event()

    class Garbage:
        def __init__(self):
            self.cycle = self
        def __del__(self):
            if get_ident() != main:
                collected_elsewhere.set()
                time.sleep(0.05)  # lets go of the GIL, as a tensor's destructor does

    def deep(levels):
        if levels:
            return deep(levels - 1)
        gc.collect()
        Garbage()
        collected_elsewhere.wait(0.4)

    names = " = ".join(f"v{number}" for number in range(1200))
    exec(f"def reuse_the_stack(): time.sleep(0.1); return locals(); {names} = 0")
    for threshold in range(60, 64):  # so that it comes at each kind of allocation
        gc.set_threshold(threshold)
        collected_elsewhere.clear()
        deep(90)
        assert reuse_the_stack() == {}
    print("ok")
"""


def test_a_collection_while_we_read_a_stack_does_no_harm(box, python):
    run = box.rankdbg("run", python, box.write(COLLECTS_IN_OUR_THREAD))
    assert (run.status, run.out, run.err) == (0, "ok\n", "")


def test_a_pause_does_not_use_up_an_alarm_and_another_signal_says_that_it_ends_one(box, python):
    job = box.write("""
        import os, signal, time
        def interrupt(*_):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, interrupt)
        signal.alarm(500)
        x = 1  # @first
        print("left", signal.alarm(0))
        try:
            time.sleep(0)  # @second
        except TimeoutError:
            print("interrupted")
    """)
    commands = [
        "p signal.getitimer(signal.ITIMER_REAL)[0]",
        "continue",
        "os.kill(os.getpid(), 10), time.sleep(99)",
    ]
    run = box.debug([python, job], *commands, breaks=[job.at("first"), job.at("second")])
    assert values(run.answers[0]) == {0: "0.0"}
    assert int(run.err.partition("left ")[2][:3]) > 400
    assert ("interrupted" in run.err, "has raised TimeoutError, so this rank runs on" in run.err) == (
        True,
        True,
    )


def test_replacing_our_trace_function_runs_no_code_of_ours(box, python):
    """Another thread could get the GIL then, and its own `settrace`, as it starts, would raise."""
    job = box.write("""
        import sys
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        sys.settrace(lambda *_: None)
        sys.setprofile(None)
        print("ran", calls)
        if calls is None:
            print("never")  # @never
    """)
    assert "ran []" in box.debug([python, job], "continue", breaks=[job.at("never")]).err


def test_threads_that_start_at_once_survive_an_audit_hook(box, python):
    job = box.write("""
        import sys, threading, time
        sys.addaudithook(lambda event, _: event == "sys.settrace" and time.sleep(0.005))
        ran = []
        threads = [threading.Thread(target=ran.append, args=[0]) for _ in range(4)]
        for each in [*(thread.start for thread in threads), *(thread.join for thread in threads)]:
            each()
        pass  # @end
    """)
    assert values(box.debug([python, job], "p len(ran)", breaks=[job.at("end")]).answers[0]) == {0: "4"}
