"""--config, and the templates that are not Slurm's."""

import json
import os
import re

import jsonschema
import pytest
import yaml
from gpus import simulated_gpus
from harness import BUILD, ROOT, WORK, Process, lines_of, run, script
from network import make_nodes

CONFIGS = ROOT / "configs"
SHOW = "import json; mark('seen', json.dumps({**os.environ, 'argv': sys.argv[1:]}))"
JOB = """\
script: train.py
args: [--lr, 010, "two words", 1:4, no, é]
env: {GREETING: $HOME, EMPTY: ""}
nnodes: 1:4
rdzv-backend: c10d
rdzv-conf: {last_call_timeout: 0}
nproc-per-node: 2
max-rss: {0: 2G, default: 1G}
no-retry-codes: [2, 64-78]
no-journal: true
"""


def write(text, name="job.yaml"):
    script(SHOW, "train.py")
    (WORK / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return f"--config={name}"


def test_a_file_gives_flags_arguments_and_variables_as_written():
    run(write(JOB), env={"GREETING": "inherited"})
    for seen in map(json.loads, lines_of("seen")):
        assert seen["argv"] == ["--lr", "010", "two words", "1:4", "no", "é"]
        assert (seen["GREETING"], seen["EMPTY"], seen["WORLD_SIZE"]) == ("$HOME", "", "2")
        assert "LD_PRELOAD" not in seen
    assert len(lines_of("seen")) == 2


def test_anchors_merge_and_a_path_may_start_at_home():
    job = script("mark('seen', os.environ['A'] + os.environ['B'] + os.environ['WORLD_SIZE'])")
    text = f"""x-base: &base {{nproc-per-node: 3, log-dir: ~/logs}}
x-env: &env {{A: a, B: b}}
<<: *base
nproc_per_node: 1
env: {{<<: [*env], B: c}}
script: ~/{job.name}"""
    os.mkdir("elsewhere")
    os.chmod("elsewhere", 0o777)
    write(text)
    run(f"--config={WORK}/job.yaml", cwd="elsewhere")
    assert (WORK / "logs").is_dir() and lines_of("elsewhere/seen") == ["ac1"]


def test_the_command_line_and_then_the_environment_win():
    config = write("script: train.py\nargs: [a]\nrole: file\nmax-restarts: 1\nnproc-per-node: 3\n")
    run(
        config,
        "--role=flag",
        "train.py",
        "b",
        env={"PET_ROLE": "variable", "PET_NPROC_PER_NODE": 1},
    )
    (seen,) = map(json.loads, lines_of("seen"))
    assert (seen["ROLE_NAME"], seen["TORCHELASTIC_MAX_RESTARTS"], seen["argv"]) == (
        "flag",
        "1",
        ["b"],
    )


def test_files_as_people_save_them_read_like_clean_ones():
    clean = run(write(JOB), "--dry-run=yaml").out
    assert "nnodes: 1:4\n" in clean
    for variant in (
        JOB.encode("utf-8-sig"),
        JOB.replace("\n", "\r\n").encode("utf-16"),
        JOB.encode("utf-16-be"),
        JOB.replace("\n", "\r"),
        JOB.replace("\n", "  # caf\xe9\n").encode().replace(b"caf\xc3\xa9", b"caf\xe9"),
        "---\n" + JOB.replace("nproc-per-node", "NProc_Per_Node") + "...\n\n",
        *(JOB.replace("true", yes) for yes in ("Yes", "ON", "1", "'True'")),
        clean,
    ):
        assert run(write(variant), "--dry-run=yaml").out == clean


def test_any_command_line_can_be_printed_as_a_file_that_loads_again():
    words = [
        "",
        "~",
        "null",
        "a: b",
        "- x",
        "#",
        "'\"\\",
        "line\nbreak",
        "[1]",
        "*a",
        " ",
        "\t",
        "-",
        "😀",
        "\x85\u2028\x7f",
    ]
    write("")
    flags = [
        "--keep-shm=a*",
        "--keep-shm=b,,c",
        "--log-line-prefix-template=[${rank}]: ",
        "--role=",
    ]
    printed = run("--dry-run=yaml", *flags, "train.py", *words).out
    run(write(printed))
    assert json.loads(lines_of("seen")[0])["argv"] == words
    assert run(write(printed), "--dry-run=yaml").out == printed


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    "text, expected",
    [
        (
            "tee: 3\nmax_restart: 2",
            "job.yaml:2: there is no key 'max_restart'; did you mean max-restarts?",
        ),
        ("max-rss: 1G\n\nmax_rss: 2G", "job.yaml:3: 'max-rss' is already set in line 1"),
        ("env:\n  A: 1\n  A: 2", "job.yaml:3: 'A' is already set in line 2"),
        ("\nmax-rss: 40", "job.yaml:2: max-rss: "),
        ("nnodes: [1, 4]", "job.yaml:1: nnodes takes one value"),
        ("isolate: maybe", "job.yaml:1: isolate: 'maybe' is neither on nor off"),
        ("role:", "job.yaml:1: role lacks a value"),
        ("script: train.py\nargs: --lr 3", "job.yaml:2: args takes a list"),
        ('env:\n  A: "x\n  B: y\nmax-rss: 1G\n', "job.yaml:2: this quote is never closed"),
        ('env:\n  A: "x\n  B: y\n'.encode("utf-16"), "job.yaml:2: this quote is never closed"),
        ("role: 'x\r\n".encode("utf-16-be"), "job.yaml:1: this quote is never closed"),
        ("tee: 3\nmax-rss:\xa01G", "line 2 has a no-break space"),
        ("tee: 3\nmax-rss:\xa01G\nrole: a".encode("utf-16"), "line 2 has a no-break space"),
        ("env:\n\xa0\xa0A: 1", "line 2 has a no-break space"),
        ("max-rss: 1\xa0G", "job.yaml:1: max-rss: '1<no-break space>G'"),
        ("role: 'x", "job.yaml:1: this quote is never closed"),
        ("script: a\nargs:\n  - ! x", "job.yaml:3: a leading ! starts a YAML tag"),
        ("args: [http://a/b?c=1]", "job.yaml:1: unknown token; put a value with ?"),
        ("<<: [word]", "job.yaml:1: << takes maps"),
        ("env: [A=1]", "job.yaml:1: env takes a map"),
        ("env:\n\tA: 1", "job.yaml:2: YAML cannot be indented with tabs"),
        ("role: a\nargs: [b", "job.yaml:2: "),
        ("role: a\n---\nrole: b", "job.yaml:3: a second document"),
        ("novelty: 1\nversion: 2", "job.yaml:2: this rankrun reads version 1"),
        ("use-env: true", "job.yaml:1: use-env belongs to `rankrun launch`"),
        ("# nothing", "job.yaml is empty"),
        (",", "job.yaml"),
        pytest.param("args: " + "[" * 100000, "job.yaml:1: ", id="deep"),
        pytest.param(BOMB, "aliases expanded", id="aliases"),
        pytest.param("#" * 2000000, "over the 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, expected):
    assert expected in run(write(text), "train.py", expect=2).err
    assert not lines_of("seen")


def test_the_schema_is_current_and_takes_the_job_templates():
    schema = (CONFIGS / "job.schema.json").read_text()
    assert run("--print-schema").out == schema
    for name in ("workstation.yaml", "leaky.yaml"):
        text = (CONFIGS / name).read_text()
        jsonschema.validate(yaml.safe_load(text), json.loads(schema))
        run(write(text))
    assert lines_of("seen")
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"max-restart": 1}, json.loads(schema))


def run_pod(node, pod, variables):
    """Runs a pod's command with its environment, as the kubelet would."""
    (container,) = pod["spec"]["containers"]
    variables |= {one["name"]: one["value"] for one in container["env"] if "value" in one}
    command = [
        re.sub(r"\$\((\w+)\)", lambda name: str(variables[name[1]]), word)
        for word in container["command"]
    ]
    return node.process(
        "/usr/bin/env",
        *command,
        env={"PATH": BUILD, **simulated_gpus("gpu 1000 0", "gpu 1000 1"), **variables},
    )


def expect_four_ranks(pods):
    assert [pod.code for pod in pods] == [0, 0]
    seen = [json.loads(line) for line in lines_of("seen")]
    assert sorted(one["RANK"] for one in seen) == ["0", "1", "2", "3"]
    assert {one["TORCHELASTIC_MAX_RESTARTS"] for one in seen} == {"5"}


def test_the_indexed_job_runs():
    write("")
    _, job = yaml.safe_load_all((CONFIGS / "indexed-job.yaml").read_text())
    nodes = make_nodes("train-0", "train-1", hosts="10.7.0.1 train-0.train")
    assert job["spec"]["completions"] == len(nodes)
    pod = job["spec"]["template"]
    expect_four_ranks(
        [run_pod(node, pod, {"JOB_COMPLETION_INDEX": n}) for n, node in enumerate(nodes)]
    )


def test_the_pytorchjob_runs():
    write("")
    job = yaml.safe_load((CONFIGS / "pytorchjob.yaml").read_text())["spec"]
    nodes = make_nodes("train-master-0", "train-worker-0", hosts="10.7.0.1 train-master-0")
    operators = {
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": job["nprocPerNode"],
        "PET_MASTER_ADDR": "train-master-0",
        "PET_MASTER_PORT": 23456,
        "WORLD_SIZE": 2,
    }
    replicas = zip(nodes, job["pytorchReplicaSpecs"].values(), strict=True)
    expect_four_ranks(
        [
            run_pod(node, replica["template"], {**operators, "PET_NODE_RANK": n, "RANK": n})
            for n, (node, replica) in enumerate(replicas)
        ]
    )


def test_the_dockerfiles_entry_point_runs_as_pid_1():
    write("")
    text = (CONFIGS / "Dockerfile").read_text()
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.M)[1])
    variables = dict(re.findall(r"^ENV (\w+)=(.*)", text, re.M))
    container = ["/usr/bin/unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    assert Process(*container, *entry, "train.py", env={"PATH": BUILD, **variables}).code == 0
    assert len(lines_of("seen")) == 1


def test_arguments_alone_do_not_replace_the_files_script():
    err = run(write("script: train.py"), "--", "--lr", "3", expect=2).err
    assert "'--lr' would replace the job file's script" in err
