"""What torchrun, DeepSpeed and accelerate would have started, and with which variables."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import NamedTuple

from rankdbg.common.domain import launcher_options, launchers
from rankdbg.dryrun import launches
from rankdbg.dryrun.launches import Launch, ProcessStart
from rankdbg.errors import UsageError
from rankdbg.job.replay import program
from rankdbg.job.runtime.notes import notes

_ACCELERATES_VARIABLES = """
import json, os, sys
from accelerate.commands import launch
args = launch._validate_launch_command(launch.launch_command_parser().parse_args(sys.argv[1:]))[0]
args.main_process_port, args.num_machines = int(os.environ["MASTER_PORT"]), 1
if args.use_deepspeed and not args.cpu:
    args.deepspeed_fields_from_accelerate_config = ""
    env = launch.prepare_deepspeed_cmd_env(args)[1]
elif (args.use_fsdp or args.multi_gpu) and not args.cpu:
    env = launch.prepare_multi_gpu_env(args)
else:
    env = launch.prepare_simple_launcher_cmd_env(args)[1]
print(json.dumps({name: value for name, value in env.items() if value != os.environ.get(name)}))
"""


class Rank(NamedTuple):
    launch: Launch
    variables: dict[str, str]


def family_of(launch: Launch) -> str:
    launcher = launchers.find(launch.module or launch.program)
    return launcher.family if launcher else ""


def as_rank(launch: Launch, rank: int, size: int) -> Rank:
    family, words = family_of(launch), launch.args[1:] if launch.args[:1] == ["launch"] else launch.args
    options, rest = launcher_options.split(words) if family else ({}, [])
    inner = _started_by(launch, options, rest) if family else launch
    counts = (launcher_options.number(options, name) for name in ("--nproc_per_node", "--num_gpus"))
    per_node = min(max(counts) or size, size)
    local = program.local_rank_here(rank % per_node)
    numbers = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": per_node}
    if family == "deepspeed":
        numbers.update(LOCAL_SIZE=per_node, CROSS_RANK=rank // per_node, CROSS_SIZE=-(-size // per_node))
    elif family:
        numbers.update(
            GROUP_RANK=rank // per_node,
            GROUP_WORLD_SIZE=-(-size // per_node),
            ROLE_RANK=rank,
            ROLE_WORLD_SIZE=size,
        )
        numbers.update(TORCHELASTIC_RESTART_COUNT=0, TORCHELASTIC_MAX_RESTARTS=0)
    variables = {**{name: str(number) for name, number in numbers.items()}, **program.meeting_place()}
    if family in ("torchrun", "launch"):
        variables.update(TORCHELASTIC_RUN_ID="solo", ROLE_NAME="default")
    if family == "accelerate":
        variables = {**_ask_accelerate(words, variables), **variables}
    if family == "deepspeed" and "--no_local_rank" not in options:
        inner.args.insert(0, f"--local_rank={local}")
    elif family == "launch" and "--use_env" not in options:
        inner.args.insert(0, f"--local{'_' if _is_torch_1() else '-'}rank={local}")
    return Rank(inner, variables)


def _started_by(launch: Launch, options: dict[str, str], rest: list[str]) -> Launch:
    if not rest:
        raise UsageError("The launcher's line names no program.")
    if "--no_python" in options:
        start = ProcessStart(rest, dict(os.environ), launch.cwd)
        inner = launches.parse_python(start) if launchers.is_python(rest[0]) else None
        if inner is None:
            raise UsageError(
                f"The launcher starts {rest[0]}, which is not Python.", "Give `solo` that command."
            )
        return inner
    if options.keys() & {"-m", "--module"}:
        return Launch(launch.python, launch.cwd, module=rest[0], args=rest[1:])
    return Launch(launch.python, launch.cwd, program=rest[0], args=rest[1:])


def _is_torch_1() -> bool:
    from importlib import metadata

    return metadata.version("torch").startswith("1.")


def _ask_accelerate(words: list[str], variables: dict[str, str]) -> dict[str, str]:
    """Its flags and its configuration file reach the program as dozens of variables, which only it knows."""
    command = [sys.executable, "-c", _ACCELERATES_VARIABLES, *words]
    ours = {name: value for name, value in os.environ.items() if "RANKDBG" not in name}
    done = subprocess.run(
        command, env={**ours, "MASTER_PORT": variables["MASTER_PORT"]}, capture_output=True, text=True
    )
    if done.returncode == 0:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    notes.say_once(f"accelerate's own settings are left out: {done.stderr.strip().rpartition(chr(10))[2]}")
    return {}
