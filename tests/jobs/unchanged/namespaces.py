"""The kernel refuses CLONE_THREAD, as it does a user namespace, to a process that has threads."""

import ctypes
import os

from asking import while_asked

CLONE_THREAD = 0x10000
for _ in while_asked():
    pass
if hasattr(os, "unshare"):
    os.unshare(CLONE_THREAD)
print(ctypes.CDLL("libc.so.6").unshare(CLONE_THREAD))
