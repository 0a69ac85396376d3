"""Trains, saves every second and resumes by itself. Usage: ddp|trainer nowhere|loaders|rank

A step sleeps, as if it waited for a GPU. Each rank notes its steps in "steps.RANK": the time, the
step, the loss and its pid.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

FRAMEWORK, LEAK = sys.argv[1:]
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, STEP_SECONDS, SAVE_EVERY = 20_000, 0.2, 5
kept: list[torch.Tensor] = []


def leak_4_mib(place: str) -> None:
    if place == LEAK:
        kept.append(torch.ones(1 << 20))


class Samples:
    def __len__(self) -> int:
        return STEPS * RANKS

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        leak_4_mib("loaders")
        return {"features": torch.randn(64, generator=torch.Generator().manual_seed(index))}


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)
        self.step = 0

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        leak_4_mib("rank")
        time.sleep(STEP_SECONDS)
        loss = self.layer(features).square().mean()
        self.step += 1
        with open(f"steps.{RANK}", "a") as file:
            print(time.monotonic(), self.step, loss.item(), os.getpid(), file=file)
        return {"loss": loss}


def with_ddp(network: Network) -> None:
    dist.init_process_group("gloo")
    optimizer = torch.optim.AdamW(network.parameters())
    if os.path.exists("out/last.pt"):
        network.step, weights, moments = torch.load("out/last.pt")
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = torch.nn.parallel.DistributedDataParallel(network)
    rest = range(network.step * RANKS + RANK, STEPS * RANKS, RANKS)
    for batch in DataLoader(Samples(), sampler=rest, num_workers=2):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
        if network.step % SAVE_EVERY == 0 and RANK == 0:
            torch.save((network.step, network.state_dict(), optimizer.state_dict()), "out/next.pt")
            os.replace("out/next.pt", "out/last.pt")


def with_trainer(network: Network) -> None:
    from transformers import Trainer, TrainingArguments

    # With no GPU, a Trainer of several ranks loads its optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(99, lambda _: None, lambda storage, _: storage)
    whole = Path("out").glob("checkpoint-*/trainer_state.json")  # which it writes last
    network.step = max((int(path.parent.name.split("-")[1]) for path in whole), default=0)
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        dataloader_num_workers=2,
        save_steps=SAVE_EVERY,
        save_total_limit=3,
        disable_tqdm=True,
    )
    last = f"out/checkpoint-{network.step}" if network.step else None
    Trainer(network, arguments, train_dataset=Samples()).train(resume_from_checkpoint=last)


torch.manual_seed(0)
{"ddp": with_ddp, "trainer": with_trainer}[FRAMEWORK](Network())
