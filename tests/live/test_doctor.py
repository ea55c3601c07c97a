"""`rankdbg doctor`."""

import json
import socket

import pytest
import typer

from rankdbg.frontends.cli.main import app
from support.sandbox import WITHOUT_USER_NAMESPACES, free_port

SYSTEM_PATH = "/usr/bin:/bin"  # its Python has no torch to import
NO_SANDBOX = {"prefix": WITHOUT_USER_NAMESPACES, "env": {"PATH": SYSTEM_PATH}}
NVIDIA_SMI = """
    #!/bin/sh
    printf '%s, GPU-%s, A100\\n' 0 aa 1 bb 2 cc
"""


def examine(box, *prefix, **env):
    run = box.rankdbg("doctor", "--json", "--", *prefix, env={"MASTER_PORT": str(free_port()), **env})
    checks = json.loads(run.out)["checks"]
    assert run.status == any(check["status"] == "fail" for check in checks)
    assert all(check["fix"] for check in checks if check["status"] != "ok")
    return checks


def named(checks, name):
    return [(check["status"], check["message"]) for check in checks if check["name"] == name]


def with_program(box, name, source):
    box.write(source, f"bin/{name}").path.chmod(0o755)
    return f"{box.folder}/bin:{box.env['PATH']}"


@pytest.mark.torch
def test_a_sound_environment_passes(box):
    checks = examine(box)
    assert {check["host"] for check in checks} == {socket.gethostname()}
    assert [named(checks, name)[0][0] for name in ("agent", "torch", "port")] == ["ok"] * 3
    assert "gloo" in named(checks, "torch")[0][1]
    assert [status for status, _ in named(checks, "hooks")] == ["ok"]


def test_a_hook_whose_target_is_missing_is_named(box):
    box.write(
        "import types\n__version__ = '9.0'\nversion = types.SimpleNamespace(cuda=None)\nfrom . import cuda",
        "torch/__init__.py",
    )
    box.write("device_count = int", "torch/cuda.py")
    box.write("is_available = bool", "torch/distributed/__init__.py")
    box.write("def launch_agent_renamed(): pass", "torch/distributed/launcher/api.py")
    hooks = named(examine(box), "hooks")
    assert (
        "warn",
        "Recognising a launcher is off under torch 9.0: "
        "MissingTargetError: torch.distributed.launcher.api has no launch_agent.",
    ) in hooks
    assert all(status == "warn" for status, _ in hooks)


@pytest.mark.torch
def test_a_scripts_gpus_ranks_and_port_are_checked_without_running_it(box):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        launch = f"torchrun --nproc_per_node 4 --master_port {busy.getsockname()[1]} t.py"
        box.write(f"touch made\nCUDA_VISIBLE_DEVICES=2,0 {launch}", "go.sh")
        checks = examine(box, "bash", "go.sh", PATH=with_program(box, "nvidia-smi", NVIDIA_SMI))
    assert named(checks, "gpus") == [("ok", "cuda:0 is GPU 2 (A100); cuda:1 is GPU 0 (A100).")]
    assert named(checks, "ranks") == [("fail", "The job starts 4 ranks here, and only 2 GPUs are visible.")]
    assert named(checks, "port")[0][0] == "fail"
    assert not (box.folder / "made").exists()


@pytest.mark.torch
def test_a_cleared_environment_keeps_the_agent_out(box):
    checks = examine(box, "env", "-i", f"PATH={box.env['PATH']}")
    assert named(checks, "agent")[0][0] == "fail"


def test_a_prefix_that_does_not_run_is_a_failure(box):
    assert named(examine(box, "false"), "start")[0][0] == "fail"


@pytest.mark.matrix(but=["letter case"])
@pytest.mark.parametrize(
    ("entry", "status", "part"),
    [
        ({"python": "/usr/bin/torchrun", "program": "train.py"}, "fail", "torchrun as its interpreter"),
        ({"program": "${workspaceFolder}/Train.py"}, "fail", "letter case"),
        ({"module": "torch.distributed.run", "args": ["gone.py"]}, "fail", "does not exist"),
        ({"type": "python", "program": "train.py"}, "warn", "deprecated"),
        ({"program": "${file}"}, "ok", "No flaw"),
        ({"command": ["python", "inner.py"], "options": ["--cwd", "sub"]}, "ok", "No flaw"),
    ],
)
def test_entries_that_cannot_work_are_named(box, entry, status, part):
    box.write("", "train.py")
    box.write(
        json.dumps({"configurations": [{"name": "it", "type": "debugpy", **entry}]}), ".vscode/launch.json"
    )
    found = named(examine(box, "true"), "launch.json")[0]
    assert found[0] == status
    assert part in found[1]


def test_the_word_run_can_be_changed_to_doctor():
    commands = typer.main.get_command(app).commands
    of_run, of_doctor = (
        {word for each in commands[name].params for word in each.opts} for name in ("run", "doctor")
    )
    assert of_run <= of_doctor


@pytest.mark.matrix
def test_a_wrapper_sets_up_the_environment_in_the_sandbox_alone(box):
    box.write('touch ran\nexport MASTER_PORT=none\nexec "$@"', "wrap")
    assert "'none'" in named(examine(box, "sh", "wrap", PATH=SYSTEM_PATH), "port")[0][1]
    assert not (box.folder / "ran").exists()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("shell", "line", "cause"),
    [
        ("bash", "PYTHONPATH=/x /usr/bin/python3", None),
        ("sh", "PYTHONPATH=/x python3", None),
        ("sh", "PYTHONPATH=/x /usr/bin/python3", "PYTHONPATH is overwritten"),
        ("bash", "env -i /usr/bin/python3", "variables are lost"),
        ("bash", "python3 -I", "its -I flag"),
    ],
)
def test_the_agent_gets_in_where_it_does_under_run(box, shell, line, cause):
    box.write("import sys; print('rankdbg.job.agent.boot' in sys.modules)", "train.py")
    box.write(f"{line} train.py", "x.sh")
    ((status, message),) = named(examine(box, shell, "x.sh", PATH=SYSTEM_PATH), "agent")
    assert status == ("fail" if cause else "ok")
    assert (cause or "gets into") in message
    assert box.rankdbg("run", shell, "x.sh", env={"PATH": SYSTEM_PATH}).out == f"{not cause}\n"


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("lines", "installs"),
    [("pip list\npip freeze", False), ("for n in $(seq 20); do pip show $n; done\npip -q install x", True)],
    ids=["it only asks", "after many other steps"],
)
def test_a_script_is_said_to_install_only_if_it_does(box, lines, installs):
    box.write("#!/usr/bin/python3", "bin/pip").path.chmod(0o755)
    box.write(f"{lines}\npython3 train.py", "x.sh")
    checks = named(examine(box, "bash", "x.sh", PATH=f"{box.folder}/bin:{SYSTEM_PATH}"), "script")
    assert checks[0] == ("ok", "In the sandbox, `bash x.sh` starts train.py.")
    assert any("installs things" in message for _, message in checks) == installs


@pytest.mark.matrix
def test_with_no_sandbox_only_an_inert_script_is_read(box):
    box.write("export MASTER_PORT=none PYTHONPATH=/x\npython3 train.py", "inert.sh")
    box.write("touch ran\npython3 train.py", "x.sh")
    inert, other = (
        json.loads(box.rankdbg("doctor", "--json", "nohup", "bash", name, **NO_SANDBOX).out)["checks"]
        for name in ("inert.sh", "x.sh")
    )
    assert "'none'" in named(inert, "port")[0][1]
    assert named(inert, "agent")[0][0] == "ok"
    (refusal,) = other
    assert "line 1 of x.sh" in refusal["message"]
    assert "--module NAME --conda ENV" in refusal["fix"]
    assert not (box.folder / "ran").exists()
