"""NCCL for the stand-in: gloo on copies, with the two habits of NCCL that a job can trip over.

It takes only tensors on the rank's current GPU, and it waits for ever for a rank that has gone.
"""

import threading

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.emulation.stand_in.kernels import check_devices

NAME = "stand_in"


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def allreduce(self, tensors, options=None):
        arguments = [] if options is None else [options]
        return self.run(lambda copies: self.gloo.allreduce(copies, *arguments), tensors, tensors)

    def broadcast(self, tensors, options):
        return self.run(lambda copies: self.gloo.broadcast(copies, options), tensors, tensors)

    def allgather(self, outputs, inputs, options=None):
        return self.run(lambda copies: self.gloo.allgather([copies], [inputs[0].cpu()]), outputs[0], outputs)

    def run(self, collective, written, result):
        check_devices(written, torch.device("cuda", torch.cuda.current_device()), "NCCL")
        copies = [tensor.detach().cpu() for tensor in written]
        try:
            collective(copies).wait()
        except RuntimeError:
            threading.Event().wait()
        for tensor, copy in zip(written, copies, strict=True):
            tensor.detach().copy_(copy)
        done = torch.futures.Future()
        done.set_result(result)
        return _create_work_from_future(done)


def install():
    dist.Backend.register_backend(NAME, Group, devices=["cuda"])
    start_group = dist.init_process_group

    def init_process_group(backend=None, *arguments, **options):
        return start_group(NAME if backend == "nccl" else backend, *arguments, **options)

    dist.init_process_group = init_process_group
    # DistributedDataParallel would time its steps with CUDA's events.
    dist.Logger.set_runtime_stats_and_log = lambda logger: None
