"""An ordinary GPU job over NCCL, which saves in "out" and resumes by itself.

Usage: ddp|fsdp|fsdp2|trainer|lightning STEPS [gpu-leak|ram-leak|worker-leak|crash]
It notes each step in "steps.RANK", with the first tokens of its batch.
With "crash", rank 1 fails whenever a file of that name appears.
"""

import glob
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

FRAMEWORK, STEPS, FAULT = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SAVE_EVERY, WORDS = 25, 1000


class Texts(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return STEPS * RANKS

    def __getitem__(self, index):
        if FAULT == "worker-leak":
            self.cache[index] = torch.ones(1 << 20)
        return {"tokens": torch.randint(WORDS, [32])}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 64)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128) for _ in range(2)))
        self.head = nn.Linear(64, WORDS)
        self.predictions = []

    def forward(self, tokens):
        with open(f"steps.{RANK}", "a") as file:
            print(tokens[0, :3].tolist(), file=file)
        if FAULT == "crash" and RANK == 1 and os.path.exists("crash"):
            os.remove("crash")
            raise ValueError("a bad batch")
        logits = self.head(self.blocks(self.embedding(tokens)))
        if FAULT in ("gpu-leak", "ram-leak"):
            kept = logits.detach().repeat(32, 1, 1)
            self.predictions.append(kept if FAULT == "gpu-leak" else kept.cpu())
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())}


def plain_loop():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = Network().cuda()
    if FRAMEWORK == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif FRAMEWORK == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        model = FullyShardedDataParallel(model)
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    else:
        from torch.distributed.fsdp import fully_shard

        for module in [*model.blocks, model]:
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    save, load = (save_whole, load_whole) if FRAMEWORK == "ddp" else (save_shards, load_shards)
    done = load(model)
    loader = DataLoader(Texts(), num_workers=1, pin_memory=True)
    for step, batch in zip(range(done + 1, STEPS + 1), loader, strict=False):
        assert batch["tokens"].is_pinned()
        optimizer.zero_grad()
        model(batch["tokens"].cuda(non_blocking=True))["loss"].backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            save(model, step)
    dist.barrier()
    dist.destroy_process_group()


def save_whole(model, step):
    if RANK == 0:
        os.makedirs("out", exist_ok=True)
        torch.save((step, model.state_dict()), "out/draft")
        os.replace("out/draft", "out/last.pt")


def load_whole(model):
    if not os.path.exists("out/last.pt"):
        return 0
    step, weights = torch.load("out/last.pt", map_location="cpu")
    model.load_state_dict(weights)
    return step


def save_shards(model, step):
    import torch.distributed.checkpoint as dcp

    dcp.save_state_dict(model.state_dict(), dcp.FileSystemWriter(f"out/step-{step:06}"))


def load_shards(model):
    import torch.distributed.checkpoint as dcp

    last = os.path.dirname(max(glob.glob("out/step-*/.metadata"), default=""))
    if not last:
        return 0
    weights = model.state_dict()
    dcp.load_state_dict(weights, dcp.FileSystemReader(last))
    model.load_state_dict(weights)
    return int(last.split("-")[1])


def with_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        num_train_epochs=1,
        per_device_train_batch_size=1,
        dataloader_num_workers=1,
        save_steps=SAVE_EVERY,
        disable_tqdm=True,
    )
    trainer = Trainer(Network(), arguments, train_dataset=Texts())
    trainer.train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))
    assert dist.get_backend() == "nccl" and arguments.dataloader_pin_memory


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            assert dist.get_backend() == "nccl"
            loss = self.network(**batch)["loss"]
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        "out", every_n_train_steps=SAVE_EVERY, save_last=True
    )
    trainer = lightning.Trainer(
        accelerator="gpu", devices=RANKS, max_steps=STEPS, callbacks=[saver], default_root_dir="out"
    )
    last = "out/last.ckpt" if os.path.exists("out/last.ckpt") else None
    trainer.fit(Module(), DataLoader(Texts(), num_workers=1, pin_memory=True), ckpt_path=last)


torch.manual_seed(0)
{"trainer": with_trainer, "lightning": with_lightning}.get(FRAMEWORK, plain_loop)()
