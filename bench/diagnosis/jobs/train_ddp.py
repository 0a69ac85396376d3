"""Plain DistributedDataParallel, for a launcher that starts each rank."""

import os
from datetime import timedelta

import bugs
import common
import torch
import torch.distributed as dist


def train(rank: int) -> None:
    arguments = {"backend": "gloo", "timeout": timedelta(seconds=common.options().timeout)}
    bugs.reach("init", rank, arguments)
    dist.init_process_group(**arguments)
    train_in_group(dist.get_rank() if "GROUP_RANK" in os.environ else rank)


def train_in_group(rank: int) -> None:
    model = torch.nn.parallel.DistributedDataParallel(common.network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = common.Samples(rank)
    loader = common.loader(samples, torch.utils.data.DistributedSampler(samples))

    for batch in loader:
        bugs.reach("step", rank, batch)
        optimizer.zero_grad()
        common.loss_of(model, batch).backward()
        optimizer.step()

    with torch.no_grad():
        for batch in loader:
            bugs.reach("evaluate", rank, batch)
            dist.all_reduce(common.loss_of(model, batch))

    bugs.reach("save", rank)
    if rank == 0:
        torch.save(model.module.state_dict(), "checkpoints/model.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    common.run(train, common.local_rank())
