"""Chooses a layer's back end: C++ on a CPU, Triton on a GPU where it passes a self-check, or else torch."""

import importlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.alignn.conv.autograd import Operator, Saved
from lazygraph.alignn.conv.gating import TORCH, Backend, Edges
from lazygraph.alignn.conv.operators import LINEARS, NORMS, ConvOperator, DenseOperator
from lazygraph.common.tf32 import tf32_products
from lazygraph.common.torch_versions import autocast_dtype, is_addressable
from lazygraph.engine.dispatch import simd_level
from lazygraph.engine.selfcheck import describe_triton_failure, raise_if_out_of_memory
from lazygraph.errors import LazygraphError

# The self-check's tolerance, relative to a tensor's largest value. Half precision gets rounding steps.
_FLOAT32_TOLERANCE, _ROUNDING_STEPS = 1e-4, 2
# The size of the self-check's graph.
_NUM_NODES, _NUM_EDGES = 5, 11
# In C++ a row must be whole vectors. This is kWidthStep in gates.hpp.
_CPP_WIDTH_STEP = 8


def _on_threads(function: Callable[..., None]) -> Callable[..., None]:
    return lambda *arguments: function(*arguments, simd_level(), torch.get_num_threads())


# For float32 on a CPU. Any number of threads gives the same bits.
CPP = Backend(
    name="C++",
    is_chunked=True,
    gate_forward=_on_threads(_cpu.gate_forward),
    gate_backward=_on_threads(_cpu.gate_backward),
    update_forward=_on_threads(_cpu.update_forward),
    update_backward=_on_threads(_cpu.update_backward),
)


class Variant(NamedTuple):
    """What Triton compiles a layer's kernels for. `products` is the type of its matrix products."""

    device: torch.device
    width: int
    features: torch.dtype
    products: torch.dtype
    has_edges: bool = True
    has_weights: bool = False


def backend_name(device: torch.device, width: int, dtype: torch.dtype = torch.float32) -> str:
    """Return "Triton", "C++" or "torch": the back end that runs a fused convolution of this width."""
    return _choose(Variant(device, width, dtype, dtype)).name


def backend_for(rows: Tensor, width: int, features: torch.dtype, **options: bool) -> Backend:
    """Return the back end for a layer with this input."""
    # A tracer or a dispatch mode would not see the work that C++ does.
    if len(rows) == 0 or (rows.is_cpu and not is_addressable(rows.detach())):
        return TORCH
    products = autocast_dtype(rows) or rows.dtype
    return _choose(Variant(rows.device, width, features, products, **options))


def _choose(variant: Variant) -> Backend:
    if runs_triton(variant.device) and variant.features != torch.float64:  # the kernels compute in float32
        return checked_backend(variant)
    is_native = variant.device.type == "cpu" and variant.features == variant.products == torch.float32
    return CPP if is_native and variant.width % _CPP_WIDTH_STEP == 0 else TORCH


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def checked_backend(variant: Variant) -> Backend:
    """Return the Triton back end if it passes its self-check. If not, warn and return torch's."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The first step of a fused model cannot be captured. Run one before the capture.")
    try:
        kernels = importlib.import_module("lazygraph.alignn.conv.triton_backend").TRITON
        tolerance = max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * torch.finfo(variant.products).eps)
        with torch.no_grad(), torch.autocast(variant.device.type, enabled=False), tf32_products(False):
            results = trial(kernels, variant), trial(TORCH, variant)
        for found, expected in zip(*results, strict=True):
            if not (found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1):
                raise LazygraphError("its results differ from torch's. Please report this GPU")
    except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU too old for it
        raise_if_out_of_memory(error)
        warnings.warn(
            f"The fused convolution runs in torch on {variant.device}, which is slower and does not repeat "
            f"exactly, because {describe_triton_failure(error)}.",
            stacklevel=1,
        )
        return TORCH
    return kernels


def trial(backend: Backend, variant: Variant) -> list[Tensor]:
    """Run every pass of a small layer with a back end, and return the results. One node has no edges."""
    device, width, features, products, has_edges, has_weights = variant
    generator = torch.Generator().manual_seed(0)  # The user's random numbers must not change.

    def draw(*shape: int, dtype: torch.dtype = features) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    def draw_features() -> list[Any]:
        if not has_edges:
            return [draw(_NUM_NODES, width)]
        weights = draw(_NUM_EDGES).abs() if has_weights else None
        return [draw(_NUM_NODES, width), draw(_NUM_EDGES, width), weights]

    eps = 0.1  # keeps the narrowest layers, whose variance can be near zero, well conditioned
    operators: list[Operator]
    if has_edges:
        ends = torch.randint(_NUM_NODES - 1, (2, _NUM_EDGES), generator=generator, device="cpu").to(device)
        conv = ConvOperator(
            backend=backend,
            autocast=products,
            edges=Edges(ends[0], ends[1], _NUM_NODES),
            constant=1.0,
            edge_eps=eps,
            node_eps=eps,
            update_edges=True,
            overwrite=False,
        )
        operators = [conv, replace(conv, update_edges=False)]
        num_linears, num_norms = len(LINEARS), len(NORMS)
    else:
        operators = [DenseOperator(backend=backend, autocast=products, eps=eps, out_dtype=features)]
        num_linears, num_norms = 1, 1

    # This matrix rounds nothing, so that only the back ends can differ.
    identity = torch.eye(width, device=device, dtype=features)
    results: list[Any] = []
    for operator in operators:
        inputs = draw_features()
        for _ in range(num_linears):
            inputs += [identity, draw(width)]
        for _ in range(num_norms):
            inputs += [draw(width), draw(width)]
        *outputs, sums = operator.forward(inputs, is_last_use=False)
        grads = [None if output is None else draw(*output.shape) for output in outputs]
        saved = Saved(inputs, sums, [*grads, None], [tensor is not None for tensor in inputs])
        results += [*outputs, *operator.backward(saved, is_last_use=False)]
        results += operator.double_backward(saved, draw_features())
    return [result for result in results if result is not None]
