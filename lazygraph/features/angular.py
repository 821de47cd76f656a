"""Angles, directions and their bases. Those of a triplet take its cosine, which is smooth everywhere."""

import math
from itertools import chain

import torch
from torch import Tensor

from lazygraph.errors import check_choice, check_whole_number
from lazygraph.features.expansion import (
    MAX_SIZE,
    Expansion,
    Kernel,
    Source,
    field_of,
    linspace_like,
    parameter_if_learnable,
)
from lazygraph.graph import Graph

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
        self.frequencies = parameter_if_learnable([float(n + 1) for n in range(degree)], learnable)
        # cos(n θ) is Chebyshev's polynomial of cos θ.
        self._recurrence = [(2.0, 1.0) if n else (1.0, 0.0) for n in range(degree)]

    def extra_repr(self) -> str:
        return f"{self.degree}, sines={self.sines}"

    @property
    def _kernel(self) -> Kernel | None:
        return None if self.sines or self.frequencies is not None else _kernel_of(self._recurrence)

    def _expand(self, values: Tensor) -> Tensor:
        if self.frequencies is None:
            frequencies = linspace_like(1.0, float(self.degree), self.degree, values)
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
    and no derivative, the series of `cos(f φ)` in `1 - cos φ` restores two derivatives of the first term. The
    second is a kink, or zero.
    """
    gap = torch.where(is_straight(x), 1 - x.abs(), 0.0).unsqueeze(-1)
    squares = frequencies * frequencies
    series = 1 - gap * (squares - gap * (squares * (squares - 1) / 6))
    waves = (angles(x).unsqueeze(-1) * frequencies).cos() * series
    return torch.cat([torch.ones_like(gap), waves], dim=-1)


def _polynomials(x: Tensor, recurrence: Recurrence) -> Tensor:
    """Return (..., len(recurrence) + 1): the polynomials of `x` that the recurrence defines."""
    terms = [torch.zeros_like(x), torch.ones_like(x)]
    for a, b in recurrence:
        terms.append(torch.addcmul(-b * terms[-2], x, terms[-1], value=a))
    return torch.stack(terms[1:], dim=-1)


def _kernel_of(recurrence: Recurrence) -> Kernel:
    return Kernel("polynomials", len(recurrence) + 1, tuple(chain(*recurrence)))


class SphericalHarmonics(Expansion):
    """Those of an edge's direction, of degrees 0 to `degree`: (..., (degree + 1)²).

    They equal e3nn's `o3.spherical_harmonics(list(range(degree + 1)), vectors, True, normalization)`.

    Args:
        normalization: the squares of degree l sum to 1 for "norm", to 2 l + 1 for "component", and to that
            over 4 π for "integral".
    """

    # With y as the polar axis, those of degree l and orders m and -m are Q[l, m](y) times the real and
    # imaginary parts of (z + i x)^m. The Q are associated Legendre functions less their power of the sine, in
    # Schmidt's normalization. So all is a polynomial, with no trouble at the poles.
    field = "vectors"

    def __init__(self, degree: int, *, normalization: str = "integral") -> None:
        super().__init__()
        check_whole_number("degree", degree, lowest=0, highest=math.isqrt(MAX_SIZE) - 1)
        check_choice("normalization", normalization, ("integral", "component", "norm"))
        self.degree, self.normalization, self.size = degree, normalization, int(degree + 1) ** 2
        self._steps = [
            [(*_legendre_step(n, m), _normalization_factor(n, normalization)) for n in range(m, degree + 1)]
            for m in range(degree + 1)
        ]

    def extra_repr(self) -> str:
        return f"{self.degree}, normalization={self.normalization!r}"

    @property
    def _kernel(self) -> Kernel:
        constants = tuple(chain.from_iterable(chain.from_iterable(self._steps)))
        return Kernel("harmonics", len(self._steps) ** 2, constants)

    def _expand(self, values: Tensor) -> Tensor:
        x, y, z = torch.nn.functional.normalize(values, dim=-1).movedim(-1, 0).contiguous().unbind()
        # One, but zero for a zero vector, which then has no part above degree 0.
        squared = x * x + y * y + z * z
        real, imaginary = torch.ones_like(x), torch.zeros_like(x)
        columns: dict[int, Tensor] = {}
        for m, steps in enumerate(self._steps):
            if m:
                real, imaginary = z * real - x * imaginary, z * imaginary + x * real
            before, current = torch.zeros_like(x), torch.full_like(x, steps[0][0])
            for n in range(m, len(self._steps)):
                a, b, scale = steps[n - m]
                if n > m:
                    before, current = current, torch.addcmul(-b * squared * before, y, current, value=a)
                scaled = scale * current
                if m:
                    columns[n * (n + 1) - m] = scaled * imaginary
                columns[n * (n + 1) + m] = scaled * real
        return torch.stack([columns[index] for index in range(self.size)], dim=-1)


def _legendre_step(n: int, m: int) -> tuple[float, float]:
    """Return the (a, b) of `Q[n, m] = a y Q[n - 1, m] - b Q[n - 2, m]`. For n = m, a is Q itself."""
    if n == m:
        return math.sqrt(math.prod(1 - 1 / (2 * k) for k in range(2, m + 1))), 0.0
    return (2 * n - 1) / math.sqrt(n * n - m * m), math.sqrt(((n - 1) ** 2 - m * m) / (n * n - m * m))


def _normalization_factor(n: int, normalization: str) -> float:
    squares = {"norm": 1, "component": 2 * n + 1, "integral": (2 * n + 1) / (4 * math.pi)}
    return math.sqrt(squares[normalization])


def unit_vectors(graph: Graph) -> Tensor:
    """Return (E, 3), from centre to neighbor."""
    return graph.vectors / graph.distances.unsqueeze(1)


def angles(source: Source) -> Tensor:
    """Return a graph's (T,) angles, or those of a tensor of cosines, in radians.

    An angle has a kink at 0 and at π. Where rounding cannot tell it from those (1e-3 in float32, 4e-8 in
    float64) it is exactly 0 or π, and its derivatives are zero. So the Hessian of a function of it misses
    the straight angles' share, even if that function is smooth. For force constants, use `graph.cosines`.
    """
    given = source if isinstance(source, Tensor) else field_of(source, "cosines")
    cosines = given.to(torch.promote_types(given.dtype, torch.float32))
    straight = is_straight(cosines)
    # The arccosine must never see ±1: autograd would multiply its infinite derivative by zero.
    bent = torch.acos(cosines.masked_fill(straight, 0))
    return torch.where(straight, torch.acos(cosines.detach().sign()), bent).to(given.dtype)


def is_straight(cosines: Tensor) -> Tensor:
    """Return where a cosine is within four epsilons of ±1, by which that of a straight angle may miss."""
    epsilon = 2.0**-52 if cosines.dtype == torch.float64 else 2.0**-23  # TorchScript has no finfo.
    return cosines.abs() >= 1 - 4 * epsilon
