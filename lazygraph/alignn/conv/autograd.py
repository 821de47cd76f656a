"""Joins a fused layer to autograd. Its passes give two orders of derivatives, and its formula the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch

from lazygraph.common.torch_versions import autocast_dtype, is_graph_retained

# None stands for an output that was skipped, or for a gradient that is absent, which is not one of zeros.
Tensors = Sequence[Any]


class Saved(NamedTuple):
    """What a backward pass reads. `grads` are those of the outputs, and `wanted` marks its own results."""

    inputs: Tensors
    sums: Any
    grads: Tensors
    wanted: Sequence[bool]


@dataclass
class Operator(ABC):
    """One call of a layer. It keeps only its inputs and its last output, the sums, for the backward pass.

    The first `num_features` inputs have a row for each node or edge, and the others are parameters. The
    passes run without autocast. `is_last_use` tells one that no later pass needs the inputs.
    """

    num_features: ClassVar[int]
    backend: ModuleType
    autocast: torch.dtype | None
    casts: Tensors = field(default=(), init=False)  # of some inputs, for the next pass

    def __call__(self, *inputs: Any) -> Tensors:
        if _is_transformed(inputs):
            return self.formula(*inputs)
        with autocast(inputs[0], None):
            if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in inputs):
                return _Forward.apply(self, *inputs)
            return self.forward(inputs, is_last_use=True)

    @abstractmethod
    def formula(self, *inputs: Any) -> Tensors:
        """Return the outputs in plain torch."""

    @abstractmethod
    def forward(self, inputs: Tensors, is_last_use: bool) -> Tensors:
        """Return the outputs."""

    @abstractmethod
    def backward(self, saved: Saved, is_last_use: bool) -> Tensors:
        """Return the gradients of the inputs."""

    @abstractmethod
    def double_backward(self, saved: Saved, tangents: Tensors) -> Tensors:
        """Return the gradients of `backward`'s inputs, sums and grads, as a loss on forces needs them.

        Second derivatives are symmetric. So take the gradients of the features' gradients as a direction
        in which the features move. What is sought is then the tangents of `backward` and of `forward`.
        """

    def replay(self, *inputs: Any) -> Tensors:
        """Run the formula under the autocast of the forward pass."""
        with autocast(inputs[0], self.autocast):
            return self.formula(*inputs)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, *inputs: Any) -> tuple[Any, ...]:
        ctx.operator, outputs = operator, operator.forward(inputs, is_last_use=False)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, outputs[-1])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        *inputs, sums = ctx.saved_tensors
        wanted = _find_wanted(ctx, inputs)
        if grads[0] is None or _is_transformed(grads):
            return None, *_pull_back(ctx.operator.replay, wanted, *inputs, *grads)
        is_last_use = not (torch.is_grad_enabled() or is_graph_retained())
        with autocast(inputs[0], None):
            return None, *_Backward.apply(ctx.operator, wanted, is_last_use, *inputs, sums, *_readable(grads))


class _Backward(torch.autograd.Function):
    """The sums count as an input. Their gradient goes on to `_Forward`, whose backward pass runs anyway."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, wanted: list[bool], is_last_use: bool, *tensors: Any) -> Any:
        ctx.operator, ctx.wanted, count = operator, wanted, len(wanted)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        saved = Saved(tensors[:count], tensors[count], tensors[count + 1 :], wanted)
        return _only(operator.backward(saved, is_last_use), wanted)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        operator, tensors, count = ctx.operator, ctx.saved_tensors, len(ctx.wanted)
        saved = Saved(tensors[:count], tensors[count], tensors[count + 1 :], _find_wanted(ctx, tensors))
        moves = [tangent is not None for tangent in tangents]
        is_usual = any(moves) and not any(moves[operator.num_features :]) and not _is_transformed(tangents)
        if is_usual and not torch.is_grad_enabled():
            with autocast(tensors[0], None):
                found = _only(operator.double_backward(saved, _readable(tangents)), saved.wanted)
            return None, None, None, *found
        # The formula computes the sums from the inputs, so they get no gradient of their own.
        backward = partial(_pull_back, operator.replay, ctx.wanted)
        wanted = [*saved.wanted[:count], *saved.wanted[count + 1 :]]
        rest = _pull_back(backward, wanted, *saved.inputs, *saved.grads, *tangents)
        return None, None, None, *rest[:count], None, *rest[count:]


def _pull_back(formula: Callable[..., Tensors], wanted: Sequence[bool], *arguments: Any) -> Tensors:
    """Return the gradients of a formula's inputs. The arguments are those, and its outputs' gradients."""
    inputs, grads = list(arguments[: len(wanted)]), arguments[len(wanted) :]
    create_graph = torch.is_grad_enabled()
    if not any(wanted) or all(grad is None for grad in grads):
        return [None] * len(inputs)
    with torch.enable_grad():
        # One input may be computed from another. Aliases keep the derivatives partial.
        for place, tensor in enumerate(inputs):
            if tensor is not None and create_graph and tensor.requires_grad:
                inputs[place] = tensor.view_as(tensor)
            elif tensor is not None:
                inputs[place] = tensor.detach().requires_grad_(wanted[place])
        pairs = zip(formula(*inputs), grads, strict=True)
    used = [(out, grad) for out, grad in pairs if grad is not None and out is not None and out.requires_grad]
    if not used:
        return [None] * len(inputs)
    (outputs, grads), sources = zip(*used, strict=True), list(compress(inputs, wanted))
    found = iter(torch.autograd.grad(outputs, sources, grads, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _find_wanted(ctx: Any, tensors: Tensors) -> list[bool]:
    """Mark the gradients that this pass needs. For forces, `needs_input_grad` would mark the parameters."""

    def will_run(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # for a leaf that `torch.autograd.grad` was asked about
            return True

    nodes = (node for node, _ in ctx.next_functions)
    return [tensor is not None and will_run(next(nodes)) for tensor in tensors]


def _only(grads: Tensors, wanted: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True))


def _readable(grads: Tensors) -> Tensors:
    """Lay gradients out for a kernel. Autograd's zeros may have no memory at all."""
    grads = [it.new_zeros(it.shape) if it is not None and it._is_zerotensor() else it for it in grads]
    return [None if grad is None else grad.contiguous() for grad in grads]


def _is_transformed(tensors: Tensors) -> bool:
    """Tell whether `torch.func` or a vectorized Hessian has left no memory that a kernel could read."""
    return torch._C._are_functorch_transforms_active() or not all(
        tensor is None or torch._C._has_storage(tensor) for tensor in tensors
    )


def autocast(like: Any, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Turn autocast on for this tensor's device, or with None turn it off."""
    if dtype is None and autocast_dtype(like) is None:
        return nullcontext()
    # The cache would keep a cast that was made without gradients.
    return torch.autocast(like.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type for sums."""
    return torch.promote_types(dtype, torch.float32)
