"""Built-in features. A feature is any callable `Graph -> Tensor`, so these are only a start.

They may import `structures`, `graph` and `engine`.
"""

from lazygraph.features.angular import FourierBasis, LegendreBasis
from lazygraph.features.elements import ElementTable
from lazygraph.features.geometry import angles, coordination_numbers, unit_vectors
from lazygraph.features.harmonics import SphericalHarmonics
from lazygraph.features.radial import BesselBasis, CosineEnvelope, GaussianBasis, PolynomialEnvelope

__all__ = [
    "BesselBasis",
    "CosineEnvelope",
    "ElementTable",
    "FourierBasis",
    "GaussianBasis",
    "LegendreBasis",
    "PolynomialEnvelope",
    "SphericalHarmonics",
    "angles",
    "coordination_numbers",
    "unit_vectors",
]
