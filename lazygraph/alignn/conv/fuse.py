"""`fuse`, which replaces layers of ALIGNN's own models with fused ones that have the same parts.

Classes are told by name, so that nothing here imports ALIGNN, and through it DGL.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from lazygraph.alignn.conv import layers
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.products import map_distinct
from lazygraph.common.tracing import is_compiling

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_DGL, _PURE = "alignn.models.alignn_atomwise.", "alignn.models.alignn_atomwise_pure."
_MODELS = f"{_DGL}ALIGNNAtomWise", f"{_PURE}ALIGNNAtomWisePure"
_PAIRS = f"{_DGL}ALIGNNConv", f"{_PURE}ALIGNNConvPure"
_CONVOLUTIONS = f"{_DGL}EdgeGatedGraphConv", f"{_PURE}EdgeGatedGraphConvPure"
_BASIS, _DENSE = "alignn.models.utils.RBFExpansion", "alignn.models.utils.MLPLayer"
# ALIGNN adds this to the sum of a node's gates, which is zero for a node without edges.
_CONSTANT = 1e-6


def fuse(model: AnyModule) -> AnyModule:
    """Make an `alignn_atomwise` or `alignn_atomwise_pure` model take less memory and time, and return it.

    The model is changed in place, and may be inside a wrapper. Its `state_dict` stays the same, and so do its
    outputs and their derivatives, to rounding. A layer that is not known stays as it is, with a warning.
    """
    names = {module: name for name, module in model.named_modules()} if isinstance(model, nn.Module) else {}
    if not any(name.startswith("alignn.") for module in names for name in _ancestry(module)):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be or hold one of ALIGNN's models. "
            "Pass an ALIGNNAtomWise or an ALIGNNAtomWisePure."
        )
    networks: list[Any] = [module for module in names if set(_ancestry(module)) & set(_MODELS)]
    if not networks:
        warnings.warn(
            f"fuse leaves this {type(model).__name__} as it is: it knows only the layers of alignn_atomwise "
            "and alignn_atomwise_pure.",
            stacklevel=2,
        )
    left = defaultdict(list)
    for network in networks:
        for layer, obstacle in _replace_layers(network):
            left[obstacle].append(names[layer])
        if _name(type(network).forward).removesuffix(".forward") in _MODELS and "forward" not in vars(
            network
        ):
            network.forward = partial(_forward, network)
        network.__prepare_scriptable__ = partial(_unfused, network)
    if left:
        reasons = "; ".join(f"{', '.join(places)} ({obstacle})" for obstacle, places in left.items())
        warnings.warn(f"fuse leaves these layers as they are, so it saves less: {reasons}.", stacklevel=2)
    return model


class FusedLayer(nn.Module):
    """Stands in for one of ALIGNN's layers, whose parts and hooks it shares."""

    original: Any

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        # As a plain attribute, the original adds no keys to the state dict.
        vars(self).update(vars(original), original=original)

    def find_obstacle(self) -> str | None:
        raise NotImplementedError

    def stays_plain(self) -> bool:
        """Tell whether the original must run. Hooks and parts may change at any time."""
        obstacle = None if is_compiling() else self.find_obstacle()
        if obstacle:
            name = type(self.original).__name__
            warnings.warn(f"A fused {name} runs as ALIGNN's own, as {obstacle}.", stacklevel=1)
        return is_compiling() or obstacle is not None


class FusedDense(FusedLayer):
    def find_obstacle(self) -> str | None:
        return layers.find_dense_obstacle(self.layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.original.forward(x) if self.stays_plain() else layers.fused_dense(self.layer, x)


class FusedConv(FusedLayer):
    def find_obstacle(self) -> str | None:
        if not self.residual:
            return "it has no residual connection"
        return layers.find_obstacle(self, layers.CONVOLUTION_PARTS)

    def forward(self, g: Any, node_feats: Tensor, edge_feats: Tensor) -> Any:
        if self.stays_plain():
            return type(self.original).forward(self, g, node_feats, edge_feats)
        return self.convolve(_read_edges(g), node_feats, edge_feats)

    def forward_tensors(self, src: Tensor, dst: Tensor, num_nodes: int, x: Tensor, y: Tensor) -> Any:
        if self.stays_plain():
            return type(self.original).forward_tensors(self, src, dst, num_nodes, x, y)
        return self.convolve(Edges(src, dst, num_nodes), x, y)

    def convolve(
        self, edges: Edges, x: Tensor, y: Tensor, update_edges: bool = True, overwrite: bool = False
    ) -> tuple[Tensor, Any]:
        return layers.fused_convolution(self, edges, x, y, _CONSTANT, update_edges, overwrite)


def _name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _ancestry(module: nn.Module) -> Iterator[str]:
    return map(_name, type(module).__mro__)


def _read_edges(graph: Any) -> Edges:
    if hasattr(graph, "src"):
        return Edges(graph.src, graph.dst, graph.num_nodes)
    sources, targets = graph.edges(order="eid")
    return Edges(sources, targets, graph.num_nodes())


def _replace_layers(network: Any) -> Iterator[tuple[nn.Module, str]]:
    """Replace the layers that can be fused, and yield the others, each with the reason."""
    for embedding in network.edge_embedding, network.angle_embedding:
        yield from _replace(embedding, (_DENSE,), FusedDense)
    for pair in network.alignn_layers:
        if _name(type(pair)) in _PAIRS:
            yield from _replace(pair, _CONVOLUTIONS, FusedConv)
        else:
            yield pair, f"it is a {type(pair).__name__}"
    yield from _replace(network.gcn_layers, _CONVOLUTIONS, FusedConv)


def _replace(owner: Any, known: tuple[str, ...], kind: type[FusedLayer]) -> Iterator[tuple[nn.Module, str]]:
    for name, layer in owner._modules.items():
        if isinstance(layer, kind) or _name(type(layer)) == _BASIS:
            continue
        if _name(type(layer)) not in known:  # A subclass may compute anything.
            yield layer, f"it is a {type(layer).__name__}"
        elif "forward" in vars(layer) or "forward_tensors" in vars(layer):
            yield layer, "its forward was replaced"
        else:
            fused = kind(layer)
            obstacle = fused.find_obstacle()
            if obstacle:
                yield layer, obstacle
            else:
                setattr(owner, name, fused)


def _forward(model: Any, *arguments: Any, **options: Any) -> Any:
    """Run ALIGNN's `forward`. If nothing can look between the layers, they run as one and take shortcuts."""
    if is_compiling() or not _allows_shortcuts(model):
        return type(model).forward(model, *arguments, **options)
    view = copy.copy(model)
    vars(view).update(
        # The angles are embedded later, because the model for DGL also embeds some that it throws away.
        angle_embedding=lambda cosines: cosines,
        edge_embedding=partial(map_distinct, model.edge_embedding),
        alignn_layers=[partial(_run_layers, model)],
        gcn_layers=[],
    )
    return type(model).forward(view, *arguments, **options)


def _allows_shortcuts(model: Any) -> bool:
    pairs, embeddings = list(model.alignn_layers), [model.edge_embedding, model.angle_embedding]
    if not pairs or any(_name(type(pair)) not in _PAIRS for pair in pairs):
        return False
    if any(type(embedding) is not nn.Sequential for embedding in embeddings):
        return False
    children = [child for owner in (*pairs, *embeddings, model.gcn_layers) for child in owner.children()]
    return (
        all(
            _name(type(it)) == _BASIS or (isinstance(it, FusedLayer) and not it.find_obstacle())
            for it in children
        )
        and not any(layers.is_watched(module) for module in pairs + embeddings + children)
        and not any(getattr(torch_module, f"_global{hooks}") for hooks in layers.HOOKS)
    )


def _run_layers(model: Any, g: Any, lg: Any, x: Tensor, y: Tensor, cosines: Tensor) -> tuple[Any, ...]:
    """Return the atoms' last features. Those of the last edges and triplets are never read, and so None."""
    edges, triplets = _read_edges(g), _read_edges(lg)
    z = map_distinct(model.angle_embedding, cosines)
    x, pairs, others = x.clone(), list(model.alignn_layers), list(model.gcn_layers)
    for place, pair in enumerate(pairs, 1):
        is_read = place < len(pairs) or bool(others)
        x, y = pair.node_update.convolve(edges, x, y, update_edges=is_read, overwrite=True)
        if is_read:
            y, z = pair.edge_update.convolve(triplets, y, z, update_edges=place < len(pairs), overwrite=True)
    for place, layer in enumerate(others, 1):
        x, y = layer.convolve(edges, x, y, update_edges=place < len(others), overwrite=True)
    return x, None, None


def _unfused(model: Any) -> nn.Module:
    """Return a copy for TorchScript, with ALIGNN's own layers and the same parameters."""
    plain = copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})
    for owner in list(plain.modules()):
        for name, layer in owner._modules.items():
            if isinstance(layer, FusedLayer):
                setattr(owner, name, layer.original.train(layer.training))
    vars(plain).pop("forward", None)
    del plain.__prepare_scriptable__
    return plain
