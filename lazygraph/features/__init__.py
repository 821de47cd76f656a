"""Built-in features. A feature is any callable `Graph -> Tensor`, so these are only a start."""

from lazygraph.features.angular import FourierBasis, LegendreBasis, SphericalHarmonics, angles, unit_vectors
from lazygraph.features.elements import ElementTable
from lazygraph.features.radial import (
    BesselBasis,
    CosineEnvelope,
    GaussianBasis,
    PolynomialEnvelope,
    coordination_numbers,
)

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
