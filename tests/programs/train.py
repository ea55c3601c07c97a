import torch
import torch.distributed as dist


def average_gradients(model):
    for parameter in model.parameters():
        gradient = parameter.grad
        dist.all_reduce(gradient)  # @reduce
        gradient /= dist.get_world_size()  # @divide


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)
    batch = torch.randn(8, 16) * (1 + (rank == 2))
    loss = model(batch).square().mean()
    loss.backward()
    average_gradients(model)
    dist.destroy_process_group()


main()
