"""The functions of `torch.cuda` that a CPU build lacks."""

import itertools
import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.emulation.stand_in import log
from tests.emulation.stand_in.library import library

PROPERTIES = SimpleNamespace(
    name="stand-in", major=9, minor=0, total_memory=8 * 2**30, multi_processor_count=132
)
# Seeds have no effect, as the stand-in draws from the CPU's generator.
WITHOUT_EFFECT = (
    "_lazy_call _lazy_init _sleep empty_cache init manual_seed manual_seed_all seed_all set_rng_state"
)
FIRST_PROCESS = os.getpid()


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 2:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return library.get_device() if index is None else index


class Stream(torch.Stream):
    ids = itertools.count(1)

    def __new__(cls, device=None, priority=0, stream_id=None):
        stream_id = next(cls.ids) if stream_id is None else stream_id
        kind = torch._C._autograd.DeviceType.CUDA.value
        return super().__new__(cls, stream_id=stream_id, device_index=index_of(device), device_type=kind)

    @property
    def cuda_stream(self):
        return self.stream_id

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        log.note("stream::synchronize", waits=True)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        assert not enable_timing, "the stand-in gives no timing"

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        log.note("event::synchronize", waits=True)


class UsingDevice:
    """Torch checks arguments against this class, so it cannot be a function."""

    def __init__(self, device):
        self.idx = index_of(device)

    def __enter__(self):
        self.before = library.get_device()
        library.set_device(self.idx)

    def __exit__(self, *_):
        library.set_device(self.before)


@contextmanager
def using_stream(stream):
    index = stream.device_index
    before = library.get_stream(index)
    library.set_stream(index, stream.stream_id)
    try:
        with UsingDevice(index):
            yield
    finally:
        library.set_stream(index, before)


def set_memory_fraction(fraction, device=None):
    library.set_limit(index_of(device), int(fraction * PROPERTIES.total_memory))


def allocated_bytes(device=None):
    return library.allocated_bytes(index_of(device))


def restore_storage(storage, location):
    """For `torch.load`, whose own way needs CUDA's allocator."""
    if not location.startswith("cuda"):
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()


def install():
    torch.serialization.register_package(0, lambda storage: None, restore_storage)
    # Each name gets a function of its own, as torch's compiler looks them up by identity.
    functions = {name: lambda *_, **__: None for name in WITHOUT_EFFECT.split()}
    functions |= {
        "is_available": lambda: True,
        "is_initialized": lambda: os.getpid() == FIRST_PROCESS,
        "_is_in_bad_fork": lambda: os.getpid() != FIRST_PROCESS,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        # Devices
        "device": UsingDevice,
        "device_count": lambda: 2,
        "current_device": lambda: library.get_device(),
        "set_device": lambda device: library.set_device(index_of(device)),
        "get_device_properties": lambda device=None: PROPERTIES,
        "get_device_name": lambda device=None: PROPERTIES.name,
        "get_device_capability": lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        # Streams
        "Event": Event,
        "Stream": Stream,
        "stream": using_stream,
        "current_stream": lambda device=None: Stream(device, stream_id=library.get_stream(index_of(device))),
        "synchronize": lambda device=None: log.note("device::synchronize", waits=True),
        "set_sync_debug_mode": lambda mode: library.forbid_waits(mode == "error"),
        # Memory, of which none is cached
        "memory_allocated": allocated_bytes,
        "memory_reserved": lambda device=None: allocated_bytes(device),
        "max_memory_allocated": lambda device=None: library.peak_bytes(index_of(device)),
        "reset_peak_memory_stats": lambda device=None: library.reset_peak(index_of(device)),
        "mem_get_info": lambda device=None: (
            PROPERTIES.total_memory - allocated_bytes(device),
            PROPERTIES.total_memory,
        ),
        "set_per_process_memory_fraction": set_memory_fraction,
        "get_per_process_memory_fraction": lambda device=None: min(
            library.get_limit(index_of(device)) / PROPERTIES.total_memory, 1.0
        ),
    }
    vars(torch.cuda).update(functions)
