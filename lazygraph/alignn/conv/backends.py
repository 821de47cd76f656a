"""Which back end runs a layer: C++ on the CPU, Triton on a GPU where it agrees with torch, or else torch."""

import importlib
import warnings
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.conv import cpu_backend, torch_backend
from lazygraph.alignn.conv.autograd import Operator, Saved
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.operators import LINEARS, Convolution, DenseOperator
from lazygraph.common.tf32 import tf32_products
from lazygraph.common.torch_versions import autocast_dtype, is_addressable
from lazygraph.engine.selfcheck import describe_triton_failure, raise_if_out_of_memory
from lazygraph.errors import LazygraphError

# Of the largest value in a tensor. Half precision is off by a few of its own rounding steps.
_FLOAT32_TOLERANCE, _ROUNDING_STEPS = 1e-4, 2
_NUM_NODES, _NUM_EDGES = 5, 11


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
    return _choose(Variant(device, width, dtype, dtype)).NAME


def backend_for(rows: Tensor, width: int, features: torch.dtype, **options: bool) -> ModuleType:
    """Return the back end for a layer with this input."""
    # What watches torch's operations on the CPU must see them all.
    if len(rows) == 0 or (rows.is_cpu and not is_addressable(rows.detach())):
        return torch_backend
    products = autocast_dtype(rows) or rows.dtype
    return _choose(Variant(rows.device, width, features, products, **options))


def _choose(variant: Variant) -> ModuleType:
    if runs_triton(variant.device) and variant.features != torch.float64:  # the kernels compute in float32
        return checked_backend(variant)
    is_native = variant.device.type == "cpu" and variant.features == variant.products == torch.float32
    return cpu_backend if is_native and variant.width % cpu_backend.WIDTH_STEP == 0 else torch_backend


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def checked_backend(variant: Variant) -> ModuleType:
    """Return the Triton back end if it passes its self-check. If not, warn and return torch's."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The first step of a fused model cannot be captured. Run one before the capture.")
    try:
        kernels = importlib.import_module("lazygraph.alignn.conv.triton_backend")
        tolerance = max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * torch.finfo(variant.products).eps)
        with torch.no_grad(), torch.autocast(variant.device.type, enabled=False), tf32_products(False):
            results = trial(kernels, variant), trial(torch_backend, variant)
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
        return torch_backend
    return kernels


def trial(backend: ModuleType, variant: Variant) -> list[Tensor]:
    """Return all that the passes of a small layer compute with a back end. Its last node has no edges."""
    device, width, features, products, has_edges, has_weights = variant
    generator = torch.Generator().manual_seed(0)  # The user's random numbers must not change.

    def draw(*shape: int, dtype: torch.dtype = features) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    def draw_features() -> list[Any]:
        weights = draw(_NUM_EDGES).abs() if has_weights else None
        return [draw(_NUM_NODES, width), draw(_NUM_EDGES, width), weights][: operators[0].num_features]

    # A large eps keeps the narrowest layers, whose variance can be near zero, well conditioned.
    operators: list[Operator] = [DenseOperator(backend, products, 0.1, features)]
    if has_edges:
        ends = torch.randint(_NUM_NODES - 1, (2, _NUM_EDGES), generator=generator, device="cpu").to(device)
        edges = Edges(ends[0], ends[1], _NUM_NODES)
        operators = [Convolution(backend, products, edges, 1.0, 0.1, 0.1, it, False) for it in (True, False)]
    results: list[Any] = []
    for operator in operators:
        # The matrices round nothing, so that only the back ends can differ.
        inputs, identity = draw_features(), torch.eye(width, device=device, dtype=features)
        for _ in range(len(LINEARS) if has_edges else 1):
            inputs += [identity, draw(width)]
        inputs += [draw(width) for _ in range(4 if has_edges else 2)]
        *outputs, sums = operator.forward(inputs, False)
        grads = [None if output is None else draw(*output.shape) for output in outputs]
        saved = Saved(inputs, sums, [*grads, None], [tensor is not None for tensor in inputs])
        results += [*outputs, *operator.backward(saved, False)]
        results += operator.double_backward(saved, draw_features())
    return [result for result in results if result is not None]
