import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
loss = model(torch.full((2, 4), accelerator.process_index + 1.0)).sum()
accelerator.backward(loss)  # @backward
optimizer.step()  # @after
print(f"rank {accelerator.process_index} finished\n", end="", flush=True)
accelerator.end_training()
