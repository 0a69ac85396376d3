"""Scripts that resume only when an argument says so, each with its namesake's arguments and files.

Usage: nanogpt|timm|mmengine|trainer|lightning ARGUMENTS. Like those, each fails if it is told to
resume with no save. Steps are noted in "steps". A file "fail.STEP" makes that step fail once.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import nn

STYLE, STEPS, SAVE_EVERY = sys.argv[1], 40, 10
parser = argparse.ArgumentParser()
parser.add_argument("style")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 128)
        self.register_buffer("step", torch.tensor(0))

    def forward(self, features):
        self.step += 1
        if os.environ.get("LOCAL_RANK", "0") == "0":
            if os.path.exists(fault := f"fail.{int(self.step)}"):
                os.remove(fault)
                raise RuntimeError("a passing fault")
            with open("steps", "a") as file:
                print(int(self.step), file=file)
        return {"loss": self.layer(features).square().mean()}


network = Network()
samples = [{"features": torch.ones(128)}] * 1000


def plain_loop(resume_from, save):
    optimizer = torch.optim.AdamW(network.parameters())
    if resume_from:
        state = torch.load(resume_from)
        network.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    while network.step < STEPS:
        network(**samples[0])["loss"].backward()
        optimizer.step()
        if network.step % SAVE_EVERY == 0:
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
            save(state, int(network.step) // SAVE_EVERY)


def nanogpt():
    parser.add_argument("--init_from", default="scratch")
    resumes = parser.parse_args().init_from == "resume"
    os.makedirs("out", exist_ok=True)
    plain_loop(resumes and "out/ckpt.pt", lambda state, _: torch.save(state, "out/ckpt.pt"))


def timm():
    parser.add_argument("--resume", default="")
    folder = Path(f"out/20270101-{os.getpid():06}-resnet50-224")
    folder.mkdir(parents=True)
    (folder / "args.yaml").write_text("model: resnet50\n")

    def save(state, epoch):
        torch.save(state, folder / "tmp.pth.tar")
        for name in "last", "model_best":
            (folder / f"{name}.pth.tar").unlink(missing_ok=True)
        os.rename(folder / "tmp.pth.tar", folder / "last.pth.tar")
        for name in f"checkpoint-{epoch}", "model_best":
            os.link(folder / "last.pth.tar", folder / f"{name}.pth.tar")
        with open(folder / "summary.csv", "a") as file:
            print(epoch, file=file)

    plain_loop(parser.parse_args().resume, save)


def mmengine():
    parser.add_argument("--resume", nargs="?", const="auto")
    resume, pointer = parser.parse_args().resume, Path("out/last_checkpoint")
    os.makedirs("out", exist_ok=True)
    Path("out/config.py").write_text("model = {}\n")

    def save(state, epoch):
        torch.save(state, f"out/epoch_{epoch}.pth")
        Path(f"out/epoch_{epoch - 2}.pth").unlink(missing_ok=True)
        pointer.write_text(os.path.abspath(f"out/epoch_{epoch}.pth"))

    plain_loop(pointer.read_text() if resume == "auto" else resume, save)


def trainer():
    from transformers import HfArgumentParser, Trainer, TrainingArguments

    given = ["--output_dir=out", f"--max_steps={STEPS}", f"--save_steps={SAVE_EVERY}"]
    given += ["--save_total_limit=2", "--use_cpu", "--disable_tqdm=true", *sys.argv[2:]]
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(given)
    # With no GPU, it loads its optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(99, lambda _: None, lambda storage, _: storage)
    Trainer(network, arguments, train_dataset=samples).train(arguments.resume_from_checkpoint)


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    parser.add_argument("--ckpt_path")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=SAVE_EVERY)
    lightning.Trainer(
        devices=2,
        max_steps=STEPS,
        callbacks=[saver],
        default_root_dir="out",
        enable_progress_bar=False,
    ).fit(Module(), torch.utils.data.DataLoader(samples), ckpt_path=parser.parse_args().ckpt_path)


globals()[STYLE]()
