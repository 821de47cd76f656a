"""A stand-in for two GPUs. Import this before torch, and lazygraph takes its GPU path on them.

It has CUDA's checks of devices, its autocast rules and its waits, and runs the shipped kernels in emulation.
It cannot show races, capture, NCCL, a GPU's rounding or time. `pytest -p tests.emulation.stand_in --gpu`
runs tests on it.
"""

from tests.emulation.stand_in.library import library  # isort: skip, as it must load before torch does
from tests.emulation.stand_in import cuda, kernels, nccl, operators
from tests.emulation.stand_in.log import Operation, record

__all__ = ["Operation", "library", "record"]

operators.install()
cuda.install()
kernels.install()
nccl.install()
