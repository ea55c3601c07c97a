"""`rankdbg demo`: a small real job, and the commands that lead to its bug."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from rankdbg.cli import run as run_command
from rankdbg.cli.frontends import FrontEnds
from rankdbg.cli.options import RunOptions
from rankdbg.cli.plan import Plan
from rankdbg.console.reply import text
from rankdbg.errors import RankdbgError
from rankdbg.prompt.screen import Screen

_PROGRAM = Path(__file__).parents[1] / "demo" / "train.py"
_TOUR = [
    ("p total.tolist()", "each rank has its own data, so the gradients differ"),
    ("next", "all four step over the all_reduce together"),
    ("p total.tolist()", "now their sum is the same everywhere"),
    ("next", "the ranks part here"),
    ("where", "only rank 0 goes on to store the average: that is the bug"),
    ("clear", "drop the breakpoint"),
    ("continue", "let the job finish"),
]


def run() -> int:
    if importlib.util.find_spec("torch") is None:
        raise RankdbgError(
            "The demo is a PyTorch job, and this Python has no torch.", "Run `pip install torch`."
        )
    lines = _PROGRAM.read_text().splitlines()
    line = next(number for number, code in enumerate(lines, 1) if "dist.all_reduce" in code)
    has_prompt = FrontEnds().has_prompt
    options = RunOptions(
        [f"train.py:{line}"], commands=None if has_prompt else [command for command, _ in _TOUR]
    )
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "4", "train.py"]

    screen = Screen()
    screen.note("Four ranks train one model, yet their weights drift apart. This is what runs:")
    screen.show([text(f"\n  rankdbg run -b train.py:{line} -- python {' '.join(launch)}\n", "bold")])
    screen.show([text("At the prompt, type these in turn:\n" if has_prompt else "The tour:\n")])
    screen.show(text(f"  {command:<20}", "bold") + text(why, "dim") for command, why in _TOUR)
    screen.show([text("")])

    home = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="rankdbg-demo-") as folder:
        shutil.copy(_PROGRAM, folder)  # inside our package it would count as library code
        os.chdir(folder)
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        try:
            return run_command.run(Plan([sys.executable, *launch], options))
        finally:
            os.chdir(home)
