import os
import socket
import sys

import torch
import torch.distributed as dist

for ours, slurms, open_mpis, mpichs in (
    ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
):
    os.environ[ours] = next(
        os.environ[name] for name in (ours, open_mpis, mpichs, slurms) if name in os.environ
    )
os.environ.setdefault("MASTER_ADDR", "node1")
os.environ.setdefault("MASTER_PORT", "29500")
dist.init_process_group("gloo")
host = socket.gethostname()
total = torch.ones(1)
dist.all_reduce(total)  # @reduce
os.write(1, f"{host} has {total.item()}\n".encode())  # @after
dist.destroy_process_group()
sys.exit(int(os.environ.get("STATUS", 0)))
