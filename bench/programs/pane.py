import torch

for index in range(20):
    globals()[f"tensor{index}"] = torch.randn(8, 8, 8, 8, 8)
print("done")  # @stop
