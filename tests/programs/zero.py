"""DeepSpeed's ZeRO, at the stage given by $STAGE."""

import os

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or the first start compiles C++
deepspeed.init_distributed(dist_backend="gloo")
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
zero = {
    "stage": int(os.environ.get("STAGE", "2")),
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "reduce_bucket_size": 10000,
    "allgather_bucket_size": 10000,
}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), 1e-2),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero},
)
for _ in range(3):
    loss = engine(torch.full((4, 8), engine.global_rank + 1.0)).square().mean()
    engine.backward(loss)  # @backward
    engine.step()  # @after
print(f"rank {engine.global_rank} finished {loss.item().hex()}\n", end="", flush=True)
