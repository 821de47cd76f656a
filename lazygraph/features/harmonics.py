"""Real spherical harmonics.

With y as the polar axis, those of degree l and orders m and -m are `Q[l, m](y)` times the real and imaginary
parts of `(z + i x)^m`. The Q are associated Legendre functions less their power of the sine, in Schmidt's
normalization. So all is a polynomial, with no trouble at the poles.
"""

import math
from itertools import chain

import torch
from torch import Tensor

from lazygraph.common.arguments import check_choice, check_whole_number
from lazygraph.features._expansion import MAX_SIZE, Expansion, Kernel


class SphericalHarmonics(Expansion):
    """Those of an edge's direction, of degrees 0 to `degree`: (..., (degree + 1)²).

    They equal e3nn's `o3.spherical_harmonics(list(range(degree + 1)), vectors, True, normalization)`.

    Args:
        normalization: the squares of degree l sum to 1 for "norm", to 2 l + 1 for "component", and to that
            over 4 π for "integral".
    """

    field = "vectors"

    def __init__(self, degree: int, *, normalization: str = "integral") -> None:
        super().__init__()
        check_whole_number("degree", degree, lowest=0, highest=math.isqrt(MAX_SIZE) - 1)
        check_choice("normalization", normalization, ("integral", "component", "norm"))
        self.degree, self.normalization, self.size = degree, normalization, int(degree + 1) ** 2
        self._steps = [
            [(*_step(n, m), _scale(n, normalization)) for n in range(m, degree + 1)]
            for m in range(degree + 1)
        ]

    def extra_repr(self) -> str:
        return f"{self.degree}, normalization={self.normalization!r}"

    @property
    def _kernel(self) -> Kernel:
        return Kernel("harmonics", len(self._steps) ** 2, tuple(chain(*chain(*self._steps))))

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


def _step(n: int, m: int) -> tuple[float, float]:
    """Return the (a, b) of `Q[n, m] = a y Q[n - 1, m] - b Q[n - 2, m]`. For n = m, a is Q itself."""
    if n == m:
        return math.sqrt(math.prod(1 - 1 / (2 * k) for k in range(2, m + 1))), 0.0
    return (2 * n - 1) / math.sqrt(n * n - m * m), math.sqrt(((n - 1) ** 2 - m * m) / (n * n - m * m))


def _scale(n: int, normalization: str) -> float:
    return math.sqrt(
        {"norm": 1, "component": 2 * n + 1, "integral": (2 * n + 1) / (4 * math.pi)}[normalization]
    )
