"""A real two-node Slurm cluster, used from its login node by somebody who is not root."""

import json
import re
import shlex
import time

import pytest

from support import tools
from support.lab import until
from support.parts import in_a_shell, parts, title_of
from support.sandbox import places, values
from support.terminal import Terminal

HOSTS = {0: "'node1'", 1: "'node2'"}
SBATCH = ["sbatch", "-p", "gpu", "-N", "2", "-n", "2", "--gres=gpu:2", "run.sh"]

pytestmark = pytest.mark.usefixtures("cluster")


def batch_script(login, *lines):
    login.write("\n".join(["#!/bin/bash", *lines]), "run.sh")


def steps_on_both_nodes(login, job, command, **more):
    run = login.debug(command, "p host", "next", breaks=[job.at("reduce")], **more)
    assert values(run.answers[0]) == HOSTS
    assert places(run.answers[1]) == dict.fromkeys(HOSTS, ("stopped", job.line("after")))
    assert "node1 has 2.0" in run.err
    assert "node2 has 2.0" in run.err
    return run


@pytest.mark.parametrize(
    "launch",
    [
        "srun python hosts.py",
        "srun torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29501 hosts.py",
    ],
)
def test_sbatch(lab, login, launch):
    job = login.copy("hosts.py")
    batch_script(login, launch, "exit 7")
    run = steps_on_both_nodes(login, job, SBATCH, status=7)
    assert re.search(r"Slurm job \d+: running on node\[1-2\]", run.err)
    until(lambda: not any(map(lab.pythons_on, ["login", "node1", "node2"])))
    assert not list(login.folder.glob("state/rankdbg/jobs/*"))


def test_deepspeed_with_its_slurm_launcher(login):
    tools.package("deepspeed")
    job = login.copy("hosts.py")
    login.write("node1 slots=1\nnode2 slots=1\n", "hostfile")
    batch_script(login, "DS_ACCELERATOR=cpu deepspeed -H hostfile --launcher slurm --no_ssh_check hosts.py")
    steps_on_both_nodes(login, job, SBATCH)


@pytest.mark.parametrize("prefix", ["srun -N2", "salloc -N2 srun"])
def test_srun_and_salloc(login, prefix):
    job = login.copy("ticks.py")
    (login.folder / "end").touch()
    run = login.debug([*prefix.split(), "python", job], "p host", breaks=[job.at("up")])
    assert values(run.answers[0]) == HOSTS


@pytest.mark.parametrize(
    ("flag", "directive", "sruns"),
    [("--export=NONE", "", ""), ("-Q", "#SBATCH --export=NONE", ""), ("--parsable", "", "--export=NONE")],
)
def test_export_none(login, flag, directive, sruns):
    job = login.copy("ticks.py")
    (login.folder / "end").touch()
    batch_script(login, directive, f"srun {sruns} /usr/bin/python3 ticks.py")  # a Python without rankdbg
    command = ["sbatch", flag, "-N2", "run.sh"]
    run = login.debug(command, "p host", "p os.getenv('MINE')", breaks=[job.at("up")], env={"MINE": "1"})
    assert (values(run.answers[0]), values(run.answers[1])) == (HOSTS, {0: "None", 1: "None"})


def test_export_nil_loads_no_login_environment(login):
    job = login.copy("ticks.py")
    (login.folder / "end").touch()
    batch_script(login, "/usr/bin/srun /usr/bin/python3 ticks.py")
    command = ["sbatch", "--export", "NIL", "-N2", "run.sh"]
    asked = "p [name for name in ('MINE', 'LOGNAME') if name in os.environ]"
    run = login.debug(command, "p host", asked, breaks=[job.at("up")], env={"MINE": "1"})
    assert (values(run.answers[0]), values(run.answers[1])) == (HOSTS, {0: "[]", 1: "[]"})


def test_a_script_that_is_piped_into_sbatch(login):
    job = login.copy("ticks.py")
    (login.folder / "end").touch()
    login.write(
        "sbatch <<END\n#!/bin/sh\n#SBATCH -N2 --export=NONE\nsrun /usr/bin/python3 ticks.py\nEND", "go.sh"
    )
    assert values(login.debug(["bash", "go.sh"], "p host", breaks=[job.at("up")]).answers[0]) == HOSTS


def test_nodes_that_cannot_dial_are_fetched(lab, login):
    job = login.copy("hosts.py")
    batch_script(login, "srun python hosts.py")
    with lab.firewall("login", "-p tcp --dport 7100 -j DROP"):
        steps_on_both_nodes(login, job, SBATCH, env={"RANKDBG_PORT": "7100"})


@pytest.mark.parametrize("command", [SBATCH, ["srun", "-N2", "--gres=gpu:2", "true"]])
def test_a_pending_job_shows_why_and_can_be_stopped_by_its_slurm_id(lab, login, command):
    lab.run("login", "sbatch -o /dev/null -N2 --gres=gpu:2 --wrap 'sleep 600'", "alice")
    batch_script(login, "true")
    run = login.start("run", *command)
    job = run.stderr.wait_for(r"Slurm job (\d+): pending \(Resources\)")[1]
    (listed,) = json.loads(login.rankdbg("ps", "--json").out)["jobs"]
    assert (listed["slurm"], listed["state"]) == ([job], "pending (Resources)")
    assert login.rankdbg("stop", job).status == 0
    assert run.finish().status != 0
    assert f"{job},CANCELLED" in lab.run("login", "squeue -h -t all -o %i,%T")


def test_a_paused_job_warns_of_its_time_limit_and_quit_cancels_it(lab, login):
    job = login.copy("ticks.py")
    batch_script(login, "#SBATCH --time=4", "srun python ticks.py")
    terminal = Terminal(login, "run", "-b", job.at("tick"), *SBATCH)
    terminal.wait_for(r"time limit ends job \d+ in 2\d\d s")
    terminal.wait_for("node2 is up")
    terminal.wait_for_prompt()
    terminal.press("quit\r")
    assert terminal.finish() == 143
    assert not lab.run("login", "squeue -h -t R")


@pytest.mark.parametrize("way", ["detach", "logout"])
def test_a_pending_job_is_left_in_the_evening_and_explained_in_the_morning(lab, login, way):
    blocker = lab.run("login", "sbatch --parsable -o /dev/null -N2 --gres=gpu:2 --wrap 'sleep 600'", "alice")
    job = login.write("import os\nassert os.environ['SLURM_PROCID'] == '0'  # @fails")
    batch_script(login, "srun python job.py")
    terminal = in_a_shell(login, "rankdbg", "run", *SBATCH)
    number = terminal.wait_for(r"Slurm job (\d+): pending")[1]
    if way == "detach":
        terminal.press("\x03")
        terminal.wait_for(r"\(rankdbg\)\Z")
        terminal.press("detach\r")
        terminal.wait_for(r"(?s)Detached.*\$\Z")
    terminal.child.ptyproc.fileobj.close()
    until(lambda: list(login.folder.glob("rankdbg-*.out")))
    assert "pending" in login.rankdbg("ps").out
    lab.run("login", f"scancel {blocker}")
    until(lambda: not lab.pythons_on("login"))
    why = login.rankdbg("why", "--json", number)
    (finding,) = json.loads(why.out)["findings"]
    assert (finding["ranks"], finding["where"][0]["line"]) == ([1], job.line("fails"))
    assert f"Slurm job {number}: failed." in why.err


def test_a_run_inside_the_batch_script_waits_for_attach_also_from_a_laptop(lab, login):
    job, log = login.copy("ticks.py"), login.folder / "log"
    batch_script(
        login, "#SBATCH -o log", f"rankdbg run --wait-for-attach -b {job.at('up')} srun python ticks.py"
    )
    (login.folder / "end").touch()
    number = login.spawn(["sbatch", "--parsable", "-N2", "run.sh"]).finish().out.strip()
    until(lambda: log.exists() and "for `rankdbg attach" in log.read_text())
    assert "is up" not in log.read_text()
    # sshd gives none of the test's variables, so the stand-in for it does.
    variables = shlex.join(f"{name}={login.env[name]}" for name in ("SLURM_CONF", "XDG_STATE_HOME"))
    login.write(f"#!/bin/sh\nexec env {variables} sh", "bin/ssh").path.chmod(0o755)
    laptop = {
        "PATH": f"{login.folder}/bin:{login.env['PATH']}",
        "XDG_STATE_HOME": str(login.folder / "laptop"),
    }
    run = login.rankdbg("attach", "--ssh", "login", number, "--json", "-x", "p host", env=laptop)
    assert values(run.answers[0]) == HOSTS
    until(lambda: not lab.run("login", "squeue -h"))
    assert "with status 0" in login.rankdbg("why", "--ssh", "login", number, env=laptop).err


def test_run_behind_srun_says_what_to_type(login):
    run = login.spawn(["srun", "-N2", "rankdbg", "run", "--", "python", "-c", "pass"]).finish()
    assert (run.status, run.err.count("`rankdbg run -- srun ... python -c pass`")) == (0, 1)


def test_attach_from_the_login_node_to_a_run_inside_the_batch_script(lab, login):
    login.copy("ticks.py")
    batch_script(login, "#SBATCH -o log", "rankdbg run -- srun python ticks.py")
    job = login.spawn(["sbatch", "--parsable", "-N2", "run.sh"]).finish().out.strip()
    until(lambda: (login.folder / "log").exists() and (login.folder / "log").read_text().count("is up") == 2)
    assert job in login.rankdbg("ps").out
    assert values(login.rankdbg("attach", job, "--json", "-x", "p host").answers[0]) == HOSTS
    assert login.rankdbg("stop", job).status == 0
    until(lambda: not lab.run("login", "squeue -h"))
    assert json.loads(login.rankdbg("ps", "--json").out) == {"jobs": []}


@pytest.mark.parametrize(
    ("launch", "sending", "name"),
    [
        ("exec rankdbg run -- python saving.py", "--batch --signal=USR1", "SIGUSR1"),  # as --signal=B:USR1
        ("exec rankdbg run -- srun python saving.py", "--batch --signal=USR1", "SIGUSR1"),
        ("rankdbg run -- srun python saving.py", "--signal=USR1", "SIGUSR1"),
        ("srun rankdbg run -- python saving.py", "--signal=USR1", "SIGUSR1"),
        ("srun rankdbg run -- python saving.py", "--signal=TERM", "SIGTERM"),
    ],
)
def test_a_signal_of_slurms_reaches_the_job_once(lab, login, launch, sending, name):
    login.copy("saving.py")
    log = login.folder / "log"
    batch_script(login, "#SBATCH -o log", launch)
    job = login.spawn(["sbatch", "--parsable", "run.sh"]).finish().out.strip()
    until(lambda: log.exists() and "ready" in log.read_text())
    lab.run("login", f"scancel {sending} {job}", "alice")
    until(lambda: "saving" in log.read_text())
    time.sleep(1)  # for a second one to come
    (login.folder / "saved").touch()
    until(lambda: not lab.run("login", "squeue -h"))
    assert re.findall(r"got (\w+)", log.read_text()) == [name]
    assert "ExitCode=7:0" in lab.run("login", f"scontrol show job {job}")


def test_a_paused_job_goes_on_when_every_process_of_its_step_is_signalled(lab, login):
    """As Slurm does with cgroups, which the test cluster lacks."""
    job = login.copy("saving.py")
    batch_script(login, "srun -w node1 python saving.py")
    terminal = Terminal(login, "run", "-b", job.at("step"), "sbatch", "-w", "node1", "run.sh")
    terminal.wait_for_prompt()
    (login.folder / "saved").touch()
    lab.run("node1", "kill -USR1 $(pgrep -x -u alice 'python|rankdbg-relay')", "alice")
    assert (terminal.finish(), terminal.text.count("got SIGUSR1")) == (7, 1)
    assert "so that it can act on SIGUSR1" in terminal.text


def test_sigterm_cancels_a_job_that_was_submitted(lab, login):
    login.copy("ticks.py")
    batch_script(login, "srun python ticks.py")
    run = login.start("run", *SBATCH)
    run.stdout.wait_for("is up", times=2)
    (hub,) = parts(login, "hub")
    hub.terminate()
    assert run.finish().status == 143
    assert not lab.run("login", "squeue -h -t R")


def test_a_submitted_job_ends_with_its_killed_caller_if_that_was_asked_for(lab, login):
    login.copy("ticks.py")
    batch_script(login, "srun python ticks.py")
    script = login.write(f"""
        from rankdbg.api import LaunchSpec, sync
        sync.launch(LaunchSpec({SBATCH}), ends_with_caller=True).wait_for_stop()
    """)
    login.spawn(["python", script]).stdout.wait_for("is up", times=2)
    (caller,) = (each for each in login.processes() if title_of(each) == f"python {script}")
    caller.kill()
    until(lambda: not lab.run("login", "squeue -h -t R"))


def test_a_stopped_hub_holds_up_no_worker_on_a_node(login):
    job = login.write("""
        import multiprocessing, os, time
        print("up", flush=True)
        while not os.path.exists("end"):
            time.sleep(0.02)
        began, worker = time.monotonic(), multiprocessing.Process(target=int)
        worker.start(), worker.join()
        print("stalled" if time.monotonic() - began > 30 else "quick", flush=True)
    """)
    run = login.spawn(["sh", "-c", f"rankdbg run srun python {job}; exit $?"])  # nsenter would stop with it
    run.stdout.wait_for("up")
    (hub,) = parts(login, "hub")
    hub.suspend()
    (login.folder / "end").touch()
    run.stdout.wait_for("quick")
    hub.resume()
    assert run.finish().status == 0


def test_doctor_shows_where_the_nodes_differ(login):
    login.write('[ $(hostname) = node2 ] && export PATH=/usr/bin LOADEDMODULES=cuda/12\nexec "$@"', "wrap")
    checks = json.loads(login.rankdbg("doctor", "--json", "srun", "-N2", "sh", "wrap").out)["checks"]
    assert {each["host"]: each["status"] for each in checks if each["name"] == "hub"} == {
        "node1": "ok",
        "node2": "ok",
    }
    differences = " ".join(each["message"] for each in checks if each["name"] == "differences")
    for part in ("(/usr/bin/python", "on node1; none on node2", "Modules: none on node1; cuda/12 on node2"):
        assert part in differences


def hung_without_rankdbg(login):
    """Returns the program and its Slurm id."""
    job = login.copy("bugs.py")
    task = (
        "RANK=$SLURM_PROCID WORLD_SIZE=3 MASTER_ADDR=node1 MASTER_PORT=29500 exec python bugs.py another_op"
    )
    batch_script(login, "#SBATCH -o log", f"srun sh -c '{task}'")
    number = login.spawn(["sbatch", "--parsable", "-N2", "-n3", "run.sh"]).finish().out.strip()
    until(lambda: (login.folder / "log").exists() and (login.folder / "log").read_text().count("begun") == 3)
    return job, number


def test_why_examines_a_slurm_job_that_was_started_without_rankdbg(lab, login):
    job, number = hung_without_rankdbg(login)
    (found,) = json.loads(login.rankdbg("why", "--json", "--slurm", number).out)["findings"]
    assert (found["ranks"], found["where"][0]["line"]) == ([1], job.line("another_op"))
    assert lab.run("login", "squeue -h -o %T") == "RUNNING"


def test_sbatch_from_another_machine_over_ssh_with_a_module(lab, login):
    job = login.copy("ticks.py")
    (login.folder / "end").touch()
    batch_script(login, "srun /usr/bin/python3 ticks.py")
    variables = f"setenv SLURM_CONF {lab.folder}/slurm.conf\nsetenv RANKDBG_SHARED_DIR {login.folder}/shared"
    login.write(f"#%Module\n{variables}\n", "modules/slurm/1")
    lab.run("login", f"echo export MODULEPATH={login.folder}/modules > /home/.bashrc", "alice")
    login.cleanups.callback(lab.run, "login", "rm /home/.bashrc")
    login.prefix = lab.on("node2", "alice", login.folder)
    options = ["--ssh", "login", "--module", "slurm"]
    run = login.debug(SBATCH, "p host", breaks=[job.at("up")], options=options)
    assert values(run.answers[0]) == HOSTS
    assert run.err.count("is done") == 2


def test_attach_opens_a_session_on_a_slurm_job_that_was_started_without_rankdbg(lab, login):
    job, number = hung_without_rankdbg(login)
    run = login.rankdbg(
        "attach", "--slurm", number, "--json", "-x", "compare rank", "-x", "why", "-x", "quit"
    )
    compared, why, _ = run.answers
    assert (len(compared["groups"]), why["findings"][0]["ranks"]) == (3, [1]), why["findings"]
    assert why["findings"][0]["where"][0]["line"] == job.line("another_op")
    assert lab.run("login", "squeue -h -o %T") == "RUNNING"
