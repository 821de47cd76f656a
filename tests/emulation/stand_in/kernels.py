"""Runs the project's own kernels on the stand-in: CUDA's on the emulated driver, Triton's interpreted.

Both take addresses, and to the stand-in the host's would do. So their tensors are checked here.
"""

import os
import threading

import torch

from lazygraph import _cuda
from lazygraph.engine.cuda import DRIVER
from tests.emulation import driver
from tests.emulation.stand_in import log
from tests.emulation.stand_in.library import FOLDER


def check_devices(tensors, device, launcher):
    for tensor in tensors:
        if tensor.device != device:
            raise RuntimeError(f"{launcher} on {device} was given a tensor on {tensor.device}")


class Gpu:
    """The launch layer's `Gpu` for one of the two devices. The emulated driver has only one."""

    def __init__(self, launch_layer, ordinal):
        self.launch_layer, self.device = launch_layer, torch.device("cuda", ordinal)

    def start(self, stream, rule, pair_cutoffs, sources):
        check_devices([] if pair_cutoffs is None else [pair_cutoffs], self.device, "CUDA")
        check_devices([source for source in sources if not source.is_cpu], self.device, "CUDA")
        self.check_stream(stream)
        return Steps(self.launch_layer.start(stream, rule, pair_cutoffs, sources), self.device)

    def find_classes(self, reduction, stream):
        self.reduce("find_classes", reduction, stream)

    def write_classes(self, reduction, stream):
        self.reduce("write_classes", reduction, stream)

    def reduce(self, step, reduction, stream):
        records = reduction, reduction.atoms, reduction.edges, reduction.triplets
        tensors = [value for record in records for value in vars(record).values() if torch.is_tensor(value)]
        check_devices(tensors, self.device, "CUDA")
        self.check_stream(stream)
        getattr(self.launch_layer, step)(reduction, stream)
        for name in driver.take_calls():
            log.note(f"driver::{name}")

    def check_stream(self, stream):
        if stream != torch.cuda.current_stream(self.device).cuda_stream:
            raise RuntimeError(f"CUDA was given a stream that is not the current one of {self.device}")
        driver.take_calls()


class Steps:
    def __init__(self, steps, device):
        self.steps, self.device, self.bytes = steps, device, steps.bytes

    def count(self, memory, counts, *options):
        return self.call("count", [memory, *counts.values()], memory, counts, *options)

    def copy(self, sources, copies):
        return self.call("copy", copies, sources, copies)

    def wait(self):
        return self.call("wait", [])

    def fill(self, tensors, *options):
        return self.call("fill", tensors.values(), tensors, *options)

    def call(self, step, written, *arguments):
        check_devices(written, self.device, "CUDA")
        result = getattr(self.steps, step)(*arguments)
        for name in driver.take_calls():
            log.note(f"driver::{name}", waits=name == "wait")
        return result


def install():
    # NVRTC really compiles, though the emulated driver runs the host's build of the same sources.
    os.environ["XDG_CACHE_HOME"] = str(FOLDER / "cache")
    load_kernels = _cuda.Gpu

    def open_gpu(library, ordinal, cubin):
        if library == DRIVER and ordinal < torch.cuda.device_count():
            return Gpu(load_kernels(driver.library_path(), 0, cubin), ordinal)
        return load_kernels(library, ordinal, cubin)

    _cuda.Gpu = open_gpu
    install_triton()


def install_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__
    lock = threading.Lock()  # The interpreter keeps its state in globals.

    def launch(executor, *arguments, **options):
        tensors = [value for value in (*arguments, *options.values()) if isinstance(value, torch.Tensor)]
        check_devices(tensors, torch.device("cuda", torch.cuda.current_device()), "Triton")
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
        log.note(f"triton::{executor.fn.__name__}", sum(sizes.values()))
        if not log.skips_arithmetic():
            with lock:
                interpret(executor, *arguments, **options)

    GridExecutor.__call__ = launch
    # It would copy each tensor to the host and back.
    GridExecutor._init_args_hst = lambda executor, arguments, options: (arguments, options)
    GridExecutor._restore_args_dev = lambda *_: None
