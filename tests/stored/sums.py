import random

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.rand(2) + random.random()
dist.all_reduce(total)
if dist.get_rank() == 1:
    print(total.tolist(), flush=True)
    dist.barrier()
else:
    dist.all_reduce(total)
