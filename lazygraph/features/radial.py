"""Bases of distances, and the envelopes that take them smoothly to zero at a cutoff."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import threshold

from lazygraph.common.arguments import check_choice, check_length, check_whole_number
from lazygraph.features._expansion import MAX_SIZE, Expansion, Kernel, learned, steps

# In Å. It gives sin(f d) / d its limit at a distance of zero, such as padding has.
SHORTEST = 1e-12
# A Gaussian is zero below e^-40, which float64 cannot add to 1. Its tail would put subnormal numbers into the
# model, and processors take many times as long over those.
DEEPEST = 40.0
_LOG2_E = math.log2(math.e)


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
        self.start, self.stop, self.size, self.width, self.field = start, stop, size, width, field
        centers = np.linspace(start, stop, size).tolist()
        self.centers, self.widths = learned(centers, learnable), learned([float(width)] * size, learnable)
        if not learnable:
            self._kernel = Kernel("gaussians", size, (1 / width, DEEPEST, *centers))

    def extra_repr(self) -> str:
        return f"{self.start}, {self.stop}, {self.size}, width={self.width:.4g}"

    def _expand(self, values: Tensor) -> Tensor:
        if self.centers is None or self.widths is None:
            centers, widths = steps(self.start, self.stop, self.size, values), values.new_full((), self.width)
        else:
            centers, widths = self.centers.to(values), self.widths.to(values)
        # In place, since allocating the largest tensor of a batch again would cost more than the arithmetic.
        # In base 2, since torch's exp on the CPU takes several times as long where it gives zero.
        exponents = (values.unsqueeze(-1) - centers).pow_(2).mul_(-_LOG2_E / widths**2)
        return threshold(
            exponents, -DEEPEST * _LOG2_E, -math.inf, inplace=not exponents.requires_grad
        ).exp2_()


class BesselBasis(Expansion):
    """DimeNet's `sqrt(2 / cutoff) sin(n π d / cutoff) / d` for n from 1 to `size`: (..., size).

    `learnable` makes `frequencies` a parameter, for use in a model.
    """

    field = "distances"

    def __init__(self, cutoff: float, size: int, *, learnable: bool = False) -> None:
        super().__init__()
        check_length("cutoff", cutoff)
        check_whole_number("size", size, highest=MAX_SIZE)
        self.cutoff, self.size = cutoff, size
        frequencies = [n * math.pi / cutoff for n in range(1, size + 1)]
        self.frequencies = learned(frequencies, learnable)
        if not learnable:
            self._kernel = Kernel("bessels", size, (math.sqrt(2 / cutoff), SHORTEST, *frequencies))

    def extra_repr(self) -> str:
        return f"{self.cutoff}, {self.size}"

    def _expand(self, values: Tensor) -> Tensor:
        frequencies: Tensor | None = self.frequencies
        if frequencies is None:
            frequencies = steps(math.pi / self.cutoff, self.size * math.pi / self.cutoff, self.size, values)
        distances = values.clamp_min(SHORTEST).unsqueeze(-1)
        return (distances * frequencies.to(values)).sin_().mul_(math.sqrt(2 / self.cutoff) / distances)


class CosineEnvelope(Expansion):
    """Behler's `(1 + cos(π d / cutoff)) / 2`, and zero past `cutoff`, where its slope vanishes too."""

    field = "distances"
    _is_envelope = True

    def __init__(self, cutoff: float) -> None:
        super().__init__()
        check_length("cutoff", cutoff)
        self.cutoff = cutoff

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
        self.cutoff, self.power = cutoff, power

    def extra_repr(self) -> str:
        return f"{self.cutoff}, power={self.power}"

    def _expand(self, values: Tensor) -> Tensor:
        x, p = (values / self.cutoff).clamp_max(1), self.power
        # The same polynomial about x = 1, where its large terms would cancel and leave their rounding.
        rest = 1 - x
        return 1 - x**p * (1 + rest * (p + rest * (p * (p + 1) / 2)))
