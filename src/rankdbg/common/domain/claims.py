"""The rank that a process's variables give it, and what tells its world from others."""

from __future__ import annotations

import os
from typing import Mapping

from rankdbg.common.protocol.messages import Claim

# The variables for the rank, the size, and the launch. The innermost launcher comes first: under
# `srun torchrun`, RANK is right and SLURM_PROCID is not.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "MASTER_PORT"),
    ("SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS", "SUBMITIT_LOCAL_JOB_ID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ""),
    ("PMI_RANK", "PMI_SIZE", ""),
    ("HOROVOD_RANK", "HOROVOD_SIZE", ""),
    ("PMIX_RANK", "SLURM_NTASKS", "PMIX_NAMESPACE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"),
    ("LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"),
)
_SLURMS_INTERACTIVE_STEP = "4294967290"


def claim_in(environment: Mapping[str, str]) -> Claim | None:
    for rank_variable, size_variable, launch_variable in _RANK_VARIABLES:
        rank, size = environment.get(rank_variable, ""), environment.get(size_variable, "")
        if rank_variable == "SLURM_PROCID" and _is_slurms_shell(environment):
            continue
        if rank_variable == "SUBMITIT_LOCAL_GLOBALID" and environment.get("SUBMITIT_EXECUTOR") != "local":
            continue  # a local task has submitted this one to Slurm
        if rank.isdecimal():
            launch = environment.get(launch_variable, "")
            if rank_variable == "SLURM_PROCID" and environment.get("SUBMITIT_EXECUTOR") == "slurm":
                launch = f"{environment.get('SLURM_JOB_ID')}.{launch}"  # each of its jobs has a step 0
            if launch and environment.get("GROUP_WORLD_SIZE") == "1":  # a torchrun with one node
                launch += f"@{os.uname().nodename}"  # another host may use the same port for its own world
            return {"rank": int(rank), "size": int(size) if size.isdecimal() else 0, "world": launch}
    return None


def task_in(environment: Mapping[str, str]) -> str:
    """The task of a Slurm array, as squeue shows it, if that is a world apart from the other tasks."""
    array, task = (environment.get(f"SLURM_ARRAY_{name}_ID", "") for name in ("JOB", "TASK"))
    nodes, own_nodes = (environment.get(name, "") for name in ("GROUP_WORLD_SIZE", "SLURM_JOB_NUM_NODES"))
    is_a_node_of_torchruns = nodes.isdecimal() and own_nodes.isdecimal() and int(nodes) > int(own_nodes)
    return f"{array}_{task}" if array and task and not is_a_node_of_torchruns else ""


def rendezvous_of(init_method: str | None, store: object, environment: Mapping[str, str]) -> str:
    """A port, or a file. Not the address, since each host may have its own name for that."""
    if store is not None:
        return str(getattr(store, "port", ""))
    scheme, place = _split(init_method)
    if scheme == "env":
        return environment.get("MASTER_PORT", "")
    return place.rpartition(":")[2].strip("/") if scheme == "tcp" else place


def address_of(init_method: str | None, environment: Mapping[str, str]) -> str:
    """The rendezvous with its host. Empty if that is a loopback name, which means another on each host."""
    scheme, place = _split(init_method)
    if scheme == "env" and "MASTER_ADDR" in environment:
        place = f"{environment['MASTER_ADDR']}:{environment.get('MASTER_PORT', '')}"
    return "" if place.startswith(("localhost", "127.", "0.0.0.0", "::1", "[::1]")) else place


def _split(init_method: str | None) -> tuple[str, str]:
    return (init_method or "env://").partition("?")[0].partition("://")[::2]


def _is_slurms_shell(environment: Mapping[str, str]) -> bool:
    """A batch script and the shell that `salloc` opens on a node are task 0 too, and no rank."""
    step = environment.get("SLURM_STEP_ID")
    return "SLURM_JOB_ID" in environment and step in (None, _SLURMS_INTERACTIVE_STEP)
