"""Bases of the angle of a triplet. They take its cosine, in which they are smooth at straight angles."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from lazygraph.common.arguments import check_whole_number
from lazygraph.features._expansion import MAX_SIZE, Expansion, Kernel, learned, steps
from lazygraph.features.geometry import angles

# The (a, b) of each step of p[n + 1] = a x p[n] - b p[n - 1], from p[0] = 1.
Recurrence = Sequence[tuple[float, float]]


class LegendreBasis(Expansion):
    """The Legendre polynomials `P_n(cos θ)` for n from 0 to `degree`: (..., degree + 1)."""

    field = "cosines"

    def __init__(self, degree: int) -> None:
        super().__init__()
        check_whole_number("degree", degree, lowest=0, highest=MAX_SIZE - 1)
        self.degree, self.size = degree, degree + 1
        self._recurrence = [((2 * n + 1) / (n + 1), n / (n + 1)) for n in range(degree)]
        self._kernel = _kernel_of(self._recurrence)

    def extra_repr(self) -> str:
        return str(self.degree)

    def _expand(self, values: Tensor) -> Tensor:
        return _polynomials(values, self._recurrence)


class FourierBasis(Expansion):
    """`cos(n θ)` for n from 0 to `degree`, which span every function of an angle: (..., size).

    Args:
        sines: appends `sin(n θ)` for n from 1 to `degree`. They have the kink of `angles` at 0 and π.
        learnable: makes the n above zero a parameter, `frequencies`, for use in a model. All have that kink.
    """

    field = "cosines"

    def __init__(self, degree: int, *, sines: bool = False, learnable: bool = False) -> None:
        super().__init__()
        check_whole_number("degree", degree, lowest=0, highest=MAX_SIZE - 1)
        self.degree, self.sines, self.size = degree, sines, 1 + degree * (2 if sines else 1)
        self.frequencies = learned([float(n + 1) for n in range(degree)], learnable)
        # cos(n θ) is Chebyshev's polynomial of cos θ.
        self._recurrence = [(2.0, 1.0) if n else (1.0, 0.0) for n in range(degree)]
        if not (sines or learnable):
            self._kernel = _kernel_of(self._recurrence)

    def extra_repr(self) -> str:
        return f"{self.degree}, sines={self.sines}"

    def _expand(self, values: Tensor) -> Tensor:
        if self.frequencies is not None:
            phases = angles(values).unsqueeze(-1) * self.frequencies.to(values)
            waves = [torch.ones_like(values).unsqueeze(-1), phases.cos()]
            return torch.cat([*waves, phases.sin()] if self.sines else waves, dim=-1)
        cosines = _polynomials(values, self._recurrence)
        if not self.sines:
            return cosines
        phases = angles(values).unsqueeze(-1) * steps(1, self.degree, self.degree, values)
        return torch.cat([cosines, phases.sin()], dim=-1)


def _polynomials(x: Tensor, recurrence: Recurrence) -> Tensor:
    terms = [torch.zeros_like(x), torch.ones_like(x)]
    for a, b in recurrence:
        terms.append(torch.addcmul(-b * terms[-2], x, terms[-1], value=a))
    return torch.stack(terms[1:], dim=-1)


def _kernel_of(recurrence: Recurrence) -> Kernel:
    return Kernel("polynomials", len(recurrence) + 1, tuple(chain(*recurrence)))
