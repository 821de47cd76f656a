"""Batches for long training runs: of even size, shared among ranks, and built ahead."""

from lazygraph.data import transport
from lazygraph.data.loader import Loader
from lazygraph.data.sampler import BudgetSampler

__all__ = ["BudgetSampler", "Loader"]

transport.register()
