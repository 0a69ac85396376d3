"""A DDP job that leaks three times its budget, and finishes with the weights of one that does not.

rankrun --nproc-per-node 2 --max-rss 600M --recycle-at 90% recycle_ddp.py model.pt --leak-mib 8
"""

import argparse
import hashlib
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS = 240
asked_to_save = False


def on_checkpoint_signal(_number: int, _frame: object) -> None:
    """Only notes it: a handler can run in the middle of a step or a collective."""
    global asked_to_save
    asked_to_save = True


def any_rank_was_asked() -> bool:
    """The signal reaches ranks in different steps. One that saved and left by itself would
    strand the others in their next collective, so they vote, and all stop after the same step."""
    vote = torch.tensor([int(asked_to_save)])
    dist.all_reduce(vote, dist.ReduceOp.MAX)
    return bool(vote.item())


def main() -> None:
    signal.signal(signal.SIGUSR1, on_checkpoint_signal)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--leak-mib", type=int, default=0, help="leaked in each step")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    step = 0
    if arguments.checkpoint.exists():
        step, weights, momentum = torch.load(arguments.checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)

    parallel = DistributedDataParallel(model)
    leaked = []
    while step < STEPS and not any_rank_was_asked():
        # The data depends only on the step, so a restart changes nothing.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        features = torch.randn(32, 16)
        optimizer.zero_grad()
        (parallel(features) - features.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        step += 1
        if arguments.leak_mib:
            leaked.append(torch.ones(arguments.leak_mib << 20, dtype=torch.uint8))
            time.sleep(0.05)  # stands for a larger model

    if dist.get_rank() == 0:
        draft = arguments.checkpoint.with_suffix(".draft")
        torch.save((step, model.state_dict(), optimizer.state_dict()), draft)
        draft.replace(arguments.checkpoint)
        digest = hashlib.sha256(str([each.tolist() for each in model.parameters()]).encode())
        print(f"saved step {step} of {STEPS}, weights {digest.hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
