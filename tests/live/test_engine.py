"""Breakpoints and steps in one process. tests/slow/test_pythons.py runs these on other Pythons."""

import pytest

from support.sandbox import places, values


@pytest.fixture
def python():
    return "python"


def lines(answers):
    return [places(answer)[0][1] for answer in answers]


def test_steps_go_over_into_and_out(box, python):
    job = box.copy("count.py")
    run = box.debug(
        [python, job], "step", "next", "return", "next", "next", "step", "until", breaks=[job.at("call")]
    )
    marks = ["inside", "return", "call", "append", "library", "loop", "call"]
    assert lines(run.answers) == [job.line(mark) for mark in marks]


def test_until_leaves_a_loop_and_tbreak_stops_once(box, python):
    job = box.copy("count.py")
    commands = [f"tbreak {job.line('library')}", "continue", "until", "p total", "break"]
    run = box.debug([python, job], *commands, options=["--stop-on-entry"])
    assert lines(run.answers[1:3]) == [job.line("library"), job.line("end")]
    assert values(run.answers[3]) == {0: "20"}
    assert run.answers[4]["breakpoints"] == []


def test_an_assignment_changes_the_program_also_in_a_callers_frame(box, python):
    job = box.copy("count.py")
    commands = ["result = 1000", "up", "seen = {'steps': ['new']}", "p [step + n for n in range(2)]", "clear"]
    run = box.debug([python, job], *commands, "next", "p seen", breaks=[job.at("return")])
    assert values(run.answers[3]) == {0: "[0, 1]"}
    assert values(run.answers[-1]) == {0: "{'steps': ['new']}"}
    assert "total 1020" in run.err


def test_a_statement_of_several_lines_is_hit_once_each_time(box, python):
    job = box.write("""
        import contextlib
        def main():
            for step in range(2):
                value = max(  # @call
                    abs(step),
                    abs(-1),
                )
                squares = [n * n for n in range(3)]  # @comprehension
                with contextlib.nullcontext():  # @with
                    value += 1
        main()
    """)
    marks = ["call", "comprehension", "with"]
    run = box.debug([python, job], "status", *["continue"] * 6, breaks=map(job.at, marks))
    assert lines(run.answers) == [*map(job.line, marks * 2), None]


def test_a_function_breakpoint_stops_once_a_call_in_the_named_class(box, python):
    job = box.write("""
        class Other:
            def run(self):
                pass
        class Model:
            def run(self, steps):
                for step in range(steps):  # @first
                    pass
        Other().run()
        Model().run(3)
        Model().run(4)
    """)
    run = box.debug([python, job], "status", "continue", "p steps", "continue", breaks=["job.Model.run"])
    assert lines(run.answers[:2]) == [job.line("first")] * 2
    assert values(run.answers[2]) == {0: "4"}
    assert places(run.answers[3])[0][0] == "exited"


def test_a_step_follows_an_exception_to_its_handler(box, python):
    job = box.write("""
        def fail():
            raise KeyError  # @raise
        try:
            fail()
        except KeyError:  # @handler
            pass
    """)
    assert lines(box.debug([python, job], "return", breaks=[job.at("raise")]).answers) == [
        job.line("handler")
    ]


def test_a_condition_that_fails_stops_and_says_so(box, python):
    job = box.copy("count.py")
    (status,) = box.debug([python, job], "status", breaks=[job.at("call") + " if nope"]).answers
    assert "NameError" in status["groups"][0]["detail"]


def test_a_breakpoint_in_another_thread_names_the_thread(box, python):
    job = box.write("""
        import threading
        def work():
            value = 7
            print(value)  # @here
        thread = threading.Thread(target=work, name="saver")
        thread.start()
        thread.join()
    """)
    (answer,) = box.debug([python, job], "p value", breaks=[job.at("here")]).answers
    assert answer["groups"] == [{"ranks": [0], "within": "saver", "value": "7"}]


def test_attach_pauses_a_busy_loop_and_leaves_no_tracing_behind(box, python):
    job = box.write("""
        import sys
        going = True
        print("ready", sys.gettrace(), flush=True)
        while going: pass  # @loop
        open("gate").read()
        print("done", sys.gettrace())
    """)
    open_gate = box.gate()
    run = box.start("run", python, job)
    run.stdout.wait_for("ready None")
    attach = box.rankdbg("attach", "--json", "-x", "status", "-x", "going = False")
    assert places(attach.answers[0]) == {0: ("stopped", job.line("loop"))}
    open_gate()
    assert "done None" in run.finish().out


def test_a_forked_child_stops_under_its_rank_and_the_parent_lives_on(box, python):
    job = box.write("""
        import os
        child = os.fork()
        if child == 0:
            os._exit(3)  # @child
        print("child ended with", os.waitpid(child, 0)[1] >> 8)
    """)
    run = box.debug([python, job], "p child", breaks=[job.at("child")])
    assert run.answers[0]["groups"][0]["within"].startswith("process ")
    assert "child ended with 3" in run.err
    assert "Warning" not in run.err


def test_breakpoint_native_threads_and_a_failure(box, python):
    job = box.write("""
        import ctypes

        def in_pthread(_):
            return 0  # @native

        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        callback = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p)(in_pthread)
        breakpoint()  # @asked
        libc.pthread_create(ctypes.byref(thread), None, callback, None)  # @next
        libc.pthread_join(thread, None)
        raise ValueError(7)  # @failed
    """)
    commands = ["status", "next", f"break {job.line('native')}", "continue", "continue"]
    run = box.debug([python, job], *commands, status=1)
    stops = [answer["groups"][-1]["line"] for answer in run.answers if answer["groups"]]
    assert stops == [job.line(mark) for mark in ("asked", "next", "native", "failed")]


def test_breakpoints_can_be_changed_and_a_line_jumped_over(box, python):
    job = box.write("""
        def main(first, *more):
            for step in range(9):
                step += 0  # @here
            first = "ran"  # @skipped
            print("first", first)  # @last
        main("skipped")
    """)
    commands = ["ignore 1 2", "continue", "p step", "condition 1 step == 6", "ignore 1", "continue", "locals"]
    commands += ["disable 1", f"tbreak {job.line('skipped')}", "continue", f"jump {job.line('last')}"]
    commands += ["jump 99", "p dir(), locals()['step']", "longlist", "whatis more", "source main", "continue"]
    run = box.debug([python, job], *commands, breaks=[job.at("here")])
    answers = dict(zip(commands, run.answers, strict=True))
    assert values(answers["p step"]) == {0: "3"}
    assert answers["locals"]["variables"]["step"] == [{"ranks": [0], "value": "6"}]
    assert lines([answers[f"jump {job.line('last')}"]]) == [job.line("last")]
    assert answers["jump 99"]["code"] == "refused"
    assert values(answers["p dir(), locals()['step']"]) == {0: "(['first', 'more', 'step'], 8)"}
    assert values(answers["whatis more"]) == {0: "<class 'tuple'>"}
    assert [len(answers[each]["source"].splitlines()) for each in ("longlist", "source main")] == [5, 5]
    assert "first skipped" in run.err


def test_catch_stops_at_a_raise_that_is_swallowed_and_a_scripts_variable_wins(box, python):
    job = box.write("""
        args = 5
        for kind in (ValueError, KeyError, ZeroDivisionError, IndexError):
            try:
                raise kind  # @raise
            except Exception:
                pass
    """)
    commands = ["args", "p kind", "catch OSError", "catch off", "catch ArithmeticError"]
    commands += ["continue", "p kind", "continue"]
    answers = box.debug([python, job], *commands, options=["--catch", "LookupError"]).answers
    assert [values(answers[at])[0] for at in (0, 1, 6)] == [
        "5",
        "<class 'KeyError'>",
        "<class 'ZeroDivisionError'>",
    ]
    assert answers[2]["catch"] == ["LookupError", "OSError"]
    assert places(answers[7])[0][0] == "exited"
