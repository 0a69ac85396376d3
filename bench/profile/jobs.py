"""One model under each way of training, with a bottleneck that --slow plants. It never ends.

Each rank appends "PHASE START END" lines to truth.RANK, in wall-clock time. A step is a phase
without length. "At fault" marks the line that a profile should name, for that value of --slow.
"""

import argparse
import contextlib
import ctypes
import difflib
import json
import os
import random
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

WIDTH, BLOCKS, BATCH, FOREVER = 256, 4, 8, 10**6

parser = argparse.ArgumentParser()
parser.add_argument("way", choices="ddp fsdp2 single spawn trainer lightning accelerate".split())
parser.add_argument("--ranks", type=int, default=1)
parser.add_argument("--slow", default="", help="the bottleneck")
parser.add_argument("--only", type=int, help="the one rank that has it")
parser.add_argument("--kernel-us", type=int, default=0, help="0 trains on the CPU")
parser.add_argument("--tokens", type=int, default=64, help="in a sample")
parser.add_argument("--read-ms", type=int, default=15, help="for a sample")
parser.add_argument("--epoch", type=int, default=10_000, help="in batches")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--persistent", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--two-optimizers", action="store_true")
parser.add_argument("--no-sync", action="store_true", help="let the host run ahead of the GPU")
parser.add_argument("--threads", type=int, default=0, help="for each rank")
options = parser.parse_args()
ON_GPU = options.kernel_us > 0
DEVICE, WORK = ("cuda", "gpu") if ON_GPU else ("cpu", "compute")
LOADING = {"num_workers": options.workers, "persistent_workers": options.persistent}

NOISE = random.Random(0)
IMAGE = bytes(NOISE.choices(range(64), k=400_000))
RECORD = json.dumps([{"id": index, "score": NOISE.random()} for index in range(20_000)])
ANSWER, REFERENCE = (NOISE.choices(range(150), k=6000) for _ in range(2))
CORPUS = NOISE.choices(range(50_000), k=300_000)


def rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def is_slow(name: str) -> bool:
    return options.slow == name and options.only in (None, rank())


class Truth:
    """Has marks between phases and no wrappers, which would put frames on the profiled stacks."""

    def __init__(self) -> None:
        self.file = open(f"truth.{rank()}", "a", buffering=1)
        self.phase, self.since = "start", time.time()
        self.drained: Any = None

    def enter(self, phase: str) -> None:
        start, end = self.since, time.time()
        if self.drained:
            # The phase counts only from when the GPU finished what was queued before it.
            start = max(start, end - self.seconds_idle())
            self.file.write(f"gpu {self.since} {start}\n")
        self.file.write(f"{self.phase} {start} {end}\n")
        self.phase, self.since = phase, end
        self.drained = self.event() if ON_GPU and phase != WORK else None

    def event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_idle(self) -> float:
        if not self.drained.query():
            return 0
        (now := self.event()).synchronize()
        return float(self.drained.elapsed_time(now)) / 1000

    def step(self) -> None:
        now = time.time()
        self.file.write(f"step {now} {now}\n")


class Samples(Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return int(options.epoch * BATCH)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if is_slow("read"):
            time.sleep(options.read_ms / 1000)  # At fault: read
        if is_slow("decode"):
            zlib.decompress(zlib.compress(IMAGE))  # At fault: decode
        if is_slow("augment"):  # PyTorch's operators, but the loader's time
            torch.rand(3, 320, 320).sort()  # At fault: augment
        return {"features": torch.full((options.tokens, WIDTH), index % 7 / 7)}


class Stream(IterableDataset):  # type: ignore[misc]
    def __iter__(self) -> Iterator[dict[str, Any]]:
        while True:
            record = json.loads(RECORD)  # At fault: stream
            yield {"features": torch.full((options.tokens, WIDTH), record[0]["score"])}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    if is_slow("collate"):
        for _ in samples:
            sorted(CORPUS[:100_000])  # At fault: collate
    return {"features": torch.stack([sample["features"] for sample in samples])}


def loader() -> Any:
    samples = Stream() if is_slow("stream") else Samples()
    return DataLoader(samples, BATCH, collate_fn=collate, pin_memory=ON_GPU, **LOADING)


def get_batch() -> dict[str, Any]:
    rows = [[token % 251 / 251 for token in CORPUS] for _ in range(BATCH)]  # At fault: get_batch
    return {"features": torch.full((BATCH, options.tokens, WIDTH), rows[0][0])}


def report(truth: Truth) -> None:
    truth.enter("python")
    if is_slow("metric"):
        difflib.SequenceMatcher(None, ANSWER, REFERENCE).ratio()  # At fault: metric
    if is_slow("log"):  # as for a tracker's server
        time.sleep(0.12)  # At fault: log
    truth.enter(WORK)


class Network(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(BLOCKS))
        )
        # 96 MiB that make checkpoints large and cost a step nothing.
        tables = 12 if options.slow in ("save", "dcp", "average", "gather") else 0
        self.frozen = nn.ModuleList(nn.Embedding(2048, 1024) for _ in range(tables))
        self.frozen.requires_grad_(False)

    def forward(self, features: Any) -> dict[str, Any]:
        return {"loss": self.blocks(features).square().mean()}


def optimizers_of(model: Any) -> list[Any]:
    trained = [one for one in model.parameters() if one.requires_grad]
    if not options.two_optimizers:
        return [torch.optim.AdamW(trained, lr=1e-5)]
    matrices, others = ([one for one in trained if one.ndim == ndim] for ndim in (2, 1))
    return [torch.optim.SGD(matrices, lr=1e-5, momentum=0.9), torch.optim.AdamW(others, lr=1e-5)]


def save(state: dict[str, Any], truth: Truth) -> None:
    if is_slow("save"):
        truth.enter("saving")
        torch.save(state, f"model.{rank()}.pt")  # At fault: save
    if is_slow("dcp"):
        import torch.distributed.checkpoint as dcp

        truth.enter("saving")
        dcp.save(state, checkpoint_id="checkpoint")  # At fault: dcp


def exchange(network: Network, gathered: Any, truth: Truth) -> None:
    truth.enter("peers")
    for table in network.frozen:
        if is_slow("average"):  # as in local SGD; MAX keeps the values finite
            dist.all_reduce(table.weight, dist.ReduceOp.MAX)
        if is_slow("gather"):  # as for the negatives of a contrastive loss
            dist.all_gather(gathered, table.weight)


def plain_loop() -> None:
    model = network = Network()
    # Saved from the host: copying it back each time would be work for the GPU, and blur the truth.
    frozen = network.frozen.state_dict()
    network.to(DEVICE)
    if options.way == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for module in [*network.blocks, *network.frozen, network]:
            fully_shard(module)
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(network)
    optimizers, truth = optimizers_of(model), Truth()
    gathered = [torch.empty(2048, 1024) for _ in range(options.ranks)]
    has_loader = not is_slow("get_batch")
    batches = loader() if has_loader else iter(get_batch, None)
    while True:
        for index, batch in enumerate(batches, 1):
            truth.enter(WORK)
            is_last = index % options.accumulate == 0
            may_defer = not is_last and hasattr(model, "no_sync")
            with model.no_sync() if may_defer else contextlib.nullcontext():
                loss = model(batch["features"].to(DEVICE))["loss"]
                loss.backward()
            if is_last:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                truth.step()
                if not options.no_sync:
                    loss.item()
                report(truth)
                if options.slow in ("save", "dcp"):
                    save({"frozen": frozen, "blocks": network.blocks.state_dict()}, truth)
                if options.slow in ("average", "gather"):
                    exchange(network, gathered, truth)
            truth.enter("loader" if has_loader else "python")


def with_trainer() -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    truth = Truth()

    class Marks(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            truth.enter(WORK)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            truth.step()
            report(truth)
            truth.enter("saving" if is_slow("save") else "loader")

        def on_save(self, *_: Any, **__: Any) -> None:
            truth.enter("loader")

    arguments = TrainingArguments(
        "checkpoints",
        use_cpu=not ON_GPU,
        ddp_backend=None if options.ranks == 1 else "nccl" if ON_GPU else "gloo",
        ddp_find_unused_parameters=False,
        max_steps=FOREVER,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=options.accumulate,
        dataloader_num_workers=options.workers,
        dataloader_pin_memory=ON_GPU,
        save_strategy="steps" if options.slow == "save" else "no",
        save_steps=1,
        save_total_limit=1,
        disable_tqdm=True,
    )
    Trainer(Network(), arguments, collate, Samples(), callbacks=[Marks()]).train()


def with_lightning() -> None:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    truth = Truth()

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = Network()

        def on_train_batch_start(self, *_: Any) -> None:
            truth.enter(WORK)

        def training_step(self, batch: Any) -> Any:
            return self.network(**batch)["loss"]

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % options.accumulate == 0:
                truth.step()
                report(truth)
            truth.enter("loader")

        def on_save_checkpoint(self, checkpoint: Any) -> None:
            truth.enter("saving")

        def configure_optimizers(self) -> Any:
            return optimizers_of(self)

    saves = options.slow == "save"
    lightning.Trainer(
        accelerator=DEVICE,
        devices=options.ranks,
        max_steps=FOREVER,
        accumulate_grad_batches=options.accumulate,
        callbacks=[ModelCheckpoint("checkpoints", every_n_train_steps=1)] if saves else [],
        enable_checkpointing=saves,
        logger=False,
        enable_progress_bar=False,
    ).fit(Module(), loader())


def with_accelerate() -> None:
    from accelerate import Accelerator  # type: ignore[import-untyped]

    accelerator = Accelerator(cpu=not ON_GPU, gradient_accumulation_steps=options.accumulate)
    assert accelerator.num_processes == options.ranks
    model, truth = Network(), Truth()
    model, optimizer, batches = accelerator.prepare(model, *optimizers_of(model), loader())
    while True:
        for batch in batches:
            truth.enter(WORK)
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch)["loss"])
                optimizer.step()  # does nothing between microbatches
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                truth.step()
                loss.item()
                report(truth)
            truth.enter("loader")


def main(spawned_rank: int | None = None) -> None:
    if spawned_rank is not None:
        os.environ["LOCAL_RANK"] = str(spawned_rank)
    if options.threads:
        torch.set_num_threads(options.threads)
    if ON_GPU:
        ctypes.CDLL(None).simgpu_kernel_us(options.kernel_us)
        torch.cuda.set_device(rank())
    backend = "nccl" if ON_GPU else "gloo"
    if options.way == "spawn":
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group(backend, store, rank=rank(), world_size=options.ranks)
    elif options.way in ("ddp", "fsdp2"):
        dist.init_process_group(backend)
    ways = {"trainer": with_trainer, "lightning": with_lightning, "accelerate": with_accelerate}
    ways.get(options.way, plain_loop)()


if __name__ == "__main__":
    if options.way == "spawn":
        torch.multiprocessing.spawn(main, nprocs=options.ranks)
    else:
        main()
