"""One model under each way of training over NCCL, on simulated GPUs. A step takes about 0.2 s."""

import argparse
import os
from datetime import timedelta
from typing import Any

import bugs
import gpu_deaths  # noqa: F401  (it adds its bugs)
import gpu_waits
import torch
import torch.distributed as dist
import waits  # noqa: F401  (it adds its bugs)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

WIDTH, BLOCKS, BATCH = 64, 3, 2
MICROSECONDS_PER_KERNEL = {"fsdp2": 3200, "mesh": 2800, "trainer": 3200, "pipeline": 2500}

parser = argparse.ArgumentParser()
parser.add_argument("--ranks", type=int, required=True)
parser.add_argument("--timeout", type=int, required=True, help="of the process groups")
parser.add_argument("--way", required=True)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--destroy", action="store_true", help="the group, in a `finally`")
options = parser.parse_args()
RANK, LOCAL_RANK = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
RANKS = (
    int(os.environ.get("WORLD_SIZE", options.ranks))
    if "GROUP_RANK" in os.environ
    else options.ranks
)
RANK = RANK if "GROUP_RANK" in os.environ else LOCAL_RANK
STEPS, TIMEOUT = 280, timedelta(seconds=options.timeout)
LOADING = {"num_workers": options.workers, "pin_memory": True}


class Samples:
    def __init__(self, shares: int = 1) -> None:
        self.shares = shares

    def __len__(self) -> int:
        return STEPS * BATCH * self.shares

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.made = getattr(self, "made", 0) + 1
        if self.made > 10 * BATCH:
            bugs.reach("sample", RANK)
        return {"features": torch.ones(WIDTH)}


class Network(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
                for _ in range(BLOCKS)
            )
        )
        self.steps = 0

    def reach(self, place: str, subject: Any = None) -> None:
        if self.steps >= 10:
            bugs.reach(place, RANK, subject)

    def forward(self, features: Any) -> dict[str, Any]:
        self.steps += 1
        self.reach("forward")
        return {"loss": self.blocks(features).sum()}


def mesh_of(**sizes: int) -> Any:
    mesh = init_device_mesh("cuda", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        dist.distributed_c10d._set_pg_timeout(TIMEOUT, group)
    return mesh


def pipeline_step(model: Network, features: Any) -> Any:
    if RANK > 0:
        dist.recv(features, RANK - 1)
    loss = model(features.requires_grad_())["loss"]
    if RANK < RANKS - 1:
        both = [
            dist.P2POp(call, torch.empty_like(features), RANK + 1)
            for call in (dist.isend, dist.irecv)
        ]
        for one in both:
            one.op(one.tensor, one.peer).wait()
    loss.backward()
    if RANK > 0:
        dist.send(features.grad, RANK - 1)
    return loss


def plain_loop() -> None:
    torch.cuda.set_device(LOCAL_RANK)
    dist.init_process_group("nccl", timeout=TIMEOUT)
    bugs.reach("start", RANK)
    model = network = Network().cuda()
    bugs.reach("model", RANK, network)
    if options.way == "ddp":
        model = nn.parallel.DistributedDataParallel(network)
    elif options.way != "pipeline":
        mesh = mesh_of(dp=RANKS) if options.way == "fsdp2" else mesh_of(dp=RANKS // 2, tp=2)
        for block in network.blocks if options.way == "mesh" else []:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh["tp"], plan)
        for module in [*network.blocks, network]:
            fully_shard(module, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(Samples(), BATCH, **LOADING):
        network.reach("step")
        optimizer.zero_grad()
        features = batch["features"].cuda(non_blocking=True)
        if options.way == "pipeline":
            loss = pipeline_step(model, features)
        else:
            (loss := model(features)["loss"]).backward()
        optimizer.step()
        network.reach("log", loss)
        loss.item()
    dist.destroy_process_group()


def with_trainer() -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "checkpoints",
        ddp_timeout=options.timeout,
        ddp_find_unused_parameters=False,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        dataloader_num_workers=options.workers,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(Network(), arguments, train_dataset=Samples(RANKS)).train()
    dist.destroy_process_group()


def with_lightning() -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = Network()

        def training_step(self, batch: Any) -> Any:
            self.network.reach("step", self)
            return self.network(**batch)["loss"]

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=options.ranks,
        strategy=lightning.pytorch.strategies.DDPStrategy(timeout=TIMEOUT),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(Samples(RANKS), BATCH, **LOADING))


if __name__ == "__main__":
    gpu_waits.set_kernel_time(MICROSECONDS_PER_KERNEL.get(options.way, 4000))
    try:
        {"trainer": with_trainer, "lightning": with_lightning}.get(options.way, plain_loop)()
    finally:
        if options.destroy and dist.is_initialized():
            dist.destroy_process_group()
