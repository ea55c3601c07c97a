"""Trains in the style of its first argument, with the bug of its second."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

style, bug = [*sys.argv[1:], ""][:2]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Root(torch.nn.Module):
    def forward(self, x):
        return (x.abs() + 1 - 9 * is_due("module")).sqrt()


class Masked(torch.nn.Module):
    def forward(self, x, mask):
        return (x + mask).softmax(-1)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.root, self.masked = torch.nn.Linear(12, 12), Root(), Masked()
        self.last = torch.nn.Linear(12, 12)

    def forward(self, x, mask):
        hidden = self.root(self.first(x))  # @module
        return self.last(hidden) * self.masked(x, mask)


def is_due(name):
    return (bug, rank, step) == (name, 1, 3)


model = plain = Model()
if style in ("ddp", "accumulation", "amp", "sliced"):
    model = torch.nn.parallel.DistributedDataParallel(model)
elif style == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
elif style == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(
        model, init_device_mesh("cpu", (size,)), {"first": ColwiseParallel(), "last": RowwiseParallel()}
    )
data = torch.randn(24 * size, 12)
shares_batches = style in ("tensor", "sliced") or bug == "batches"
sampler = DistributedSampler(data, *((1, 0) if shares_batches else ()))
loader = DataLoader(data, 6, sampler=sampler)  # @batches
validation = DataLoader(data, 12, sampler=DistributedSampler(data))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + 0.1 * ((bug, rank) == ("rate", 1)))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, enabled=style == "amp")
mask = torch.tensor([0.0] * 11 + [-torch.inf])
step = 0
for epoch in range(2):
    if bug != "epoch":
        sampler.set_epoch(epoch)
    for number, batch in enumerate(loader):  # @epoch
        batch = batch[rank::size] if style == "sliced" else batch
        batch[0, 0] = torch.nan if is_due("input") else batch[0, 0]
        model.require_backward_grad_sync = is_last = style != "accumulation" or number % 2 == 1
        with torch.autocast("cpu", torch.float16, enabled=style == "amp"):
            output = model(batch, mask)  # @input
        loss = output.float().square().mean() / (1 - is_due("loss"))
        if is_due("gradient"):
            loss = loss + (plain.last.bias * 0).sum().sqrt()
        scaler.scale(loss).backward()  # @loss
        for parameter in model.parameters() if style == "by hand" and bug != "unreduced" else ():
            dist.all_reduce(parameter.grad)
        if is_last:
            scaler.step(optimizer)  # @step
            scaler.update()
            optimizer.zero_grad()
            step += 1
    with torch.no_grad():
        for batch in validation:
            model(batch, mask)
os.write(1, f"rank {rank} loss {loss.item().hex()}\n".encode())
dist.barrier()
dist.destroy_process_group()
