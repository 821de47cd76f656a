"""Bases of distances, the envelopes that take them smoothly to zero at a cutoff, and coordination numbers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import threshold

from lazygraph.errors import check_choice, check_length, check_whole_number
from lazygraph.features.expansion import MAX_SIZE, Expansion, Kernel, linspace_like, parameter_if_learnable
from lazygraph.graph import Graph, ReducedGraph

# In Å. It gives sin(f d) / d its limit at a distance of zero, such as padding has.
SHORTEST_DISTANCE = 1e-12
# A Gaussian is zero below e^-40, which float64 cannot add to 1. Its tail would put subnormal numbers into the
# model, and processors take many times as long over those.
LARGEST_EXPONENT = 40.0


class GaussianBasis(Expansion):
    """`exp(-((x - center) / width)²)` for `size` centers from `start` to `stop`: (..., size).

    Args:
        width: None is the spacing of the centers.
        field: what it reads from a graph: "distances", or "cosines" as in ALIGNN.
        learnable: makes `centers` and `widths` parameters, for use in a model.
    """

    def __init__(
        self,
        start: float,
        stop: float,
        size: int,
        *,
        width: float | None = None,
        field: str = "distances",
        learnable: bool = False,
    ) -> None:
        super().__init__()
        check_whole_number("size", size, highest=MAX_SIZE)
        check_choice("field", field, ("distances", "cosines"))
        check_length("stop - start", stop - start, allow_zero=size == 1)
        width = (stop - start) / max(size - 1, 1) if width is None else width
        check_length("width", width)
        self.start, self.stop, self.width = float(start), float(stop), float(width)
        self.size, self.field = int(size), field
        self.centers = parameter_if_learnable(_centers(self.start, self.stop, self.size), learnable)
        self.widths = parameter_if_learnable([self.width] * self.size, learnable)

    def extra_repr(self) -> str:
        return f"{self.start}, {self.stop}, {self.size}, width={self.width:.4g}"

    @property
    def _kernel(self) -> Kernel | None:
        if self.centers is not None:
            return None
        constants = 1 / self.width, LARGEST_EXPONENT, *_centers(self.start, self.stop, self.size)
        return Kernel("gaussians", self.size, constants)

    # TorchScript reads no global numbers, so here and below they are defaults.
    def _expand(self, values: Tensor, largest_exponent: float = LARGEST_EXPONENT) -> Tensor:
        if self.centers is None or self.widths is None:
            centers = linspace_like(self.start, self.stop, self.size, values)
            widths = values.new_full((), self.width)
        else:
            centers, widths = self.centers.to(values), self.widths.to(values)
        # In place, since allocating the largest tensor of a batch again would cost more than the arithmetic.
        # In base 2, since torch's exp on the CPU takes several times as long where it gives zero.
        log2_e = 1 / math.log(2.0)
        exponents = (values.unsqueeze(-1) - centers).pow_(2).mul_(-log2_e / widths**2)
        return threshold(exponents, -largest_exponent * log2_e, -math.inf).exp2_()


def _centers(start: float, stop: float, size: int) -> list[float]:
    spacing = (stop - start) / max(size - 1, 1)
    return [start + index * spacing for index in range(size)]


class BesselBasis(Expansion):
    """DimeNet's `sqrt(2 / cutoff) sin(n π d / cutoff) / d` for n from 1 to `size`: (..., size).

    `learnable` makes `frequencies` a parameter, for use in a model.
    """

    field = "distances"

    def __init__(self, cutoff: float, size: int, *, learnable: bool = False) -> None:
        super().__init__()
        check_length("cutoff", cutoff)
        check_whole_number("size", size, highest=MAX_SIZE)
        self.cutoff, self.size = float(cutoff), int(size)
        self.frequencies = parameter_if_learnable(_frequencies(self.cutoff, self.size), learnable)

    def extra_repr(self) -> str:
        return f"{self.cutoff}, {self.size}"

    @property
    def _kernel(self) -> Kernel | None:
        if self.frequencies is not None:
            return None
        constants = math.sqrt(2 / self.cutoff), SHORTEST_DISTANCE, *_frequencies(self.cutoff, self.size)
        return Kernel("bessels", self.size, constants)

    def _expand(self, values: Tensor, shortest: float = SHORTEST_DISTANCE) -> Tensor:
        if self.frequencies is None:
            frequencies = linspace_like(
                math.pi / self.cutoff, self.size * math.pi / self.cutoff, self.size, values
            )
        else:
            frequencies = self.frequencies.to(values)
        distances = values.clamp_min(shortest).unsqueeze(-1)
        return (distances * frequencies).sin_().mul_(math.sqrt(2 / self.cutoff) / distances)


def _frequencies(cutoff: float, size: int) -> list[float]:
    return [n * math.pi / cutoff for n in range(1, size + 1)]


class CosineEnvelope(Expansion):
    """Behler's `(1 + cos(π d / cutoff)) / 2`, and zero past `cutoff`, where its slope vanishes too."""

    field = "distances"
    _is_envelope = True

    def __init__(self, cutoff: float) -> None:
        super().__init__()
        check_length("cutoff", cutoff)
        self.cutoff = float(cutoff)

    def extra_repr(self) -> str:
        return str(self.cutoff)

    def _expand(self, values: Tensor) -> Tensor:
        return (1 + torch.cos(math.pi * (values / self.cutoff).clamp_max(1))) / 2


class PolynomialEnvelope(Expansion):
    """DimeNet's polynomial, from 1 at zero to 0 at `cutoff`, where its first two derivatives vanish too.

    With `x = d / cutoff` it is `1 - (p+1)(p+2)/2 x^p + p(p+2) x^(p+1) - p(p+1)/2 x^(p+2)`, for `p = power`.
    """

    field = "distances"
    _is_envelope = True

    def __init__(self, cutoff: float, power: int = 6) -> None:
        super().__init__()
        check_length("cutoff", cutoff)
        check_whole_number("power", power, highest=MAX_SIZE)
        self.cutoff, self.power = float(cutoff), int(power)

    def extra_repr(self) -> str:
        return f"{self.cutoff}, power={self.power}"

    def _expand(self, values: Tensor) -> Tensor:
        x, p = (values / self.cutoff).clamp_max(1), self.power
        # The same polynomial about x = 1, where its large terms would cancel and leave their rounding.
        rest = 1 - x
        return 1 - x**p * (1 + rest * (p + rest * (p * (p + 1) / 2)))


def coordination_numbers(graph: Graph, envelope: Callable[[Graph], Tensor] | None = None) -> Tensor:
    """Return (N,) floats: each atom's number of edges, or the smooth sum of `envelope` over them."""
    weights = torch.ones_like(graph.distances) if envelope is None else envelope(graph)
    if isinstance(graph, ReducedGraph):
        return graph.sum_edges(weights)
    centres = graph.edge_index[0]
    # In half precision a sum stops growing after a few hundred.
    dtype = torch.promote_types(weights.dtype, torch.float32)
    totals = torch.zeros(graph.numbers.shape[0], dtype=dtype, device=graph.device)
    if envelope is not None and totals.is_cuda:
        # There index_add sums in no fixed order, which would change the last bit from run to run.
        return totals.index_put((centres,), weights.to(dtype), accumulate=True).to(weights.dtype)
    return totals.index_add(0, centres, weights.to(dtype)).to(weights.dtype)
