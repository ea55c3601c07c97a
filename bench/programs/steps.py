"""Prints the seconds that a small DDP training step takes."""

import statistics
import time

import torch
import torch.distributed as dist


def never_called():
    return None  # @unreached


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
layers = [module for _ in range(4) for module in (torch.nn.Linear(128, 128), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(64, 128)
seconds = []
for _ in range(1200):
    began = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    seconds.append(time.perf_counter() - began)
print(statistics.median(seconds[200:]))
dist.destroy_process_group()
