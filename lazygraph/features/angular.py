"""Bases of the angle of a triplet. They take its cosine, in which they are smooth at straight angles."""

from itertools import chain

import torch
from torch import Tensor

from lazygraph.common.arguments import check_whole_number
from lazygraph.features._expansion import MAX_SIZE, Expansion, Kernel, learned, steps
from lazygraph.features.geometry import angles, is_straight

# The (a, b) of each step of p[n + 1] = a x p[n] - b p[n - 1], from p[0] = 1.
Recurrence = list[tuple[float, float]]


class LegendreBasis(Expansion):
    """The Legendre polynomials `P_n(cos θ)` for n from 0 to `degree`: (..., degree + 1)."""

    field = "cosines"
    _recurrence: Recurrence

    def __init__(self, degree: int) -> None:
        super().__init__()
        check_whole_number("degree", degree, lowest=0, highest=MAX_SIZE - 1)
        self.degree, self.size = degree, degree + 1
        self._recurrence = [((2 * n + 1) / (n + 1), n / (n + 1)) for n in range(degree)]

    def extra_repr(self) -> str:
        return str(self.degree)

    @property
    def _kernel(self) -> Kernel:
        return _kernel_of(self._recurrence)

    def _expand(self, values: Tensor) -> Tensor:
        return _polynomials(values, self._recurrence)


class FourierBasis(Expansion):
    """`cos(n θ)` for n from 0 to `degree`, which span every function of an angle: (..., size).

    Args:
        sines: appends `sin(n θ)` for n from 1 to `degree`. They have the kink of `angles` at 0 and π.
        learnable: makes the n above zero a parameter, `frequencies`, for use in a model. The cosines stay
            smooth at 0, but have a kink at π once a frequency is no whole number.
    """

    field = "cosines"
    _recurrence: Recurrence

    def __init__(self, degree: int, *, sines: bool = False, learnable: bool = False) -> None:
        super().__init__()
        check_whole_number("degree", degree, lowest=0, highest=MAX_SIZE - 1)
        self.degree, self.sines, self.size = int(degree), bool(sines), 1 + degree * (2 if sines else 1)
        self.frequencies = learned([float(n + 1) for n in range(degree)], learnable)
        # cos(n θ) is Chebyshev's polynomial of cos θ.
        self._recurrence = [(2.0, 1.0) if n else (1.0, 0.0) for n in range(degree)]

    def extra_repr(self) -> str:
        return f"{self.degree}, sines={self.sines}"

    @property
    def _kernel(self) -> Kernel | None:
        return None if self.sines or self.frequencies is not None else _kernel_of(self._recurrence)

    def _expand(self, values: Tensor) -> Tensor:
        if self.frequencies is None:
            frequencies = steps(1.0, float(self.degree), self.degree, values)
            cosines = _polynomials(values, self._recurrence)
        else:
            frequencies = self.frequencies.to(values)
            cosines = _cosine_waves(values, frequencies)
        if not self.sines:
            return cosines
        return torch.cat([cosines, (angles(values).unsqueeze(-1) * frequencies).sin()], dim=-1)


def _cosine_waves(x: Tensor, frequencies: Tensor) -> Tensor:
    """Return 1 and `cos(f θ)`, for `x = cos θ`.

    At φ from a straight angle θ₀ that is `cos(f θ₀) cos(f φ) ± sin(f θ₀) sin(f φ)`. Where `angles` gives θ₀
    and no slope, the series of `cos(f φ)` in `1 - cos φ` restores two derivatives of the first term. The
    second is a kink, or zero.
    """
    gap = torch.where(is_straight(x), 1 - x.abs(), 0.0).unsqueeze(-1)
    squares = frequencies * frequencies
    series = 1 - gap * (squares - gap * (squares * (squares - 1) / 6))
    waves = (angles(x).unsqueeze(-1) * frequencies).cos() * series
    return torch.cat([torch.ones_like(gap), waves], dim=-1)


def _polynomials(x: Tensor, recurrence: Recurrence) -> Tensor:
    terms = [torch.zeros_like(x), torch.ones_like(x)]
    for a, b in recurrence:
        terms.append(torch.addcmul(-b * terms[-2], x, terms[-1], value=a))
    return torch.stack(terms[1:], dim=-1)


def _kernel_of(recurrence: Recurrence) -> Kernel:
    return Kernel("polynomials", len(recurrence) + 1, tuple(chain(*recurrence)))
