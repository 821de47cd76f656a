"""Finding the layers of a model that can be fused."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from lazygraph.alignn.fused import known, layers
from lazygraph.alignn.fused.classes import mix_in

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_MODELS = {known.DGL_MODEL: layers.Model, known.PURE_MODEL: layers.PureModel}


def fuse(model: AnyModule) -> AnyModule:
    """Make an `alignn_atomwise` or `alignn_atomwise_pure` model take less memory and time, and return it.

    The model is changed in place, and may be inside a wrapper. Its `state_dict` stays the same, and so do its
    outputs and their derivatives, to rounding. A layer that is not known stays as it is, with a warning.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(name.startswith("alignn.") for module in modules for name in _ancestry(module)):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be or hold one of ALIGNN's models. "
            "Pass an ALIGNNAtomWise or an ALIGNNAtomWisePure."
        )
    found = [(module, _MODELS[name]) for module in modules for name in _ancestry(module) if name in _MODELS]
    if not found:
        warnings.warn(
            f"fuse leaves this {type(model).__name__} as it is: it knows only the layers of alignn_atomwise "
            "and alignn_atomwise_pure.",
            stacklevel=2,
        )
    names, left = {module: name for name, module in model.named_modules()}, defaultdict(list)
    for network, mixin in found:
        mix_in(network, mixin)
        for layer, obstacle in _fuse_layers(network):
            left[obstacle].append(names[layer])
    if left:
        reasons = "; ".join(f"{', '.join(places)} ({obstacle})" for obstacle, places in left.items())
        warnings.warn(f"fuse leaves these layers as they are, so it saves less: {reasons}.", stacklevel=2)
    return model


def _ancestry(module: nn.Module) -> Iterator[str]:
    return map(known.name_of, type(module).__mro__)


def _fuse_layers(network: Any) -> Iterator[tuple[nn.Module, str]]:
    """Yield the layers that stay as they are, each with the reason."""
    if obstacle := known.embedding_obstacle(network.angle_embedding):
        yield network.angle_embedding, obstacle
    else:
        mix_in(network.angle_embedding, layers.AngleEmbedding)
    for pair in network.alignn_layers:
        if not known.is_a(pair, *known.PAIRS):
            yield pair, f"it is a {type(pair).__name__}"
    of_graph, of_line_graph = layers.layers_of(network)
    for layer in of_graph + of_line_graph:
        if obstacle := known.convolution_obstacle(layer):
            yield layer, obstacle
        else:
            is_pure = known.is_a(layer, known.PURE_CONVOLUTION)
            mix_in(layer, layers.PureConvolution if is_pure else layers.DglConvolution)
