"""The same command lines under the real torchrun and under rankrun."""

import json
import re
import shlex

import pytest
from harness import PYTHON, TORCHRUN, WORK, Process, run, script, start

DUMP = """
    import json
    seen = {"argv": sys.argv, "name": __name__, "env": dict(os.environ)}
    with open(f"{os.environ['OUT']}.{os.environ['RANK']}", "w") as out:
        json.dump(seen, out)
"""
UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"


def what_ranks_saw(name, static):
    seen = [json.loads(path.read_text()) for path in sorted(WORK.glob(f"{name}.[0-9]"))]
    for env in (rank["env"] for rank in seen):
        env["TORCHELASTIC_RUN_ID"] = re.sub(UUID, "uuid", env["TORCHELASTIC_RUN_ID"])
        env["TORCHELASTIC_ERROR_FILE"] = env["TORCHELASTIC_ERROR_FILE"].partition("/attempt_")[2]
        for variable in () if static else ("MASTER_ADDR", "MASTER_PORT"):
            env[variable] = bool(env[variable])
        if name == "ours":
            del env["LD_PRELOAD"], env["RANKRUN_JOURNAL"], env["RANKRUN_HEARTBEAT"]
            del env["RANKRUN_AGENT"]
        # torchrun's own start-up leaves some variables behind.
        for variable in [v for v in env if re.match("OUT$|PWD$|_*KMP_|TORCHINDUCTOR_", v)]:
            del env[variable]
    return seen


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("--nproc_per_node 2 dump.py -- --help ${local_rank} $local_rank ${x} -- -m", {}),
        ("--rdzv-id=x --role tr --max-restarts 3 -- dump.py -- a", {"OMP_NUM_THREADS": 7}),
        ("--master_addr localhost --master_p 29611 --rdzv_id 7 -m dump", {"PET_NPROC_PER_NODE": 2}),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --log-dir /dev/null dump.py", {}),
        ("--stand --nproc-per 2 --virtual-local-rank dump.py", {"CUDA_VISIBLE_DEVICES": "5, 3"}),
        (f"--signals-to-handle SIGTERM,SIGUSR1 --no_python {PYTHON} dump.py", {}),
        ("--run-path dump.py a", {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}),
    ],
)
def test_ranks_see_the_same_arguments_and_variables(line, env):
    script(DUMP, "dump.py")
    assert Process(TORCHRUN, *shlex.split(line), env={**env, "OUT": "theirs"}).code == 0
    run(*shlex.split(line), env={**env, "OUT": "ours"})
    static = "--master" in line
    assert what_ranks_saw("ours", static) == what_ranks_saw("theirs", static) != []


def test_launch_is_torch_distributed_launch():
    line = ["--nproc_per_node=2", script(DUMP), "a"]
    theirs = Process(PYTHON, "-m", "torch.distributed.launch", *line, env={"OUT": "theirs"})
    assert theirs.code == 0
    run("launch", *line, env={"OUT": "ours"})
    assert what_ranks_saw("ours", False) == what_ranks_saw("theirs", False) != []


@pytest.mark.parametrize(
    "flags",
    [
        "--tee 3 --duplicate-stdout-filters a,,b --duplicate_stderr_filters err",
        "-r 0:1,2:3 -t 0:2,1:1 --log-line-prefix-template ${role_name}/${rank}/${other}:",
        "-t 0:3,1:1 --local-ranks-filter 0 --role tr",
    ],
)
def test_logs_have_the_same_layout_and_content(flags):
    job = script("os.write(1, b'out a,b %d\\nplain\\n' % RANK); os.write(2, b'err %d\\n' % RANK)")

    def logs(process, folder):
        assert process.code == 0
        (root,) = (WORK / folder).iterdir()
        assert re.fullmatch(r"id_\w{8}", root.name) and root.stat().st_mode & 0o777 == 0o700
        files = {
            str(path.relative_to(root)): path.is_file() and sorted(path.read_text().splitlines())
            for path in root.rglob("*")
            if path.name not in ("events.jsonl", "memory.jsonl")
        }
        errors = [line for line in process.err.splitlines() if re.search(r"err \d$", line)]
        return files, sorted(process.out.splitlines()), sorted(errors)

    line = ["--nproc-per-node=3", "--rdzv-id=id", "--master-port=29500", *flags.split()]
    theirs = logs(Process(TORCHRUN, *line, "--log-dir=theirs", job), "theirs")
    assert logs(start(*line, "--log-dir=ours", job), "ours") == theirs


def test_every_abbreviation_of_every_flag_means_what_it_does_to_torchrun():
    ask = """
        import json
        from torch.distributed.run import get_args_parser
        actions = get_args_parser()._option_string_actions
        spellings = [name for name in actions if name.startswith("--")]
        meanings = {}
        for prefix in {name[:end] for name in spellings for end in range(3, len(name) + 1)}:
            fits = [prefix] if prefix in actions else [s for s in spellings if s.startswith(prefix)]
            meanings[prefix] = fits[0].replace("_", "-") if len(fits) == 1 else None
        variables = [a.dest for a in actions.values() if type(a).__name__.endswith("env")]
        print(json.dumps([meanings, variables]))
    """
    asked = Process(PYTHON, script(ask))
    assert asked.code == 0
    meanings, variables = json.loads(asked.out)
    meanings["--nproc"] = "--nproc-per-node"
    assert len(meanings) > 400
    for prefix, meaning in meanings.items():
        # An error about the value, or about having one, names the flag that was understood.
        job = start(f"{prefix}=", "--dry-run", "--no-python", "true")
        understood = job.code == 0 or not re.search("ambiguous|unknown option", job.err)
        assert understood == bool(meaning), prefix
        assert not meaning or meaning in job.err + job.out, prefix
    for name in set(variables):
        job = start("--dry-run", script(""), env={f"PET_{name.upper()}": "1:1"})
        assert job.code in (0, 2) and f"PET_{name.upper()}" in job.err + job.out
