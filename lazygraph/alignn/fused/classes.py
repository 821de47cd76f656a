"""Giving one module other methods, by moving it to a subclass. Its class and its state stay untouched."""

from functools import cache
from typing import Any

from torch import nn


class Fused(nn.Module):
    """The base of the mixins, whose methods come before those of the module's own class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The subclass has no name that pickle could look up, so it is made again from its two bases.
        return new_module, type(self).__bases__, self.__getstate__()


@cache
def subclass(mixin: type[Fused], plain: type) -> Any:
    return type(plain.__name__, (mixin, plain), {"__module__": __name__})


def new_module(mixin: type[Fused], plain: type) -> nn.Module:
    """Pickles name this function and the mixins."""
    return object.__new__(subclass(mixin, plain))


def plain_class(module: nn.Module) -> type[Any]:
    kind = type(module)
    return kind.__bases__[1] if kind.__module__ == __name__ else kind


def mix_in(module: nn.Module, mixin: type[Fused]) -> None:
    if not isinstance(module, Fused):
        module.__class__ = subclass(mixin, type(module))
