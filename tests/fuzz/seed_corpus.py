"""Writes valid inputs for each parser in parsers.cc. Usage: seed_corpus.py BUILD_FOLDER"""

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


def agent_messages(kind, rounds, **facts):
    """Two processes take turns, and each # in a value counts the rounds."""
    fields = [kind, "pid=%d", *(f"{name}={value}" for name, value in facts.items())]
    return [
        b"\1%s\2" % ("\3".join(fields) % pid).replace("#", str(number + 1)).encode()
        for number in range(rounds)
        for pid in (0, 1)
    ]


WAITS = agent_messages(
    "tally",
    1,
    still=9000,
    stayed=9000,
    waits=1,
    call="allreduce",
    number=4,
    elements=8,
    dtype="float32",
    is_explicit=1,
    peer=1,
    works=1,
    on_gpu=1,
    counts="0\t4",
    stack="a.py\t3\tf\tuser",
)
PACES = agent_messages(
    "tally",
    5,
    lasted=10000,
    waited=7000,
    loading=9,
    queued=9,
    gap=9,
    counts="0\t#00",
    lines="a\t3\t900",
)
HOLDERS = agent_messages(
    "holder",
    6,
    path="a.b",
    form="cache",
    count="#00",
    added=100,
    since=1,
    ram="#00000000",
    graphs=1,
)
CENSUSES = agent_messages("census", 6, number="#", is_whole=1, resident=9, heap_free=9, reserved=9)

seeds = [
    b"a\x00\xce\xf7\x85\x3c" + store_requests(1),
    b"a" + store_requests(0),
    b"bRANKRUN\1" + 2 * b'\0\0\0\7{"a":1}',
    b"c" + (HERE / "states.txt").read_bytes(),
    b"d" + "\n".join(ARGUMENTS.split()).encode(),
    b"erack[1-2]n[08-11,3],login",
    *(b"f" + Path("/proc/self", name).read_bytes() for name in ("stat", "smaps", "status")),
    *(b"i" + path.read_bytes() for path in HERE.parents[1].glob("configs/*.yaml")),
    b"iscript: a\nargs: &a [x, ~]\nenv: {A: *a}",
    b"l\1dialling\3pid=1\3rank=0\3world_size=2\3RANK=0\2\1raised\3pid=2\3LOCAL_RANK=1\3at=3599\2",
    b"l" + WAITS[0] + WAITS[1].replace(b"waits=1", b"waits=0").replace(b"0\t4", b"0\t3"),
    b"l" + b"".join(one.replace(b"=7000", b"=1000", at % 2) for at, one in enumerate(PACES)),
    b"l" + b"".join(map(bytes.__add__, HOLDERS, CENSUSES)),
    *files_of_a_real_job(),
]
(BUILD / "corpus").mkdir(exist_ok=True)
for number, seed in enumerate(seeds):
    (BUILD / f"corpus/seed{number}").write_bytes(seed)
