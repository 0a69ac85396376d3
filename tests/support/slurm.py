"""A real Slurm of three nodes, each with two pretend GPUs, inside the test's sandbox."""

import os
import socket
import subprocess

import pytest
from harness import ENVIRONMENT, RANKRUN, WORK, Process, until
from network import CLONE_NEWUTS, SWITCH, make_nodes
from sandbox import libc, mount

HOME = WORK / "slurm"
VARIABLES = {
    "SLURM_CONF": str(HOME / "slurm.conf"),
    "PATH": f"{RANKRUN.parent}:/usr/bin:/bin",
    "GLOO_SOCKET_IFNAME": "eth0",
}
AS_ROOT = {"user": None, "group": None, "extra_groups": None}
SETTINGS = f"""
ClusterName=lab SlurmctldHost=ctl SlurmUser=root MailProg=/bin/true
AuthInfo=socket={HOME}/munge.sock StateSaveLocation={HOME}/state SlurmdSpoolDir={HOME}/%n
SlurmctldPidFile={HOME}/ctl.pid SlurmdPidFile={HOME}/%n.pid
TaskPlugin=task/none JobAcctGatherType=jobacct_gather/none ReturnToService=2
SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory DefMemPerCPU=256 GresTypes=gpu
SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1
"""
NODES = """
NodeName=node[1-3] CPUs=16 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def slurm(*command, env=None, **options):
    """Starts one of Slurm's commands, or rankrun, as the ordinary user."""
    return Process("/usr/bin/env", *command, env={**VARIABLES, **(env or {})}, **options)


def ask(*command):
    done = subprocess.run(command, env={**ENVIRONMENT, **VARIABLES}, capture_output=True, text=True)
    return done.stdout.strip()


def start_slurm(tracking="linuxproc", extra=""):
    if os.getuid() != 0:
        pytest.skip("slurmd needs root")
    assert libc.unshare(CLONE_NEWUTS) == 0
    socket.sethostname("ctl")
    names = [f"node{number}" for number in (1, 2, 3)]
    hosts = "".join(f"10.7.0.{number} node{number}\n" for number in (1, 2, 3))
    nodes = make_nodes(*names, hosts=f"{hosts}{SWITCH} ctl")
    # slurmd always loads a cgroup plugin. It must find nothing of this machine's.
    mount("tmpfs", "/sys/fs/cgroup", "tmpfs", flags=1)
    for folder in ("state", *names):
        (HOME / folder).mkdir(parents=True)
    settings = [*SETTINGS.split(), f"ProctrackType=proctrack/{tracking}", "KillWait=6", extra]
    (HOME / "slurm.conf").write_text("\n".join(settings) + NODES)
    can_disable = int(ask("/usr/sbin/slurmd", "-V").split()[1].split(".")[0]) >= 24
    (HOME / "cgroup.conf").write_text(
        f"CgroupPlugin={'disabled' if can_disable else 'cgroup/v1'}\n"
    )
    (HOME / "gres.conf").write_text(f"Name=gpu File={HOME}/gpu[0-1]\n")
    for gpu in ("gpu0", "gpu1"):
        os.mknod(HOME / gpu, 0o20666, os.makedev(1, 3))
    (HOME / "munge.key").write_bytes(os.urandom(128))
    (HOME / "munge.key").chmod(0o600)

    files = [f"--{kind}-file={HOME}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    quiet = {"stderr": open(HOME / "daemons.log", "a"), "env": VARIABLES, **AS_ROOT}
    Process(
        "/usr/sbin/munged",
        "--foreground",
        "--force",
        f"--socket={HOME}/munge.sock",
        *files,
        **quiet,
    )
    until((HOME / "munge.sock").exists, "munged")
    Process("/usr/sbin/slurmctld", "-D", "-c", "-i", **quiet)
    until(lambda: (HOME / "state/clustername").exists(), "slurmctld")
    for node in nodes:
        Process("/usr/sbin/slurmd", "-D", "-N", node.name, preexec_fn=node.enter, **quiet)
    until(lambda: ask("sinfo", "-hN", "-o", "%t").split() == ["idle"] * 3, "Slurm's nodes")


def submit(*arguments, body=None):
    """Returns the job's id. Its output goes to batch.stdout."""
    if body is not None:
        (WORK / "batch.sh").write_text(f"#!/bin/bash\n{body}\n")
        arguments = (*arguments, WORK / "batch.sh")
    sbatch = slurm("sbatch", "--parsable", "--output=batch.stdout", *arguments)
    assert sbatch.code == 0
    return sbatch.out.strip()


def job_field(job, name):
    words = ask("scontrol", "-o", "show", "job", job).split()
    return dict(word.split("=", 1) for word in words if "=" in word)[name]


def await_end(job):
    until(lambda: job_field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"), "its end")
    return job_field(job, "JobState"), job_field(job, "ExitCode")
