"""Which back end runs the gating: C++ on the CPU, Triton on a GPU where it agrees with torch, or torch."""

import importlib
import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from lazygraph.alignn.fused import chunked, native
from lazygraph.alignn.fused.edges import Edges
from lazygraph.alignn.fused.gating import Gating, Sums, Tangents
from lazygraph.errors import LazygraphError

# Of the largest value in a tensor. Half precision is off by a few of its own rounding steps.
_FLOAT32_TOLERANCE, _ROUNDING_STEPS = 1e-4, 2
_NUM_NODES, _NUM_EDGES = 5, 11


def choose_backend(
    device: torch.device, width: int, features: torch.dtype, products: torch.dtype
) -> ModuleType:
    if runs_triton(device) and features != torch.float64:  # the kernels compute in float32
        return checked_backend(device, width, features, products)
    is_native = device.type == "cpu" and features == products == torch.float32
    return native if is_native and width % native.WIDTH_STEP == 0 else chunked


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def checked_backend(
    device: torch.device, width: int, features: torch.dtype, products: torch.dtype
) -> ModuleType:
    """Triton compiles anew for each width and type, so each is checked."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The first step of a fused model cannot be captured. Run one before the capture.")
    try:
        kernels = importlib.import_module("lazygraph.alignn.fused.kernels")
        tolerance = max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * torch.finfo(products).eps)
        sample = device, width, features, products
        for found, expected in zip(trial(kernels, *sample), trial(chunked, *sample), strict=True):
            if not (found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1):
                raise LazygraphError("its results differ from torch's. Please report this GPU")
    except torch.cuda.OutOfMemoryError:  # which says nothing about the kernels, and must not be remembered
        raise
    except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU too old for it
        is_wrong = isinstance(error, LazygraphError)
        cause = error if is_wrong else f"{type(error).__name__}: {error}. Install triton and a C compiler"
        warnings.warn(
            f"The fused convolution runs in torch on {device}, which is slower and does not repeat exactly, "
            f"because Triton failed its self-check: {cause}.",
            stacklevel=1,
        )
        return chunked
    return kernels


def trial(
    backend: ModuleType, device: torch.device, width: int, features: torch.dtype, products: torch.dtype
) -> list[Tensor]:
    """Return all that a back end computes on a small graph, whose last node has no edges."""
    generator = torch.Generator().manual_seed(0)  # The user's random numbers must not change.

    def draw(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(*shape, width, generator=generator, device="cpu").to(device, dtype)

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(*shape, width, device=device, dtype=dtype)

    ends = torch.randint(_NUM_NODES - 1, (2, _NUM_EDGES), generator=generator, device="cpu").to(device)
    edges, n, e = Edges(ends[0], ends[1], _NUM_NODES), _NUM_NODES, _NUM_EDGES

    def gating() -> Gating:
        # A large eps keeps the narrowest layers, whose variance can be near zero, well conditioned.
        return Gating(edges, draw(e, dtype=products), draw(3, n, dtype=products), draw(), draw(), 0.1)

    results = []
    for is_read in (True, False):
        sums, tsums, slopes = (
            Sums(fill(n), fill(n), fill(e, dtype=features) if is_read else None)
            for fill in (zeros, zeros, draw)
        )
        first, second = (zeros(3, n), zeros(2)), (zeros(3, n), zeros(3, n), zeros(2))
        tangents = Tangents(draw(e, dtype=products), draw(3, n, dtype=products), draw(e, dtype=features))
        backend.forward(gating(), draw(e, dtype=features), sums)
        results += [backend.backward(gating(), slopes, *first), *first, *sums]
        results += [*backend.curvature(gating(), slopes, tangents, tsums, *second), *second, *tsums]
    return [result for result in results if result is not None]
