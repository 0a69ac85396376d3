"""How long `rankrun explain` takes for 1 GB of each kind of log, and its memory. Usage: RANKRUN"""

import os
import subprocess
import sys
import tempfile
import time

LINES = {
    "long lines": "2025-11-18 20:07:53,825 - INFO - Step: {0} | Loss: 7.07 | Tokens: 43738\n",
    "short lines": "step {0} loss 0.51\n",
    "labelled lines": " 3: [default1]:[rank25]: step {0} loss 0.5 lr 3e-4\n",
    "progress bars": "\r\x1b[32m 2%|#   | {0}/33687 [36:10<24:45:22,  2.71s/it]\x1b[0m",
    "only tracebacks": 'Traceback (most recent call last):\n  File "t.py", line 3, in f\n'
    "    g()\nOSError: bad sample {0}\nstep 5 loss 3\n",
}


def main(rankrun: str) -> None:
    for kind, line in LINES.items():
        piece = "".join(map(line.format, range(10_000))).encode()
        with tempfile.NamedTemporaryFile() as log:
            log.writelines([piece] * (10**9 // len(piece)))
            log.flush()
            os.fsync(log.fileno())
            began = time.perf_counter()
            command = ["/usr/bin/time", "--format=%M", rankrun, "explain", log.name]
            kib = int(subprocess.run(command, capture_output=True, check=True).stderr)
            print(f"{kind:16}{time.perf_counter() - began:5.1f} s{kib / 1024:6.1f} MiB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
