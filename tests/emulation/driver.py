"""The GPU engine on a stand-in for the driver, which driver.cpp describes."""

import ctypes
from contextlib import contextmanager
from functools import cache

import torch

from lazygraph import _cuda
from lazygraph.engine.cuda import CudaEngine
from tests import native

NOT_LAUNCHES = ("memset", "upload", "download", "wait", "pin")


class Resident(torch.Tensor):
    """To the emulated engine, this is on the device already."""

    is_cpu = False


def resident(structures):
    return structures._map_tensors(lambda tensor: tensor.as_subclass(Resident))


@cache
def library_path():
    return str(native.build("emulated_driver"))


@cache
def library():
    loaded = ctypes.CDLL(library_path())
    loaded.take_calls.restype = ctypes.c_char_p
    return loaded


def engine(wrong_kernel=""):
    return CudaEngine(_cuda.Gpu(library_path(), 0, b"\x7fELF" + wrong_kernel.encode()))


def take_calls():
    """What this thread has asked of the driver since the last time: kernels by name, and NOT_LAUNCHES."""
    return library().take_calls().decode().split()


@contextmanager
def capture():
    """Work in this block does not run until `library().replay()`."""
    library().begin_capture()
    try:
        yield
    finally:
        is_whole = library().end_capture()
    assert is_whole, "a call that a CUDA graph cannot hold ended the capture"
