"""Runs a launcher once for each of several nodes. Usage: NODES LAUNCHER ARGUMENT...

Each has a host name of its own, and they meet on loopback. Only the first rankrun is heard, and
every torchrun, as in a Slurm job's log.
"""

import functools
import os
import socket
import subprocess
import sys


def _become(node: int) -> None:
    os.unshare(os.CLONE_NEWUTS)
    socket.sethostname(f"127.0.0.{node + 1}")
    if "SIMGPU" in os.environ:
        os.environ["SIMGPU"] += f"/{node}"
        os.mkdir(os.environ["SIMGPU"])


def main(nodes: int, launcher: str, *arguments: str) -> int:
    launchers = [
        subprocess.Popen(
            [launcher, f"--nnodes={nodes}", f"--node-rank={node}", *arguments],
            stderr=subprocess.DEVNULL if node and launcher.endswith("rankrun") else None,
            preexec_fn=functools.partial(_become, node),  # noqa: PLW1509
        )
        for node in range(nodes)
    ]
    return max(one.wait() for one in launchers)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), *sys.argv[2:]))
