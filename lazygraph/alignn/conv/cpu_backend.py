"""The functions of `gating.py` in C++, for float32 on the CPU. Any number of threads gives the same bits."""

from collections.abc import Callable

import torch

from lazygraph import _cpu
from lazygraph.engine.dispatch import simd_level

NAME, IS_CHUNKED = "C++", True
# A row must be whole vectors. This is kWidthStep in gates.hpp.
WIDTH_STEP = 8


def _on_threads(function: Callable[..., None]) -> Callable[..., None]:
    return lambda *arguments: function(*arguments, simd_level(), torch.get_num_threads())


gate_forward, gate_backward = _on_threads(_cpu.gate_forward), _on_threads(_cpu.gate_backward)
update_forward, update_backward = _on_threads(_cpu.update_forward), _on_threads(_cpu.update_backward)
