"""A job that finishes, but leaves a process and a shared-memory segment behind. Try both:

torchrun leaves_a_process.py    # the helper runs on, and the segment stays in /dev/shm
rankrun leaves_a_process.py     # both are gone, and the helper is named
"""

import subprocess
import sys

# Stands for a TensorBoard, a data server or an uploader. With CUDA it would hold GPU memory too.
HELPER = """
import time
from multiprocessing.shared_memory import SharedMemory

cache = SharedMemory(create=True, size=1 << 20)
print(cache.name, flush=True)
time.sleep(600)
"""


def main() -> None:
    helper = subprocess.Popen(
        [sys.executable, "-c", HELPER], stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    assert helper.stdout is not None
    segment = helper.stdout.readline().strip()
    print(f"training is done; afterwards try: ps -p {helper.pid}; ls /dev/shm/{segment}")


if __name__ == "__main__":
    main()
