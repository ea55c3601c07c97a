"""The programs that start a job's ranks, and how to recognise them. A new launcher is one more row."""

from __future__ import annotations

import re
from typing import NamedTuple


class LauncherKind(NamedTuple):
    commands: tuple[str, ...] = ()  # the usual name comes first
    module: str = ""  # does the same as the commands, under `python -m`
    family: str = ""  # whose options and variables `solo` imitates
    is_scheduler: bool = False  # starts its program several times or elsewhere, which no flat entry can do
    is_noisy_at_sigterm: bool = False  # prints a long traceback


LAUNCHERS = (
    LauncherKind(("torchrun",), "torch.distributed.run", "torchrun", is_noisy_at_sigterm=True),
    LauncherKind((), "torch.distributed.launch", "launch", is_noisy_at_sigterm=True),
    LauncherKind(("deepspeed", "ds", "deepspeed.pt"), "deepspeed.launcher.runner", "deepspeed"),
    LauncherKind((), "deepspeed.launcher.launch"),  # what the one above starts on each node
    LauncherKind(("accelerate",), "accelerate.commands.accelerate_cli", "accelerate"),
    LauncherKind(("accelerate-launch",), "accelerate.commands.launch", "accelerate"),
    LauncherKind(("ft_launcher",)),
    LauncherKind(("mpirun", "mpiexec", "orterun", "prterun"), is_scheduler=True),
    LauncherKind(("horovodrun",), is_scheduler=True),
    LauncherKind(("srun", "sbatch", "salloc"), is_scheduler=True),
    LauncherKind(("bsub",), is_scheduler=True),
    LauncherKind(("qsub",), is_scheduler=True),
)
MODULES = {command: each.module for each in LAUNCHERS if each.module for command in each.commands}
SCHEDULERS = tuple(command for each in LAUNCHERS if each.is_scheduler for command in each.commands)

# Launchers that run the user's code or keep its time, so their agent stays awake. They are matched by the
# exact name of a command or module, since a user's script may well be called notebook.py.
_NOTEBOOK_PROGRAMS = (
    *("jupyter", "jupyter-lab", "jupyter-notebook", "jupyter-server", "jupyter-nbclassic"),
    *("jupyter-labhub", "jupyterhub-singleuser", "jupyterlab", "notebook", "jupyter_server"),
    *("ipykernel", "ipykernel_launcher"),
)
_SUBMITITS_CONTROLLER = "submitit.local._local"

# Patterns are compiled on first use, since every process of a job loads this.
PYTHON_NAME = r"python[\d.]*t?"
_MODULE_OR_CODE = r"(?s)(-[bBdEiIOPqRsSuvx]*[mc])(.*)"


def find(program: str) -> LauncherKind | None:
    """By a command's path, a module's name, or the path of that module's file."""
    for each in LAUNCHERS:
        file = f"/{each.module.replace('.', '/')}.py"
        is_its_module = each.module and (program == each.module or f"/{program}".endswith(file))
        if is_its_module or _name_of(program) in each.commands:
            return each
    return None


def is_notebook(program: str) -> bool:
    """Jupyter's server, or a kernel."""
    return _name_of(program) in _NOTEBOOK_PROGRAMS


def is_supervisor(program: str) -> bool:
    return is_notebook(program) or program == _SUBMITITS_CONTROLLER


def is_noisy_at_sigterm(program: str) -> bool:
    launcher = find(program)
    return launcher is not None and launcher.is_noisy_at_sigterm


def is_scheduler(word: str) -> bool:
    return _name_of(word).partition(".")[0] in SCHEDULERS  # Debian has mpirun.mpich


def is_python(word: str) -> bool:
    return re.fullmatch(PYTHON_NAME, _name_of(word)) is not None


def split_python(arguments: list[str]) -> tuple[list[str], str]:
    """A Python's own options, and what it runs: a script's path, a module's name, or the text given to -c."""
    options: list[str] = []
    words = iter(arguments[1:])
    for word in words:
        if match := re.fullmatch(_MODULE_OR_CODE, word):
            return [*options, match[1]], match[2] or next(words, "")
        if not word.startswith("-"):
            return options, word
        options.append(word)
        if word in ("-W", "-X"):
            next(words, "")
    return options, ""


def program_in(arguments: list[str]) -> str:
    return split_python(arguments)[1]


def _name_of(path: str) -> str:
    return path.rpartition("/")[2]
