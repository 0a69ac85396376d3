"""The simulated GPUs behave as their README says, under the real PyTorch and no launcher."""

import os
import signal

import pytest
from gpus import CUDA_PYTHONS, cards, with_cuda
from harness import WORK, Process, lines_of, script, state_of, touch, until
from network import make_nodes

BOTH = pytest.mark.parametrize("torch", CUDA_PYTHONS)
PRELUDE = """
    import ctypes, torch, torch.distributed as dist
    sim = ctypes.CDLL(None)
    def on_gpu(*values): return torch.tensor(values, device="cuda")
"""
JOIN = """
    ME, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(RANK)
    eager = {"device_id": torch.device("cuda", RANK)} if "EAGER" in os.environ else {}
    dist.init_process_group("nccl", **eager)
    dist.all_reduce(on_gpu(1.0)); torch.cuda.synchronize()
"""


def alone(source, *facts, torch="2.10", **env):
    env = {**with_cuda(*cards(2), *facts, torch=torch), **env}
    return Process(env["PYTHON_EXEC"], script(PRELUDE + source), env=env)


def ranks(source, count=2, torch="2.10", nodes=None, shares=False, **env):
    """All on this node, or one on each of `nodes`."""
    job = script(PRELUDE + JOIN + source)
    env |= {"WORLD_SIZE": count, "MASTER_PORT": 29500}
    env["MASTER_ADDR"] = nodes[0].address if nodes else "127.0.0.1"
    return [
        (nodes[rank].process if nodes else Process)(
            CUDA_PYTHONS[torch],
            job,
            env={
                **with_cuda(*cards(4), torch=torch, node=nodes[rank].name if nodes else ""),
                **{"RANK": rank, "LOCAL_RANK": 0 if nodes or shares else rank, **env},
            },
        )
        for rank in range(count)
    ]


@BOTH
def test_collectives_and_transfers_move_the_right_values(torch):
    source = """
    total = on_gpu(ME + 1.0, 2.0); dist.all_reduce(total)
    assert total.tolist() == [6, 6]
    most = on_gpu(ME); dist.reduce(most, 1, dist.ReduceOp.MAX)
    assert most.item() == (2 if ME == 1 else ME)
    large = torch.full([3 << 20], float(ME)).cuda(); dist.broadcast(large, 2)
    assert large.cpu().eq(2).all()
    everyone = on_gpu(9, 9, 9); dist.all_gather_into_tensor(everyone, on_gpu(ME))
    assert everyone.tolist() == [0, 1, 2]
    part = on_gpu(0.0)
    dist.reduce_scatter_tensor(part, on_gpu(1.0, 2.0, 3.0 * ME), dist.ReduceOp.AVG)
    assert part.item() == ME + 1
    dist.all_to_all_single(everyone, on_gpu(*[10 * ME + peer for peer in range(3)]))
    assert everyone.tolist() == [ME, 10 + ME, 20 + ME]
    ring = [dist.P2POp(dist.isend, on_gpu(ME), (ME + 1) % 3)]
    ring.append(dist.P2POp(dist.irecv, most, (ME - 1) % 3))
    [work.wait() for work in dist.batch_isend_irecv(ring)]
    assert most.item() == (ME - 1) % 3
    pair, value = dist.new_group([0, 2]), on_gpu(ME + 1)
    if ME != 1: dist.all_reduce(value, group=pair)
    assert value.item() == [4, 2, 4][ME]
    names = [None] * 3; dist.all_gather_object(names, "rank" * ME)
    assert names == ["", "rank", "rankrank"]
    chosen = [names[ME]]; dist.broadcast_object_list(chosen, 1)
    assert chosen == ["rank"]
    dist.barrier(); dist.destroy_process_group()
    """
    assert [rank.code for rank in ranks(source, 3, torch)] == [0, 0, 0]


def test_a_mesh_is_split_from_the_world():
    source = """
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (2, 2))
    row, column = on_gpu(ME), on_gpu(ME)
    dist.all_reduce(row, group=mesh.get_group(1)); dist.all_reduce(column, group=mesh.get_group(0))
    assert (row.item(), column.item()) == ([1, 1, 5, 5][ME], [2, 4, 2, 4][ME])
    dist.destroy_process_group()
    """
    assert [rank.code for rank in ranks(source, 4, EAGER=1)] == [0] * 4


@BOTH
def test_the_usual_layers_train(torch):
    source = """
    from torch import nn
    vision = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)).cuda()
    text = nn.Sequential(nn.Embedding(99, 64), nn.TransformerEncoderLayer(64, 4, 128)).cuda()
    optimizer = torch.optim.AdamW([*vision.parameters(), *text.parameters()])
    for is_mixed in (False, True):
        torch.backends.cudnn.benchmark = is_mixed
        if is_mixed: vision.to(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16, is_mixed):
            words = text(torch.zeros(16, 4, dtype=torch.long).cuda()).flatten(0, 1)
            loss = nn.functional.cross_entropy(words, torch.zeros(64, dtype=torch.long).cuda())
            loss += vision(torch.randn(2, 3, 16, 16).cuda()).mean()
        loss.backward(); nn.utils.clip_grad_norm_(text.parameters(), 1); optimizer.step()
    loss.expand(5).prod()  # which PyTorch compiles on the spot
    torch.cuda.synchronize()
    """
    assert alone(source, torch=torch).code == 0


@BOTH
def test_a_graph_replays_its_work_and_a_query_from_another_thread_breaks_a_capture(torch):
    source = """
    source, target, graph = on_gpu(1), on_gpu(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): target.copy_(source)
    assert target.item() == 0
    source.copy_(torch.tensor([7])); graph.replay()
    assert target.item() == 7
    event = torch.cuda.Event(); event.record()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        other = threading.Thread(target=event.query); other.start(); other.join()
    """
    job = alone(source, torch=torch)
    assert job.code == 1 and "operation failed due to a previous error during capture" in job.err


def test_a_graph_replays_collectives():
    source = """
    value, graph = on_gpu(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): dist.all_reduce(value)
    for _ in range(3): graph.replay()
    assert value.item() == 8
    """
    assert [rank.code for rank in ranks(source)] == [0, 0]


@pytest.mark.parametrize(("blocking", "line"), [(0, "torch.cuda.synchronize()"), (1, "x + 1")])
def test_an_assert_is_noticed_late_unless_launches_block(blocking, line):
    source = """
    x = on_gpu(1); sim.simgpu_stall(0 if os.environ["CUDA_LAUNCH_BLOCKING"] == "1" else 3000)
    sim.simgpu_fault(710, b"Assertion `srcIndex < srcSelectDimSize` failed.\\n")
    x + 1
    torch.cuda.synchronize()
    """
    job = alone(source, CUDA_LAUNCH_BLOCKING=blocking)
    assert (
        job.code == 1 and job.err.startswith("Assertion `srcIndex") and f"    {line}\n" in job.err
    )
    assert "device-side assert triggered" in job.err and lines_of("gpus/xids") == ["xid 0 43"]


def test_a_broken_gpu_fails_every_process_and_every_library():
    source = """
    x = torch.ones(8, 8).cuda(1); x @ x
    try: torch.cuda.synchronize(1)
    except RuntimeError as error: print(error)
    x @ x
    """
    for job in [alone(source, "broken 1 214 48") for _ in range(2)]:
        assert job.code == 1 and "uncorrectable ECC error" in job.out
        assert "CUBLAS_STATUS_EXECUTION_FAILED" in job.err
    assert lines_of("gpus/xids") == ["xid 1 48"] * 2


@pytest.mark.parametrize(
    ("facts", "source", "message"),
    [
        ([], "torch.cuda.set_device(2)", "invalid device ordinal"),
        (["exclusive 0", "used 0 500"], "on_gpu(1)", "busy or unavailable"),
        (["used 0 16200"], "on_gpu(1)", "CUDA error: out of memory"),
        (["cuda 803"], "on_gpu(1)", "unsupported display driver"),
        ([], "x = on_gpu(1); os.waitpid(child(x.cpu), 0); 1 / 0", "initialization error"),
    ],
)
def test_the_runtimes_own_errors(facts, source, message):
    job = alone(f"    {source}", *facts)
    assert job.code == 1 and message in job.err


def test_a_throttled_gpu_takes_longer():
    source = """
    start, end, x = torch.cuda.Event(True), torch.cuda.Event(True), on_gpu(1)
    sim.simgpu_kernel_us(100_000); start.record(); x + 1; end.record(); end.synchronize()
    assert start.elapsed_time(end) >= 400
    """
    assert alone(source, "throttled 0 64 25").code == 0


def test_a_forked_child_keeps_the_memory_of_its_dead_parent():
    asks = "    print(torch.cuda.mem_get_info()[0] >> 20)"
    parent = alone("    x = torch.empty(1 << 28).cuda(); mark('child', child(idle))")
    assert parent.code == 0
    held = alone(asks)
    assert (held.code, held.out) == (0, f"{16384 - 1024 - 2 * 400}\n")
    child = int(lines_of("child")[0])
    os.kill(child, signal.SIGKILL)
    until(lambda: state_of(child) == "Z")
    freed = alone(asks)
    assert (freed.code, freed.out) == (0, f"{16384 - 400}\n")


@pytest.mark.parametrize(
    ("torch", "message"), [("2.10", "using the same GPU"), ("2.1", "Duplicate GPU detected")]
)
def test_ranks_cannot_share_a_gpu(torch, message):
    for rank in ranks("", torch=torch, shares=True, NCCL_DEBUG="WARN"):
        assert rank.code != 0 and "ncclInvalidUsage" in rank.err and message in rank.err
        assert "NCCL WARN" in rank.out


WAITS = """
    import datetime
    group = dist.new_group(timeout=datetime.timedelta(seconds=int(os.environ["PATIENCE"])))
    dist.all_reduce(on_gpu(1), group=group); torch.cuda.synchronize(); mark(f"joined.{ME}")
    wait_for("go"); {}
    dist.all_reduce(on_gpu(*[1] * size), group=group); torch.cuda.synchronize(); idle()
"""
NO_DUMP_WAIT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100}


@pytest.mark.parametrize(
    "fault",
    ["size = 1 + ME", "size = 1; ME and os._exit(0)", "size = 1; ME and sim.simgpu_stall(10**7)"],
)
def test_on_one_node_only_the_watchdog_ends_a_wait(fault):
    touch("go")
    first, _ = ranks(WAITS.replace("{}", fault), PATIENCE=10, **NO_DUMP_WAIT)
    assert first.code == -signal.SIGABRT and "caught collective operation timeout" in first.err


@pytest.mark.parametrize(
    ("is_cut", "message"), [(False, "ncclRemoteError"), (True, "collective operation timeout")]
)
def test_between_nodes_a_dead_peer_is_noticed_and_a_cut_network_is_not(is_cut, message):
    nodes = make_nodes("a", "b")
    source = WAITS.replace("{}", "size = 1")
    first, second = ranks(source, nodes=nodes, PATIENCE=10 if is_cut else 600, **NO_DUMP_WAIT)
    first.marked("joined.0", "joined.1")
    nodes[1].cut_off() if is_cut else second.signal(signal.SIGKILL)
    touch("go")
    assert first.code == -signal.SIGABRT and message in first.err
    assert {path.name[:9] for path in WORK.glob("gpus?/context.*")} == {"context.0"}


@pytest.mark.parametrize(("torch", "sends"), [("2.10", True), ("2.1", False)])
def test_a_recent_nccl_sends_keepalives(torch, sends):
    source = """
    names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    print("simgpu-ras\\n" in names); dist.barrier()
    """
    assert [(rank.code, rank.out) for rank in ranks(source, torch=torch)] == [(0, f"{sends}\n")] * 2
