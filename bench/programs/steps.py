"""Prints the median seconds of a small DDP training step."""

import statistics
import time

import torch
import torch.distributed as dist


def unreached():
    return 1  # @unreached


def main():
    dist.init_process_group("gloo")
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    batch, times = torch.randn(32, 256), []
    for _ in range(STEPS):
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
        if len(times) > STEPS:
            unreached()
    if dist.get_rank() == 0:
        print(statistics.median(times[STEPS // 5 :]), flush=True)
    dist.destroy_process_group()


STEPS = 500
main()
