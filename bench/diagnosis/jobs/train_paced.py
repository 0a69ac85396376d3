"""Plain DDP for one minute, with steps that mostly sleep, as if they waited for a GPU."""

import itertools
import time

import bugs
import common
import torch
import torch.distributed as dist
from waits import STEP


def compute(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def train(rank: int) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(common.FEATURES, 4))
    sampler = (index % 4 for index in itertools.count())
    until = time.monotonic() + 60
    for batch in common.loader(common.Samples(rank), sampler):
        bugs.reach("step", rank, batch)
        compute(STEP * 0.1 / dist.get_world_size())  # or ranks would wait for each other's cores
        time.sleep(STEP * 0.9)
        common.loss_of(model, batch).backward()
        dist.all_reduce(is_over := torch.tensor(int(time.monotonic() > until)))
        if is_over:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    common.run(train, common.local_rank())
