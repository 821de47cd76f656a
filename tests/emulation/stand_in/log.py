"""The log of what the stand-in is asked to do: torch's operators, launches, transfers and waits."""

import ctypes
import sys
import threading
import traceback
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.emulation.stand_in.library import library


class Operation(NamedTuple):
    name: str  # "aten::mm", "triton::write_triplets", "driver::count_edges", "driver::upload" and the like
    bytes: int  # that it reads and writes on the device; for a Triton kernel, those of all its tensors
    waits_at: str | None  # the module and line that made the host wait for it
    thread: str
    allows_tf32: bool


recordings = []  # For each open `record`, its list and whether it skips arithmetic.


@contextmanager
def record(skip_arithmetic=False):
    """Yield the list of the operations of all threads, which grows until the block ends.

    `skip_arithmetic` is for counting large steps. No Triton kernel then runs, nor an operator on a large
    tensor of floats. Their results have the right shapes but no values, so build the graphs before.
    """
    operations = []
    recordings.append((operations, skip_arithmetic))
    library.set_observer(observe_operator)
    library.skip_arithmetic(skip_arithmetic)
    try:
        yield operations
    finally:
        recordings.pop()
        library.skip_arithmetic(skips_arithmetic())
        library.set_observer(observe_operator if recordings else None)


def skips_arithmetic():
    return bool(recordings) and recordings[-1][1]


def note(name, bytes=0, waits=False):
    if not recordings:
        return
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    operation = Operation(
        name, bytes, caller() if waits else None, threading.current_thread().name, allows_tf32
    )
    for operations, _ in recordings:
        operations.append(operation)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_bool)
def observe_operator(name, bytes, waits):
    note(name.decode(), bytes, waits)


def caller():
    """Return the innermost place on the stack that is neither torch's nor the stand-in's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(("torch.", f"{__package__}.")):
            return f"{module}:{line}"
    return "autograd"
