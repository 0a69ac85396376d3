"""Real PyTorch jobs."""

import pytest
from harness import EXAMPLES, OLD_PYTHON, PYTHON, processes, report, run, script

TWO = "--nproc-per-node=2"
ALL_REDUCE = """
    import torch, torch.distributed as dist
    def all_reduce():
        total = torch.tensor([RANK + 1.0])
        dist.all_reduce(total)
        assert total.item() == 3
"""


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON], ids=["2.14", "2.1"])
def test_ddp_resumes_to_the_same_weights(python):
    def train(*arguments):
        line = [TWO, "--max-restarts=1", EXAMPLES / "ddp_train.py", "--epochs=3", *arguments]
        return run(*line, env={"PYTHON_EXEC": python})

    straight = train("--checkpoint=a.pt")
    crashed = train("--checkpoint=b.pt", "--crash-in-epoch=2")
    assert "rankrun" not in straight.err
    assert "resuming at epoch 2" in crashed.out and "rankrun: rank 1 " in crashed.err
    assert crashed.out.splitlines()[-1] == straight.out.splitlines()[-1]
    assert processes() == {}


def test_a_restart_with_one_late_rank_finds_an_empty_store():
    source = """
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if ATTEMPT == 1 and RANK == 1:
        # Rank 0 has published its address and is looking for ours.
        wait_until(lambda: any("cpu" in key for key in store.list_keys()))
        assert not any(key.endswith("/1") for key in store.list_keys())
    dist.init_process_group("gloo")
    all_reduce()
    dist.destroy_process_group()
    sys.exit(1 - ATTEMPT)
    """
    run(TWO, "--max-restarts=1", script(ALL_REDUCE + source))


def test_rank_0_can_host_the_store_on_a_port_of_its_own():
    source = """
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group("gloo")
    all_reduce()
    dist.destroy_process_group()
    """
    run(TWO, "--store-host=rank0", script(ALL_REDUCE + source))


def test_the_peer_that_notices_first_is_not_blamed():
    source = """
    dist.init_process_group("gloo")
    all_reduce()
    if RANK == 0:
        import atexit; atexit.register(mark, "noticed")
        all_reduce()
    try:
        raise ValueError("the real cause")
    finally:
        dist.destroy_process_group()
        wait_for("noticed")
    """
    job = run(TWO, "--report=report.json", script(ALL_REDUCE + source), expect=1)
    assert report()["root_cause"]["rank"] == 1
    assert job.err.endswith("ValueError: the real cause\n")


@pytest.mark.parametrize("launch", [[TWO], ["exec", "--", PYTHON]], ids=["ranks", "exec"])
def test_lightning(launch):
    source = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1,
                                    logger=False, enable_checkpointing=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2))
        os.write(1, b"<%d of %d>" % (trainer.global_rank, trainer.world_size))
    """
    job = run(*launch, script(source))
    assert job.out.count("<0 of 2>") == job.out.count("<1 of 2>") == 1
    assert processes() == {}
