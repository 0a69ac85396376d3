"""Makes IPC objects through libc, as native libraries do."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.sem_open.restype = ctypes.c_void_p
IPC_CREAT = 0o1000


def shm(name, size=4096, flags=os.O_CREAT | os.O_EXCL):
    fd = libc.shm_open(os.fsencode(f"/{name}"), flags | os.O_RDWR, 0o600)
    assert fd >= 0, os.strerror(ctypes.get_errno())
    os.posix_fallocate(fd, 0, size)
    return fd


def closed_shm(name, flags=os.O_CREAT | os.O_EXCL):
    os.close(shm(name, flags=flags))


def closed_sem(name, flags=os.O_CREAT | os.O_EXCL):
    semaphore = libc.sem_open(f"/{name}".encode(), flags, 0o600, 1)
    assert semaphore, os.strerror(ctypes.get_errno())
    libc.sem_close(ctypes.c_void_p(semaphore))


def sysv_segment(key=0, size=4096):
    made = libc.shmget(key, ctypes.c_size_t(size), IPC_CREAT | 0o600)
    assert made >= 0
    return made


def sysv_semaphores(key=0):
    assert libc.semget(key, 1, IPC_CREAT | 0o600) >= 0


def one_of_each(prefix):
    import tempfile

    closed_shm(f"{prefix} odd\nname")
    closed_shm(f"{prefix}-maybe-new", os.O_CREAT)
    closed_sem(prefix)
    sysv_segment()
    sysv_semaphores()
    os.close(libc.mkstemp(ctypes.create_string_buffer(b"/dev/shm/nccl-XXXXXX")))
    os.close(os.open(f"/dev/shm/nccl-shm-recv-{prefix}", os.O_CREAT | os.O_RDWR, 0o600))
    open(tempfile.mkdtemp(prefix="pymp-") + "/listener", "w").close()
    libc.mkdtemp(ctypes.create_string_buffer(b"/tmp/torch-shm-dir-XXXXXX"))
