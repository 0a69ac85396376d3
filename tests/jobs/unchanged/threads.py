import _thread
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from asking import while_asked


def pairs(depth):
    return sum(pairs(depth - 1) for _ in [0]) if depth else 1


sys.setswitchinterval(0.002)
seen = set()
with ThreadPoolExecutor(1, "helper") as pool:
    for _ in while_asked():
        depth = pool.submit(pairs, 300).result() + pairs(300)
        names = tuple(thread.name for thread in threading.enumerate())
        seen.add(
            (depth, names, _thread._count(), len(sys._current_frames()), sys.getswitchinterval())
        )
print(seen)
