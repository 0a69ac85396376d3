"""A small DDP job that checkpoints each epoch and resumes. It runs under torchrun too.

It uses NCCL if each rank can have a GPU, and gloo otherwise.

rankrun --nproc-per-node 2 --max-restarts 1 ddp_train.py --checkpoint model.pt --crash-in-epoch 3
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--crash-in-epoch", type=int, help="the last rank fails there, once")
    return parser.parse_args()


def save(state: dict[str, object], path: Path) -> None:
    """A job can be stopped at any moment, so the old checkpoint stays until the new is whole."""
    draft = path.with_suffix(".draft")
    torch.save(state, draft)
    draft.replace(path)


def join_ranks() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def main() -> None:
    arguments = parse_arguments()
    device = join_ranks()
    rank, last_rank = dist.get_rank(), dist.get_world_size() - 1
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if rank == 0:
        print(f"training on {device.type} over {dist.get_backend()}")

    torch.manual_seed(0)
    inputs = torch.randn(2048, 16)
    dataset = TensorDataset(inputs, torch.sin(inputs[:, :4]).sum(1, keepdim=True))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=2)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    first_epoch = 0
    if arguments.checkpoint.exists():
        state = torch.load(arguments.checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1
        if rank == 0:
            print(f"resuming at epoch {first_epoch}")

    parallel = DistributedDataParallel(model)
    for epoch in range(first_epoch, arguments.epochs):
        sampler.set_epoch(epoch)
        for features, targets in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(parallel(features.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            if epoch == arguments.crash_in_epoch and rank == last_rank and is_first_attempt:
                raise RuntimeError("a crash, as --crash-in-epoch asked")
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({**state, "epoch": epoch}, arguments.checkpoint)

    if rank == 0:
        print(f"final weights sum to {sum(p.sum().item() for p in model.parameters()):.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
