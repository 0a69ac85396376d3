"""Writes valid inputs for each parser in parsers.cc. Usage: seed_corpus.py BUILD_FOLDER"""

import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD = Path(sys.argv[1])
HERE = Path(__file__).resolve().parent
ARGUMENTS = """--nnodes=1:4 --nproc-per-node 2 --rdzv-conf=join_timeout=5,is_host=1 --tee=0:1,1:3
    --rdzv-endpoint=[::1]:29400 --max-rss=0:1.5G,50% --hang-timeout=1h30m --no-retry-codes=2,3
    --metrics-port=0.0.0.0:9 --recycle-at=90% --checkpoint-signal=USR1 --preload=torch,a.b
    --signals-to-handle=SIGTERM,INT --duplicate-stdout-filters=a,b train.py"""


def store_requests(first_opcode):
    key, value, one = b"\1" + bytes(7) + b"k", b"\1" + bytes(7) + b"7", struct.pack("=q", 1)
    fields = {6: one + key, 1: key + value, 2: key + value + value, 3: key, 4: key + one}
    fields |= {5: one + key, 7: b"", 9: key + value, 10: one + key, 8: key, 11: one + key + value}
    if first_opcode == 1:
        fields |= {12: b"", 13: bytes(4), 14: key + value, 15: key, 16: key, 17: b"", 18: key + one}
    return b"".join(bytes([op - 1 + first_opcode]) + rest for op, rest in fields.items())


def files_of_a_real_job():
    with tempfile.TemporaryDirectory() as folder:
        job = 'timeout 2 "$0"; cd "${RANKRUN_HEARTBEAT%/*}"; cp journal run.json "$1"; exit 1'
        command = ["sh", "-c", job, BUILD / "tests/chaos_rank", folder]
        subprocess.run(
            [BUILD / "rankrun", "exec", "--log-dir", folder, *command], capture_output=True
        )
        journal, record, memory, events = (
            next(Path(folder).rglob(name)).read_bytes()
            for name in ("journal", "run.json", "memory.jsonl", "events.jsonl")
        )
    return [b"g" + journal, b"h" + record, b"j" + memory + events.split(b"\n", 1)[1]]


def message(kind, **facts):
    return b"\x1e%s\n" % json.dumps({"kind": kind, **facts}).encode()


def wait(pid):
    counts = [{"group": "nccl:0:0:2", "size": 2, "place": pid, "entered": 4, "is_recorded": True}]
    stack = [{"file": "a.py", "line": 3, "function": "f", "source": "user"}]
    call = {"process_group": ["0", "tp"], "input_sizes": [[8, pid]], "input_dtypes": ["Float"]}
    entries = [
        {"profiling_name": "nccl:recv 0<-1", "is_p2p": True, "state": "started", **call},
        {"profiling_name": "nccl:all_reduce", "collective_seq_id": 4, "record_id": 1, **call},
    ]
    return (
        message("tally", pid=pid, still=9000, blocked=9000, counts=counts, stack=stack, call="send")
        + message("recorder", pid=pid, moves=1, unfinished=1, timed=1, gpu_busy=9000)
        + message("unfinished", pid=pid, entries=entries)
        + message("origin", pid=pid, record=1, stack=stack)
    )


def pace(pid, number):
    times = {"lasted": 10000, "waited": 1000 if pid else 7000, "loading": 9, "queued": 9, "gap": 9}
    counts = [{"group": "0", "entered": number * 100}]
    lines = [{"file": "a", "line": 3, "time": 900}]
    timing = message("timing", pid=pid, lasted=10000, within=4000 * pid)
    return message("tally", pid=pid, counts=counts, lines=lines, **times) + timing


def census(pid, number):
    sizes = {"count": number * 100, "added": 100, "ram": number * 10**8}
    holders = [{"path": "a.b", "form": "cache", "since": 1, "graphs": True, **sizes}]
    figures = {"resident": 9, "heap_free": 9, "reserved": 9}
    return message("census", pid=pid, number=number, is_whole=True, holders=holders, **figures)


def profile(rank):
    lines = [{"occupation": one, "frame": {"file": "a.py"}, "time": rank + one} for one in range(6)]
    stacks = [["f\ta.py\t3\n", 1]]
    facts = {"lasted": 20, "queued": 9, "workers": rank, "cores": {"allowed": 2, "used": 2}}
    return {"id": {"rank": rank}, "lines": lines, "batch_lines": lines, "stacks": stacks, **facts}


seeds = [
    b"a\x00\xce\xf7\x85\x3c" + store_requests(1),
    b"a" + store_requests(0),
    b"bRANKRUN\2" + 2 * b'\0\0\0\7{"a":1}',
    b"c" + (HERE / "states.txt").read_bytes(),
    b"d" + "\n".join(ARGUMENTS.split()).encode(),
    b"erack[1-2]n[08-11,3],login",
    *(b"f" + Path("/proc/self", name).read_bytes() for name in ("stat", "smaps", "status")),
    *(b"i" + path.read_bytes() for path in HERE.parents[1].glob("configs/*.yaml")),
    b"iscript: a\nargs: &a [x, ~]\nenv: {A: *a}",
    b"l"
    + message("dialling", pid=1, rank=0, world_size=2, RANK="0")
    + message("raised", pid=2, RANK="", LOCAL_RANK="1", at=3599.0),
    b"l" + wait(0) + wait(1),
    b"l" + b"".join(pace(pid, number) for number in range(1, 6) for pid in (0, 1)),
    b"l" + b"".join(census(pid, number) for number in range(1, 7) for pid in (0, 1)),
    b"nrankrun output 1\n" + b"".join(b"%d 5 %d 0 o \x1b[1ma\n" % (n, n // 9) for n in range(20)),
    b"o" + json.dumps([profile(0), profile(1)]).encode(),
    *files_of_a_real_job(),
    *(b"m" + run for run in (HERE / "logs.txt").read_bytes().split(b"\n~~~\n")),
]
(BUILD / "corpus").mkdir(exist_ok=True)
for number, seed in enumerate(seeds):
    (BUILD / f"corpus/seed{number}").write_bytes(seed)
