"""Trains, saves in one of the usual ways, and resumes. Usage: WAY torch|steps|plain

"steps" tells of its steps as the agent does, and starts far sooner than PyTorch. "plain" has none.
It notes what it does in "diary", takes memory when "grow" is there, and ends when "enough" is.
"""

import concurrent.futures
import ctypes
import glob
import hashlib
import mmap
import os
import pickle
import shutil
import sys
import threading
import time

SAVE_EVERY, PADDING, RANK, RANKS = 15, 200_000, 0, 1
IN_PLACE = ["in place", "sharded in place", "removed first"]
BY_RANK_0 = ["in place", "removed first", "renamed", "moved in", "rotated"]
WAYS = [*BY_RANK_0, "sharded in place", "sharded", "committed by a thread", "committed by a pool"]
pool = concurrent.futures.ThreadPoolExecutor(1)


def trained(weights, step, engine):
    if engine != "torch":
        return hashlib.sha256(f"{weights} {step}".encode()).hexdigest()
    import torch

    torch.manual_seed(step)
    tensor = torch.tensor(weights or [1.0] * 4, requires_grad=True)
    for microbatch in torch.randn(2, 4):
        (tensor * microbatch).sum().square().backward()
    return (tensor - 0.001 * tensor.grad).tolist()


def note(*words):
    with open("diary", "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def write(path, state):
    data = pickle.dumps((*state, bytes(PADDING)))
    with open(path, "wb", 0) as file:
        for half in (data[: PADDING // 2], data[PADDING // 2 :]):
            time.sleep(0.01)
            file.write(half)
    time.sleep(0.01)


def read(paths):
    """The state, if all of these have the same."""
    try:
        states = [pickle.load(open(path, "rb"))[:2] for path in paths]
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    return states[0] if states.count(states[0]) == len(states) else None


def files_of(way, step, ranks):
    return {
        "in place": ["out/model.pt", "out/optimizer.pt"],
        "removed first": ["out/last.pt"],
        "renamed": ["out/last.pt"],
        "rotated": [f"out/step_{step}.pt"],
        "moved in": [f"out/step_{step}/{part}.pt" for part in ("model", "optimizer")],
        "sharded in place": [f"out/rank{rank}.pt" for rank in range(ranks)],
    }.get(way, [f"out/step_{step}/rank{rank}.pt" for rank in range(ranks)])


def load(way, step, ranks):
    is_committed = "committed" not in way or os.path.exists(f"out/step_{step}/DONE")
    return read(files_of(way, step, ranks)) if is_committed else None


def steps_on_disk():
    return sorted(int(path[9:].split(".")[0]) for path in glob.glob("out/step_*"))


def newest(way, ranks):
    states = (load(way, step, ranks) for step in reversed([0, *steps_on_disk()]))
    return next(filter(None, states), (0, None))


def save(way, state):
    step, paths = state[0], files_of(way, state[0], RANKS)
    note("begins", step, RANK)
    if way == "moved in":
        os.makedirs("staging", exist_ok=True)
        for path in paths:
            write(f"staging/{os.path.basename(path)}", state)
        os.rename("staging", f"out/step_{step}")
    elif way == "renamed":
        write("out/last.tmp", state)
        os.replace("out/last.tmp", paths[0])
    elif way in BY_RANK_0:
        if way == "removed first" and os.path.exists(paths[0]):
            os.remove(paths[0])
            time.sleep(0.02)
        for path in paths:
            write(path, state)
    else:
        time.sleep(0.03 * RANK)
        os.makedirs(os.path.dirname(paths[RANK]), exist_ok=True)
        write(paths[RANK], state)
    if "committed" in way and RANK == 0:
        give_up_at = time.monotonic() + 5
        while read(paths) != state:
            assert time.monotonic() < give_up_at, "a peer has not saved"
            time.sleep(0.005)
        time.sleep(0.04)
        open(f"out/step_{step}/DONE", "w").close()
    note("saved", step, RANK)
    for old in steps_on_disk()[:-2] if RANK == 0 and way != "sharded" else []:
        os.remove(f"out/step_{old}.pt") if way == "rotated" else shutil.rmtree(f"out/step_{old}")


def main(way, engine):
    fd = os.open(
        f"sync.{os.getenv('LAUNCH')}.{os.getenv('RANKRUN_ATTEMPT')}", os.O_CREAT | os.O_RDWR
    )
    os.ftruncate(fd, 64)
    shared = memoryview(mmap.mmap(fd, 64)).cast("i")

    def meet(number):
        shared[RANK] = number
        while min(shared[:RANKS]) < number:
            time.sleep(0.001)

    os.makedirs("out", exist_ok=True)
    step, weights = newest(way, RANKS)
    note("resumed", step, RANK, os.getpid())
    meet(1)
    held, is_done = None, lambda: True
    while shared[15] != step or not step:
        step += 1
        time.sleep(0.02 if engine == "plain" else 0.008)
        weights = trained(weights, step, engine)
        if engine == "steps":
            ctypes.CDLL(None).rankrun_note_step()
        if RANK == 0 and not shared[15] and os.path.exists("enough"):
            shared[15] = step + 1
        if RANK == RANKS - 1 and os.path.exists("grow"):
            os.remove("grow")
            held = held or bytearray(b"x") * int(os.environ["GROWTH"])
        while step % SAVE_EVERY == 0 and not is_done():
            time.sleep(0.001)
        meet(step + 1)
        if step % SAVE_EVERY or (RANK and way in BY_RANK_0):
            continue
        if way == "committed by a thread":
            thread = threading.Thread(target=save, args=(way, (step, weights)))
            thread.start()
            is_done = lambda thread=thread: not thread.is_alive()  # noqa: E731
        elif way == "committed by a pool":
            is_done = pool.submit(save, way, (step, weights)).done
        else:
            save(way, (step, weights))
    note("finished", step, RANK, repr(weights).replace(" ", ""))


if __name__ == "__main__":
    RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    main(*sys.argv[1:])
