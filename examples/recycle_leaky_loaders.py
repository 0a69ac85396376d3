"""Loaders that leak, in a job that finishes all the same: its memory is a sawtooth.

rankrun --nproc-per-node 2 --max-rss 700M --recycle-at 90% --recycle-min-uptime 0 --log-dir logs \\
    recycle_leaky_loaders.py step.txt
rankrun report logs
"""

import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from leak_in_loaders import Images
from torch.utils.data import DataLoader

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 500
BATCH = 4


def main() -> None:
    asked_to_save = threading.Event()
    signal.signal(signal.SIGUSR1, lambda _number, _frame: asked_to_save.set())
    dist.init_process_group("gloo")
    checkpoint = Path(sys.argv[1])
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    model = torch.nn.Conv2d(3, 8, 3)
    samples = range(step * BATCH, STEPS * BATCH)
    for batch in DataLoader(
        Images(), BATCH, sampler=samples, num_workers=2, multiprocessing_context="fork"
    ):
        model(batch).mean().backward()
        time.sleep(0.1)  # stands for the rest of a step
        step += 1
        vote = torch.tensor([int(asked_to_save.is_set())])  # recycle_ddp.py explains this
        dist.all_reduce(vote, dist.ReduceOp.MAX)
        if vote:
            break
    if dist.get_rank() == 0:
        checkpoint.write_text(str(step))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
