"""An ordinary job that saves and resumes by itself. Usage: FRAMEWORK rank|workers|nowhere STEPS

It notes each step in "steps", with a number from its batch.
"""

import glob
import os
import sys
import time

import torch
from torch.utils.data import DataLoader

FRAMEWORK, LEAK, STEPS = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WORKERS, SAVE_EVERY = 2 * (LEAK != "rank"), 40
kept = []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * RANKS

    def __getitem__(self, index):
        if LEAK == "workers":
            kept.append(torch.ones(2 << 20))
        return {"features": torch.randn(64)}


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def forward(self, features):
        if LEAK == "rank":
            kept.append(torch.ones(1 << 19))
        time.sleep(0.08 if LEAK == "rank" else 0.04 * (LEAK == "workers"))
        with open(f"steps.{RANK}", "a") as file:
            print(features.sum().item(), file=file)
        return {"loss": self.layer(features).square().mean()}


torch.manual_seed(0)
if FRAMEWORK == "trainer":
    from transformers import Trainer, TrainingArguments

    # With no GPU, a Trainer of several ranks loads its optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(99, lambda _: None, lambda storage, _: storage)
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        dataloader_num_workers=WORKERS,
        save_steps=SAVE_EVERY,
        disable_tqdm=True,
    )
    trainer = Trainer(Network(), arguments, train_dataset=Samples())
    trainer.train(resume_from_checkpoint=LEAK == "rank" and bool(glob.glob("out/checkpoint-*")))
elif FRAMEWORK == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            loss = self.network(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        "out", every_n_train_steps=SAVE_EVERY, save_last=True
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=STEPS, callbacks=[saver], default_root_dir="out"
    )
    last = "out/last.ckpt" if LEAK == "rank" and os.path.exists("out/last.ckpt") else None
    trainer.fit(Module(), DataLoader(Samples(), num_workers=WORKERS), ckpt_path=last)
else:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(Network(), DataLoader(Samples(), num_workers=WORKERS))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
