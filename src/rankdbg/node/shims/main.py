"""Finds the command that a shim stands in front of, and hands the call to the code for that tool."""

from __future__ import annotations

import os
import shutil
import sys

from rankdbg.common.domain import containers
from rankdbg.common.system.paths import SHIM_SUFFIX
from rankdbg.common.system.processes import first_environment
from rankdbg.common.system.signals import undo_pythons_ignoring
from rankdbg.node.slurm import submission


def main(name: str, *arguments: str) -> None:
    """`name` is a path if the job's command itself gave one."""
    folders = [each for each in os.get_exec_path() if SHIM_SUFFIX not in each]  # our links have it too
    real = shutil.which(name, path=os.pathsep.join(folders))
    if real is None:
        os.write(2, f"{name}: command not found\n".encode())
        sys.exit(127)
    words, environment = list(arguments), first_environment()
    if os.path.basename(name) in containers.TOOLS:
        from rankdbg.node.containers import shim  # slow to import, and each call of Slurm's would wait

        words, environment = shim.with_agent(real, words, environment)
    elif name == "srun" and containers.is_for_pyxis(words, environment):
        from rankdbg.node.containers import pyxis

        words = pyxis.with_agent(real, words, environment)
    # Python ignores them, and that is inherited. Not earlier, since a broken link must not kill us.
    undo_pythons_ignoring()
    if name == "sbatch":
        submission.sbatch(real, words, environment)
    if name == "srun":
        submission.srun(real, words, environment)
    os.execve(real, [real, *words], environment)
