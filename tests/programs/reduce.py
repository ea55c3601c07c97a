import torch
import torch.distributed as dist


def double(value):
    return value * 2  # @inside


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for step in range(3):
        x = torch.tensor([double(rank + step)])  # @before
        dist.all_reduce(x)  # @reduce
        print(f"rank {rank} step {step} sum {x.item()}\n", end="", flush=True)  # @after
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
