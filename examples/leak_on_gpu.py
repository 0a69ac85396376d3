"""GPU memory creeps up by half a megabyte an epoch, until out of memory. It needs a GPU.

rankrun --max-vram 2G leak_on_gpu.py
"""

import time

import torch

model = torch.nn.Linear(256, 256).cuda()
predictions = []
for _ in range(20_000):
    output = model(torch.randn(512, 256, device="cuda"))
    output.square().mean().backward()
    predictions.append(output.detach())  # wanted for a plot, but it lacks .cpu()
    time.sleep(0.01)  # stands for the rest of an epoch
