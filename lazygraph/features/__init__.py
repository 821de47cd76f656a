"""Built-in features. A feature is any callable `Graph -> Tensor`, so these are only a start."""

from lazygraph.features.angular import FourierBasis, LegendreBasis, SphericalHarmonics
from lazygraph.features.elements import ElementTable
from lazygraph.features.geometry import angles, coordination_numbers, unit_vectors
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
