import torch
import torch._dynamo
from asking import while_asked

model = torch.nn.Linear(4, 1)


@torch.compile(backend="aot_eager")
def step(features):
    model(features).sum().backward()


for _ in while_asked():
    step(torch.ones(2, 4))
counters = torch._dynamo.utils.counters
print(sum(counters["graph_break"].values()), dict(counters["frames"]))
