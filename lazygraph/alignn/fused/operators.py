"""Operators that keep only their inputs. The derivative of one is another, so every order is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

# None stands for an output that was skipped, or for a gradient that is absent, which is not one of zeros.
Tensors = Sequence[Any]
Formula = Callable[..., Tensors]


class Operator:
    """A formula in plain torch. A subclass has a cheaper way to `run` it, and perhaps its derivative."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def __call__(self, *inputs: Tensor | None) -> Tensors:
        if _is_transformed(inputs):
            return self.formula(*inputs)
        return _Recomputed.apply(self, *inputs)

    def run(self, *inputs: Any) -> Tensors:
        return self.formula(*inputs)

    def derivative(self, wanted: Sequence[bool], slopes: Tensors) -> Operator:
        """Return the operator from the inputs and the outputs' slopes to the wanted inputs' gradients."""
        return Operator(differentiate(self.formula, wanted))


def differentiate(formula: Formula, wanted: Sequence[bool]) -> Formula:
    return partial(_pull_back, formula, wanted)


def _pull_back(formula: Formula, wanted: Sequence[bool], *arguments: Any) -> Tensors:
    inputs, slopes = list(arguments[: len(wanted)]), arguments[len(wanted) :]
    create_graph = torch.is_grad_enabled()
    places = [place for place, is_wanted in enumerate(wanted) if is_wanted]
    with torch.enable_grad():
        # One input may be computed from another. Aliases keep the derivatives partial.
        for place, tensor in enumerate(inputs):
            if tensor is not None:
                is_linked = create_graph and tensor.requires_grad
                inputs[place] = (
                    tensor.view_as(tensor) if is_linked else tensor.detach().requires_grad_(wanted[place])
                )
        pairs = [
            (output, slope)
            for output, slope in zip(formula(*inputs), slopes, strict=True)
            if slope is not None and output is not None and output.requires_grad
        ]
    found: dict[int, Tensor] = {}
    if pairs and places:
        outputs, slopes = zip(*pairs, strict=True)
        sources = [inputs[place] for place in places]
        gradients = torch.autograd.grad(
            outputs, sources, slopes, create_graph=create_graph, allow_unused=True
        )
        found = dict(zip(places, gradients, strict=True))
    return [found.get(place) for place in range(len(inputs))]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, *inputs: Any) -> tuple[Any, ...]:
        ctx.operator = operator
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return tuple(operator.run(*inputs))

    @staticmethod
    def backward(ctx: Any, *slopes: Any) -> tuple[Any, ...]:
        inputs = ctx.saved_tensors
        if all(slope is None for slope in slopes):
            return (None,) * (1 + len(inputs))
        nodes = (node for node, _ in ctx.next_functions)
        wanted = [tensor is not None and _is_awaited(next(nodes)) for tensor in inputs]
        return None, *ctx.operator.derivative(wanted, slopes)(*inputs, *slopes)


def _is_awaited(node: Any) -> bool:
    """Unlike `needs_input_grad`, this knows that forces need no gradients of the weights."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf that `torch.autograd.grad` was asked about
        return True


def _is_transformed(inputs: Tensors) -> bool:
    """Under `torch.func` or a vectorized Hessian, tensors have no memory that a kernel could read."""
    return torch._C._are_functorch_transforms_active() or not all(
        tensor is None or torch._C._has_storage(tensor) for tensor in inputs
    )
