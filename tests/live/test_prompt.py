"""The prompt, on a real terminal."""

import psutil
import pytest

from support.lab import until
from support.sandbox import plain_ranks, still_alive
from support.terminal import Terminal


def at_a_stop(box, ranks=2):
    job = box.copy("count.py")
    terminal = Terminal(box, "run", "-b", job.at("call"), *plain_ranks(ranks, job))
    terminal.wait_for_prompt(f"0-{ranks - 1}")
    return job, terminal


def test_a_session_at_the_prompt(box):
    job, terminal = at_a_stop(box)
    assert f"count.py:{job.line('append')}" in terminal.command("n")
    assert b"\x1b[" in terminal.raw
    assert terminal.command("total") == "rank 0: 0\nrank 1: 2\n"
    terminal.command("next")
    assert f"count.py:{job.line('loop')}" in terminal.command("")
    terminal.command("clear")
    terminal.press("c\r")
    assert terminal.finish() == 0
    assert "rank 1 total 30" in terminal.text


@pytest.mark.matrix
def test_tab_completes_and_history_outlives_the_session(box):
    _, terminal = at_a_stop(box)
    terminal.press("p RANK_H\t")
    terminal.wait_for(r"p RANK_HERE\Z")
    terminal.press("\r")
    terminal.wait_for(r"rank 1: 1\n.*\)\Z")
    _, second = at_a_stop(box)
    second.command("pass")
    second.press("\x1b[A\x1b[A")
    second.wait_for(r"p RANK_HERE\Z")


@pytest.mark.matrix
def test_the_jobs_output_does_not_garble_the_line_being_typed(box):
    job = box.write("""
        import os, sys
        if os.environ["RANK"] == "1":
            open("gate").read()
            print("news from rank 1", sys.stdout.isatty())
        else:
            pass  # @here
    """)
    open_gate = box.gate()
    terminal = Terminal(box, "run", "-b", job.at("here"), *plain_ranks(2, job))
    terminal.wait_for_prompt()
    terminal.press("p 1 +")
    terminal.wait_for(r"p 1 \+\Z")
    open_gate()
    terminal.wait_for(r"\nnews from rank 1 True\n\(rankdbg 0\) p 1 \+\Z")


def test_the_job_reads_the_keyboard_until_control_c_opens_the_prompt(box):
    job = box.write("""
        name = input("name? ")
        print("hello", name)
        while True:
            pass
    """)
    terminal = Terminal(box, "run", "python", job)
    terminal.wait_for(r"name\?")
    terminal.press("Ada\r")
    terminal.wait_for("hello Ada")
    terminal.press("\x03")
    assert terminal.command("name") == "rank 0: 'Ada'\n"
    tree = psutil.Process(terminal.child.pid).children(recursive=True)
    terminal.press("quit\r")
    assert (terminal.finish(), still_alive(tree)) == (143, [])


def test_control_d_asks_after_run(box):
    _, terminal = at_a_stop(box)
    terminal.press("\x04")
    terminal.wait_for(r"End the job.*\?\Z")
    terminal.press("d\r")
    assert terminal.finish() == 0
    until(lambda: not box.processes())
    assert "rank 0 total 20" in terminal.text + "".join(each.read_text() for each in box.folder.glob("*.out"))


@pytest.mark.matrix
def test_after_attach_quit_asks_and_control_d_detaches(box):
    job = box.write("going = True\nprint('up', flush=True)\nwhile going: pass")
    run = box.start("run", "python", job)
    run.stdout.wait_for("up")
    terminal = Terminal(box, "attach")
    terminal.command("going = False")
    terminal.press("quit\r")
    terminal.wait_for(r"End the job\?.*\Z")
    terminal.press("n\r")
    terminal.wait_for(r" n\n\(rankdbg 0\)\Z")
    terminal.press("\x04")
    assert (terminal.finish(), run.finish().status) == (0, 0)


@pytest.mark.matrix
def test_the_jobs_output_outlives_a_killed_hub(box):
    job = box.copy("count.py")
    shell = ["sh", "-c", '"$@"; read line', "sh", "rankdbg"]  # keeps the terminal open, as a login shell does
    terminal = Terminal(box, "run", "-b", job.at("call"), "python", job, program=shell)
    terminal.wait_for_prompt()
    psutil.Process(terminal.child.pid).children()[0].kill()
    assert terminal.wait_for("rank 0 total 20")


@pytest.mark.matrix
def test_a_variable_named_like_a_command_ends_nothing_and_python_may_take_several_lines(box):
    job = box.write("""
        def attend(q, c):
            n = q + c  # @here
            return n  # @next
        print("result", attend(1, 2))
    """)
    terminal = Terminal(box, "run", "-b", job.at("here"), "python", job)
    terminal.wait_for_prompt("0")
    assert terminal.command("q") == "rank 0: 1\nThat is the variable q. For the command, type :q\n"
    assert f"job.py:{job.line('next')}" in terminal.command("n")
    terminal.press("for _ in range(2):\r    n += 10\r\rinteract\r")
    terminal.wait_for(r"\(python 0\)\Z")
    terminal.press("next\r")
    terminal.wait_for(r"built-in function next>\n\(python 0\)\Z")
    terminal.press("\x04")
    terminal.wait_for_prompt("0")
    terminal.press(":c\r")
    assert (terminal.finish(), "result 23" in terminal.text) == (0, True)


@pytest.mark.matrix
def test_restart_keeps_the_breakpoints(box):
    job, terminal = at_a_stop(box)
    terminal.command("clear")
    terminal.command(f"break {job.line('end')} if total > 0")
    terminal.press("restart\r")
    terminal.wait_for(rf"ranks 0-1 stopped at count.py:{job.line('end')}")
    terminal.wait_for_prompt("0-1")
    terminal.press("c\r")
    assert terminal.finish() == 0


@pytest.mark.matrix
def test_the_prompt_names_a_worker_in_focus(box):
    job = box.write("""
        import multiprocessing
        def work():
            pass  # @work
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    terminal = Terminal(box, "run", "-b", job.at("work"), "python", job)
    worker = terminal.wait_for(r"\* rank 0 / (.*) stopped")[1]
    terminal.wait_for_prompt(f"0 / {worker}")
    terminal.press("rank 0 main\r")
    terminal.wait_for_prompt("0")
