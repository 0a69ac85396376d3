import gc
import logging  # noqa: F401 (for its handlers of forks)
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings

from asking import while_asked


def settings():
    return repr((sys.getswitchinterval(), gc.get_threshold(), gc.isenabled()))


if __name__ == "__main__":
    warnings.simplefilter("always")
    os.register_at_fork(after_in_parent=lambda: sum(one for one in range(9)))
    own, statuses = settings(), set()
    for _ in while_asked():
        statuses.add(os.waitpid(os.fork() or os._exit(settings() != own), 0)[1])
    print(statuses, subprocess.call(["true"], preexec_fn=os.setsid))
    warnings.simplefilter("ignore")
    forker = threading.Thread(target=lambda: print(os.waitpid(os.fork() or sys.exit(1), 0)[1]))
    sys.stdout.flush()
    forker.start()
    forker.join()
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=sys.exit, args=[4])
        child.start()
        child.join()
        print(method, child.exitcode)
