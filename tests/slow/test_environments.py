"""--module, --conda and --offline, and what `doctor` says of models."""

import json
from pathlib import Path

import pytest

from support import tools
from support.sandbox import require, values


@pytest.mark.parametrize("system", ["Lmod", "Environment Modules"])
def test_a_module_is_loaded_even_if_it_replaces_pythonpath(box, system):
    box.write("#%Module\nsetenv MY_CUDA 12\nsetenv PYTHONPATH /mine\n", "modules/cuda/12")
    env = {"MODULEPATH": str(box.folder / "modules")}
    if system == "Lmod":
        require(Path("/etc/profile.d/lmod.sh").exists(), system)
    else:
        program = tools.TOOLS / "environment-modules/usr/lib/modulecmd.tcl"
        require(program.exists(), system)
        box.write(f'eval "$(tclsh {program} bash autoinit)"', "home/init/bash")
        env["MODULESHOME"] = str(box.folder / "home")
    job = box.copy("started.py")
    command, shown = ["/usr/bin/python3", job], "p variables['MY_CUDA'], 'LMOD_CMD' in os.environ"
    run = box.debug(command, shown, breaks=[job.at("start")], options=["--module", "cuda/12"], env=env)
    assert values(run.answers[0]) == {0: f"('12', {system == 'Lmod'})"}
    assert box.rankdbg("run", "--module", "absent", "true", env=env).status == 125


def test_conda_and_offline(box):
    tools.program("micromamba")
    prefix = Path(tools.conda_program("python3.8", "python")).parents[1]
    job, shown = box.copy("started.py"), "p sys.version_info[1], os.environ['HF_HUB_OFFLINE']"
    run = box.debug(
        ["python", job], shown, breaks=[job.at("start")], options=["--conda", prefix, "--offline"]
    )
    assert values(run.answers[0]) == {0: "(8, '1')"}
    assert "Cannot activate absent" in box.rankdbg("run", "--conda", "absent", "true").err


def test_doctor_says_what_loads_with_no_network(box):
    tools.package("datasets")
    for name in ("whole", "partial"):
        box.write('{"model_type": "gpt2"}', f"{name}/config.json")
        box.write('{"weight_map": {"a": "1.safetensors"}}', f"{name}/model.safetensors.index.json")
    box.write("", "whole/1.safetensors")
    box.write("text\nhello\n", "data/train.csv")
    wanted = ["--model", "whole", "--model", "partial", "--tokenizer", "no/such", "--dataset", "data"]
    run = box.rankdbg("doctor", "--json", *wanted, env={"HF_HOME": str(box.folder / "hf")})
    found = [
        (each["name"], each["status"])
        for each in json.loads(run.out)["checks"]
        if "network" in each["message"]
    ]
    assert found == [("model", "ok"), ("model", "fail"), ("tokenizer", "fail"), ("dataset", "ok")]
