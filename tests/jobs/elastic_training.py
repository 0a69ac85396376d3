"""Trains until the file `end` appears. Each saved step is logged with the number of ranks."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
state = torch.load("model.pt") if os.path.exists("model.pt") else {"step": 0, "x": torch.zeros(())}
assert state["x"] == state["step"]
while True:
    totals = torch.tensor([1.0, os.path.exists("end")])
    dist.all_reduce(totals)
    state = {"step": state["step"] + 1, "x": state["x"] + totals[0] / dist.get_world_size()}
    if dist.get_rank() == 0:
        torch.save(state, "model.draft")
        os.replace("model.draft", "model.pt")
        with open("steps", "a") as log:
            log.write(f"{state['step']} {int(totals[0])}\n")
    if totals[1]:
        break
    time.sleep(0.05)  # the step's work
dist.destroy_process_group()
