"""Hangs and slow GPUs over NCCL. bench/diagnosis has many more."""

import pickle
import re
import signal
import sys

import pytest
from gpus import CUDA_PYTHONS, cards, with_cuda
from harness import RANKRUN, ROOT, WORK, Process, report, run, script, start, touch
from network import make_nodes, meeting_flags

sys.path.append(str(ROOT / "bench/diagnosis"))

import commands  # noqa: E402
import judge  # noqa: E402
from nccl_cases import CASES  # noqa: E402

REPORT, TIMED = "--report=report.json", {"TORCH_NCCL_ENABLE_TIMING": 1}
NCCL = """
    import ctypes, datetime, torch, torch.distributed as dist
    rank, simulator = int(os.environ["RANK"]), ctypes.CDLL(None)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    ones = torch.ones(4, device="cuda")
    short = dist.new_group(timeout=datetime.timedelta(seconds=8))
    def step(group=None): dist.all_reduce(ones, group=group); ones.sum().item()
    def stuck(): threading.Event().wait()
    step(); step(short)
"""
each_torch = pytest.mark.parametrize("torch", CUDA_PYTHONS)


def cause():
    root = report()["root_cause"]
    return root["kind"], root["rank"], "\n".join(line["text"] for line in root["details"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ddp-deadlock-start", "right"),
        ("ddp-peers-keep-the-gil", "right"),
        ("ddp-uneven-sizes", "right"),
        ("ddp-leaves-early", "right"),
        ("fsdp2-endless-kernel", "right"),
        ("mesh-endless-kernel-timed", "right"),
        ("pipeline-deadlock", "right"),
        ("lightning-lone-synced-log", "right"),
        ("fsdp2-slow-gpu-timed", "right"),
        ("ddp-hot-gpu", "right"),
        ("ddp-prepares-slowly", "right"),
        ("ddp-replays-a-graph-timed", "quiet"),
    ],
)
def test_a_case_of_the_benchmark(name, expected):
    case = CASES[f"nccl-{name}"]
    env = commands.environment(case, WORK) | with_cuda(*cards(4))
    job = Process(*commands.with_rankrun(case, RANKRUN), env=env)
    ending = judge.of_rankrun(job.code, job.err, WORK / commands.REPORT)
    assert judge.verdict(case, ending) == expected, job.err[-3000:]


def test_the_attempt_ends_once_the_dumps_are_written_and_not_after_pytorchs_sleep():
    env = {"TORCH_FR_DUMP_TEMP_FILE": WORK / "dump", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 10**7}
    job = script(NCCL + "    stuck() if rank else step(short)")
    run(REPORT, "--nproc=2", job, env=env | with_cuda(*cards(2)), expect=134)
    kind, rank, lines = cause()
    assert (kind, rank) == ("hang", 1) and f"{WORK}/dump0" in lines
    entries = [pickle.loads((WORK / f"dump{n}").read_bytes())["entries"] for n in (0, 1)]
    assert [len(one) for one in entries] == [3, 2]


def test_a_job_that_is_to_outlive_its_timeout_is_left_alone():
    source = """
    dump = f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}0"
    if rank: wait_until(lambda: os.path.exists(dump) and time.time() - os.stat(dump).st_mtime > 9)
    step(short)
    os._exit(0)
    """
    env = {"TORCH_FR_DUMP_TEMP_FILE": WORK / "dump", "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0}
    run("--nproc=2", script(NCCL + source), env=env | with_cuda(*cards(2)))


@each_torch
def test_an_abort_is_a_timeout_only_if_the_wait_has_lasted_that_long(torch):
    env = with_cuda(*cards(2), torch=torch) | {"TORCH_NCCL_DUMP_ON_TIMEOUT": 0}
    run(
        REPORT,
        "--nproc=2",
        script(NCCL + "    stuck() if rank else step(short)"),
        env=env,
        expect=134,
    )
    assert cause()[:2] == ("hang", 1) and ("would name the calls" in cause()[2]) == (torch == "2.1")
    source = """
    dist.destroy_process_group(short)  # whose timeout a busy machine would come near
    in_thread(lambda: rank or (wait_for("abort"), os.abort()))
    stuck() if rank else step()
    """
    job = start(REPORT, "--nproc=2", "--stall-warning=4", script(NCCL + source), env=env)
    job.until(lambda: "keeps its peers waiting" in job.err)
    touch("abort")
    assert job.code == 134 and cause()[:2] == ("signal", 0)


@each_torch
def test_the_hang_timeout_sees_through_spinning_and_keep_alives(torch):
    nodes = make_nodes("a", "b")
    job = script(NCCL + "    rank and simulator.simgpu_stall(10**7); ones.sum().item(); step()")
    flags = [*meeting_flags("static", nodes[0], 2), "--hang-timeout=6"]
    jobs = [
        node.start(
            *flags, f"--node-rank={n}", job, env=with_cuda(*cards(1), torch=torch, node=node.name)
        )
        for n, node in enumerate(nodes)
    ]
    for one in jobs:
        assert one.code == 124 and "rankrun: rank 1 (b" in one.err
        assert "with unfinished work on GPU 0" in one.err


@pytest.mark.parametrize("is_cut_both_ways", [True, False])
def test_only_a_call_that_all_have_started_points_at_the_network(is_cut_both_ways):
    nodes = make_nodes("a", "b")
    job = script(NCCL + "    mark(f'ready.{rank}'); wait_for('cut'); step()")
    flags = [*meeting_flags("static", nodes[0], 2), "--stall-warning=4"]
    jobs = [
        node.start(
            *flags, f"--node-rank={n}", job, env=TIMED | with_cuda(*cards(1), node=node.name)
        )
        for n, node in enumerate(nodes)
    ]
    jobs[0].marked("ready.0", "ready.1")
    of_nccl = "iifname eth0 tcp sport > 30000 tcp dport > 30000"
    rules = f"chain in {{ type filter hook input priority 0; {of_nccl} drop; }}"
    for node in nodes if is_cut_both_ways else nodes[1:]:
        node.tool("nft", "-f", "-", input=f"table inet cut {{\n{rules}\n}}\n", text=True)
    touch("cut")
    jobs[1].until(lambda: "the job stands still" in jobs[1].err)
    # A rank that has finished the call, and its script, is not taken for absent.
    assert ("look at the network" in jobs[1].err) == is_cut_both_ways
    jobs[1].signal(signal.SIGTERM)
    assert jobs[1].code == 143


def test_a_lone_rank_whose_kernel_never_ends_has_hung():
    source = """
        import ctypes, torch
        ones = torch.ones(4, device="cuda", requires_grad=True)
        ones.sum().backward(); ctypes.CDLL(None).simgpu_stall(10**7); ones.sum().item()
    """
    job = run("--hang-timeout=6", script(source), env=with_cuda(*cards(1)), expect=124)
    assert "with unfinished work on GPU 0" in job.err


def test_reading_the_recorder_breaks_no_capture_and_imports_nothing():
    source = """
    modules, graph = set(sys.modules), torch.cuda.CUDAGraph()
    dist.all_reduce(ones, async_op=True) if not rank else None
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(); wait_for("seen"); graph.capture_end()
    rank and dist.all_reduce(ones)
    step(); assert set(sys.modules) == modules and "_inductor" not in vars(torch)
    dist.destroy_process_group()
    """
    job = start(
        "--nproc=2", "--stall-warning=4", script(NCCL + source, "job.py"), env=with_cuda(*cards(2))
    )
    job.until(lambda: "keeps its peers waiting" in job.err)
    assert re.search(r"all_reduce #2 \(job.py:\d+\)", job.err)
    touch("seen")
    assert job.code == 0
