"""A rank with a peer and a loader, under a profiler, among tensors that are delicate to look at."""

import cProfile
import os
import pstats
import subprocess
import sys
import warnings

import torch
import torch.distributed as dist
from asking import while_asked

rank = len(sys.argv) - 1
peer = None if rank else subprocess.Popen([sys.executable, __file__, "peer"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
store, dispatched = f"file://{os.getcwd()}/store.{os.getppid() if rank else os.getpid()}", []


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, *_, **__):
        dispatched.append(function)


if rank:
    dist.init_process_group("gloo", store, rank=1, world_size=2)
    goes_on = torch.ones(1)
    while goes_on:
        dist.broadcast(goes_on, 0)
    os._exit(0)

warnings.simplefilter("always")
print(list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")))
warnings.simplefilter("ignore")
wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, [9], dispatch_sizes_strides_policy="sizes")
flat = torch.ones(8, requires_grad=True)
view, views = flat[:4], flat.split(4)
node = view.grad_fn
with cProfile.Profile() as profile:
    dist.init_process_group("gloo", store, rank=0, world_size=2)
    flat.sum().backward()
    with torch.no_grad():
        flat += 1
    for _ in while_asked():
        dist.broadcast(torch.ones(1), 0)
dist.broadcast(torch.zeros(1), 0)
print(peer.wait(), dispatched, view.grad_fn._sequence_nr() - node._sequence_nr())
files = {file for file, _, _ in pstats.Stats(profile).stats}
print(sorted(file for file in files if not file.startswith((sys.prefix, "<frozen"))))
dist.destroy_process_group()
