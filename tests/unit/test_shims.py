"""A shim finds the command that it stands in front of, also on a host that lacks our Python."""

import subprocess
import sys

import pytest

from rankdbg.node.command import injection, pythonpath


@pytest.mark.parametrize("python", [sys.executable, "/nowhere/python"], ids=["with Python", "without"])
def test_a_shim_passes_over_our_links_and_a_folder_with_the_commands_name(tmp_path, python):
    (tmp_path / "project/srun").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/srun").write_text('#!/bin/sh\necho "$folder" "$@"')
    (tmp_path / "bin/srun").chmod(0o755)
    environment = injection.with_shims({"PATH": f"{tmp_path}/project:{tmp_path}/bin"}, ["slurm"])
    environment = pythonpath.protected(environment, ["PYTHONPATH=x"], str(tmp_path))
    environment.update({injection.PYTHON_VARIABLE: python, "folder": "theirs"})
    assert environment["PATH"].startswith(environment["RANKDBG_LINKS"])
    done = subprocess.run(["srun", "-N2"], env=environment, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("theirs -N2\n", "")
