"""Data-parallel training of a linear model, with a planted bug.

Every rank should hold the same weights after each step. They do not.
"""

import torch
import torch.distributed as dist


def average_gradients(model: torch.nn.Linear) -> None:
    for parameter in model.parameters():
        total = parameter.grad.clone()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            parameter.grad = total / dist.get_world_size()


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.Generator().manual_seed(dist.get_rank())
    for step in range(3):
        inputs = torch.randn(8, 4, generator=data)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        average_gradients(model)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
