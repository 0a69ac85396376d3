"""Makes every call that this PyTorch has on a store, and prints the results.

With "own" it uses PyTorch's server, so that the two outputs can be compared.
"""

import os
import sys
import threading
from datetime import timedelta

from torch.distributed import TCPStore

own = sys.argv[1] == "own"
port = 0 if own else int(os.environ["MASTER_PORT"])
store = TCPStore("127.0.0.1", port, 1, own, timedelta(seconds=60))
other = TCPStore("127.0.0.1", store.port, 1, False, timedelta(seconds=60))


def call(name, *arguments):
    if not hasattr(store, name):
        return
    try:
        result = getattr(store, name)(*arguments)
    except Exception as error:
        result = type(error).__name__
    print(name, repr(sorted(result) if name == "list_keys" else result)[:200])


def meanwhile(name, *arguments):
    if hasattr(other, name):
        threading.Timer(0.1, getattr(other, name), arguments).start()


call("set", "a", "1")
call("get", "a")
call("add", "a", 41)
call("add", "new", -3)
call("set", "large", "x" * (8 << 20))
call("get", "large")
call("set", "empty", "")
call("get", "empty")
for key, expected in [("a", "42"), ("a", "stale"), ("absent", "x"), ("fresh", "")]:
    call("compare_set", key, expected, "swapped")
call("append", "a", "+")
call("append", "appended", "+")
call("multi_set", ["m1", "m2"], ["x", "y"])
call("multi_get", ["m2", "a", "m1"])
call("check", ["a", "absent"])
call("check", ["a", "new"])
call("wait", ["absent"], timedelta(milliseconds=50))
meanwhile("set", "late", "here")
call("get", "late")
call("delete_key", "a")
call("delete_key", "a")
call("queue_push", "q", "first")
call("queue_push", "q", "second")
call("queue_len", "q")
call("queue_pop", "q")
call("queue_pop", "q")
call("queue_pop", "q", False)
meanwhile("queue_push", "q", "third")
call("queue_pop", "q")
meanwhile("barrier", "gate", 2)
call("barrier", "gate", 2)
call("num_keys")
call("list_keys")
