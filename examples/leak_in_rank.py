"""RAM fills because each loss is kept with its graph, until the rank gets a bare SIGKILL.

rankrun --max-rss 1G leak_in_rank.py            # add --fixed to see it stay flat
"""

import sys
import time

import torch

model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
losses = []
for _ in range(600):
    model(torch.randn(8, 512)).square().mean().backward()  # a training step
    loss = model(torch.randn(512, 512)).square().mean()  # a validation step, without no_grad
    losses.append(loss.item() if "--fixed" in sys.argv else loss)
    time.sleep(0.04)  # stands for the rest of a step
print(f"mean loss {sum(losses) / len(losses):.4f}")
