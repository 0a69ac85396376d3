"""Trains over NCCL, saves in "out" and resumes by itself. Usage: trainer|fsdp2

It runs until it finds the file "end". Rank 0 notes its steps in "steps": the time, the step and its
pid. A file such as "crash.NODE" makes that node's rank crash, hang or leak, once.
"""

import datetime
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEP_SECONDS, SAVE_EVERY, WORDS = 0.2, 20, 1000
TIMEOUT = int(os.environ["TIMEOUT"])
leaked: list[torch.Tensor] = []


def is_planted(fault: str) -> bool:
    plant = Path(f"{fault}.{os.environ['NCCL_HOSTID']}")
    if plant.exists():
        plant.unlink()
        return True
    return False


class Network(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 64)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128) for _ in range(2)))
        self.step = 0

    def forward(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        if is_planted("crash"):
            raise RuntimeError("a bad batch")
        if is_planted("hang"):
            threading.Event().wait()
        if leaked or is_planted("leak"):
            leaked.append(torch.ones(2 << 20))
        time.sleep(STEP_SECONDS)
        loss = self.blocks(self.embedding(tokens)).mean()
        loss.item()
        self.step += 1
        if dist.get_rank() == 0:
            with open("steps", "a") as file:
                print(time.monotonic(), self.step, os.getpid(), file=file)
        return {"loss": loss}


def last_save(marker: str) -> int:
    whole = Path("out").glob(f"checkpoint-*/{marker}")  # which is written last
    return max((int(path.parent.name.split("-")[1]) for path in whole), default=0)


def final_step() -> int:
    return int(Path("end").read_text()) if os.path.exists("end") else sys.maxsize


def with_fsdp2(network: Network) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl", timeout=datetime.timedelta(seconds=TIMEOUT))
    for module in [*network.cuda().blocks, network]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(network.parameters())
    network.step = last_save(".metadata")
    if network.step:
        dcp.load(network.state_dict(), checkpoint_id=f"out/checkpoint-{network.step}")
    while network.step < final_step():
        optimizer.zero_grad()
        network(torch.randint(WORDS, [1, 32]).cuda())["loss"].backward()
        optimizer.step()
        if network.step % SAVE_EVERY == 0:
            dcp.save(network.state_dict(), checkpoint_id=f"out/checkpoint-{network.step}")
    dist.destroy_process_group()


def with_trainer(network: Network) -> None:
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainingArguments

    class Stopper(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *given: object, **_: object) -> None:
            control: TrainerControl = given[2]
            control.should_training_stop = network.step >= final_step()

    arguments = TrainingArguments(
        "out",
        max_steps=100_000,
        per_device_train_batch_size=1,
        save_steps=SAVE_EVERY,
        save_total_limit=3,
        ddp_timeout=TIMEOUT,
        ignore_data_skip=True,
        disable_tqdm=True,
    )
    network.step = last_save("trainer_state.json")
    texts = [{"tokens": torch.randint(WORDS, [32])}] * 10_000
    trainer = Trainer(network, arguments, train_dataset=texts, callbacks=[Stopper()])
    trainer.train(f"out/checkpoint-{network.step}" if network.step else None)
    dist.destroy_process_group()


{"trainer": with_trainer, "fsdp2": with_fsdp2}[sys.argv[1]](Network())
