"""--pdb beside NCCL's watchdog."""

from gpus import cards, with_cuda
from harness import WORK, report, script, start


def test_a_session_that_outlasts_the_groups_timeout_keeps_its_cause():
    source = """
        import datetime, torch, torch.distributed as dist
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl")
        ones = torch.ones(8, device="cuda")
        dist.all_reduce(ones); torch.cuda.synchronize()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
        if RANK == 1: wait_for("ready.0"); {}["label"]
        dist.all_reduce(ones); ready(); torch.cuda.synchronize()
    """
    (WORK / "commands").write_text("p time.sleep(10) or len(ones) + 41000\n")
    flags = "--pdb", "--nproc=2", "--report=report.json"
    with open(WORK / "commands") as commands:
        job = start(*flags, script(source), stdin=commands, env=with_cuda(*cards(2)))
    assert job.code == 1 and "41008" in job.out
    cause = report()["root_cause"]
    assert cause["rank"] == 1 and "KeyError" in cause["message"]
