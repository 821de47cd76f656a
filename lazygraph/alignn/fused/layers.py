"""The methods that fused modules have in place of ALIGNN's."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, silu

from lazygraph.alignn.fused import known
from lazygraph.alignn.fused.classes import Fused, plain_class
from lazygraph.alignn.fused.convolution import Weights, convolve
from lazygraph.alignn.fused.edges import Edges
from lazygraph.alignn.fused.repeats import map_distinct
from lazygraph.alignn.fused.rowwise import map_rows
from lazygraph.common.tracing import is_compiling


@dataclass
class _Pass:
    """What the layers share in one call of a model. A layer that is called alone takes no shortcut."""

    # The embedding and the convolutions of the line graph, if nothing else can see the triplets' features.
    private: list[nn.Module] = field(default_factory=list)
    # Convolutions whose new edge features nothing reads, and those whose new node features neither.
    unread: list[nn.Module] = field(default_factory=list)
    idle: list[nn.Module] = field(default_factory=list)
    # By the ids of what describes a graph. That is kept too, so that no id is used again.
    graphs: dict[tuple[int, ...], tuple[Edges, object]] = field(default_factory=dict)


_current: ContextVar[_Pass] = ContextVar("the pass of a fused model")


def layers_of(model: Any) -> tuple[list[Any], list[Any]]:
    """Return the convolutions of the graph and those of the line graph, each in the order of their use."""
    pairs = [pair for pair in model.alignn_layers if known.is_a(pair, *known.PAIRS)]
    return [pair.node_update for pair in pairs] + list(model.gcn_layers), [pair.edge_update for pair in pairs]


def _plan(model: Any, method: str) -> _Pass:
    """Hooks and layers may change at any time, so each call looks again at who could see what."""
    of_graph, of_line_graph = layers_of(model)
    layers = [model.angle_embedding, *of_graph, *of_line_graph]
    definition = getattr(plain_class(model), method)
    if (
        f"{definition.__module__}.{definition.__qualname__}".removesuffix(f".{method}")
        not in (known.DGL_MODEL, known.PURE_MODEL)
        or known.is_everything_watched()
        or len(of_line_graph) < len(model.alignn_layers)
        or len(set(layers)) < len(layers)
        or not all(isinstance(layer, Fused) for layer in layers)
        or any(known.is_watched(layer) for layer in [*layers, *model.alignn_layers])
    ):
        return _Pass()
    idle = [] if model.gcn_layers else of_line_graph[-1:]
    return _Pass([model.angle_embedding, *of_line_graph], of_graph[-1:] + of_line_graph[-1:], idle)


class Model(Fused):
    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._in_one_pass("forward", *arguments, **options)

    def _in_one_pass(self, method: str, *arguments: Any, **options: Any) -> Any:
        run = getattr(super(), method)
        if is_compiling():
            return run(*arguments, **options)
        token = _current.set(_plan(self, method))
        try:
            return run(*arguments, **options)
        finally:
            _current.reset(token)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the plain model, with the same parameters."""
        plain = copy.deepcopy(self, {id(tensor): tensor for tensor in [*self.parameters(), *self.buffers()]})
        for module in plain.modules():
            module.__class__ = plain_class(module)
        return plain


class PureModel(Model):
    def forward_tensors(self, *arguments: Any, **options: Any) -> Any:
        return self._in_one_pass("forward_tensors", *arguments, **options)


def _stays_plain(module: nn.Module, find_obstacle: Callable[[nn.Module], str | None]) -> bool:
    if is_compiling():  # A compiler fuses the plain formula in its own way.
        return True
    if obstacle := find_obstacle(module):
        warnings.warn(f"A fused {type(module).__name__} runs as ALIGNN's own, as {obstacle}.", stacklevel=1)
    return obstacle is not None


class AngleEmbedding(Fused):
    def forward(self: Any, input: Tensor) -> Any:
        if _stays_plain(self, known.embedding_obstacle):
            return nn.Sequential.forward(self, input)
        basis, *layers = self
        parts = [part for layer in layers for part in layer.layer[:2]]
        parameters = [tensor for part in parts for tensor in (part.weight, part.bias)]
        formula = partial(_embed, basis.gamma, [norm.eps for norm in parts[1::2]])

        def embed_all(cosines: Tensor) -> Tensor:
            return map_rows(formula, [cosines], [basis.centers, *parameters], len(parameters[-1]))

        embed = partial(map_distinct, embed_all, input)
        # The first layer calls it, because the model for DGL also embeds angles that it then throws away.
        return embed if self in _current.get(_Pass()).private else embed()


def _embed(gamma: float, epsilons: list[float], cosines: Tensor, centers: Tensor, *parameters: Tensor) -> Any:
    z = torch.exp(-gamma * (cosines.unsqueeze(1) - centers) ** 2)
    for k, eps in enumerate(epsilons):
        weight, bias, gain, shift = parameters[4 * k : 4 * k + 4]
        z = silu(layer_norm(linear(z, weight, bias), gain.shape, gain, shift, eps))
    return [z]


class _Convolution(Fused):
    def _convolve(
        self: Any,
        plain: Callable[..., Any],
        graph: tuple[Any, ...],
        read: Callable[[], Edges],
        x: Any,
        y: Any,
    ) -> Any:
        is_deferred = isinstance(y, partial)
        if _stays_plain(self, known.convolution_obstacle):
            return plain(x, y() if is_deferred else y)
        shared, key = _current.get(_Pass()), tuple(map(id, graph))
        if self in shared.idle:
            return None, None
        if key not in shared.graphs:
            shared.graphs[key] = read(), graph
        parts: list[Any] = [(part.weight, part.bias) for part in map(partial(getattr, self), known.PARTS)]
        return convolve(
            shared.graphs[key][0],
            x,
            y() if is_deferred else y,
            Weights._make([*parts, self.bn_edges.eps, self.bn_nodes.eps]),
            is_read=self not in shared.unread,
            is_spare=self in shared.private,
        )


class DglConvolution(_Convolution):
    def forward(self, g: Any, node_feats: Tensor, edge_feats: Tensor) -> Any:
        def read() -> Edges:
            sources, targets = g.edges(order="eid")
            return Edges(sources, targets, g.num_nodes())

        # Each layer gets a shallow copy of the graph, around the same index.
        return self._convolve(partial(super().forward, g), (g._graph,), read, node_feats, edge_feats)


class PureConvolution(_Convolution):
    def forward_tensors(self, src: Tensor, dst: Tensor, num_nodes: int, x: Tensor, y: Tensor) -> Any:
        plain = partial(plain_class(self).forward_tensors, self, src, dst, num_nodes)
        return self._convolve(plain, (src, dst), partial(Edges, src, dst, num_nodes), x, y)
