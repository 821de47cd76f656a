"""Joins a fused layer to autograd.

The layer's own passes give its first and second derivatives. Autograd gets all others from its formula.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.conv.gating import Backend
from lazygraph.common.torch_versions import autocast_dtype, is_graph_retained

# None stands for an output that was skipped, or for a gradient that is absent, which is not one of zeros.
Tensors = Sequence[Any]


class Saved(NamedTuple):
    """What a backward pass reads."""

    inputs: Tensors
    sums: Any
    grad_outputs: Tensors
    wanted: Sequence[bool]  # for each result of the pass, whether anything reads it


@dataclass(kw_only=True)
class Operator(ABC):
    """One call of a layer. It keeps only its inputs and its last output, the sums, for the backward pass.

    The first `num_features` inputs have a row for each node or edge, and the others are parameters. The
    passes run without autocast. `is_last_use` tells one that no later pass needs the inputs.
    """

    num_features: ClassVar[int]
    backend: Backend
    autocast: torch.dtype | None
    casts: Tensors = field(default=(), init=False)  # inputs in the products' type, for the next pass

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
        """Return the gradients of all that `backward` read, which a loss on forces needs.

        Second derivatives are symmetric. So take the gradients of the features' gradients as a direction
        in which the features move. What is sought is then the tangents of `backward` and of `forward`.
        """

    def replay(self, *inputs: Any) -> Tensors:
        """Run the formula under the autocast of the forward pass."""
        with autocast(inputs[0], self.autocast):
            return self.formula(*inputs)


class _Forward(torch.autograd.Function):
    """Runs `Operator.forward`. Its derivative is `_Backward`."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *inputs: Any) -> tuple[Any, ...]:
        ctx.operator = operator
        outputs = operator.forward(inputs, is_last_use=False)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, outputs[-1])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        *inputs, sums = ctx.saved_tensors
        wanted = _find_wanted(ctx, inputs)
        if grads[0] is None or _is_transformed(grads):
            return None, *_differentiate(ctx.operator.replay, inputs, grads, wanted)
        is_last_use = not (torch.is_grad_enabled() or is_graph_retained())
        with autocast(inputs[0], None):
            tensors = *inputs, sums, *_make_readable(grads)
            return None, *_Backward.apply(ctx.operator, wanted, is_last_use, *tensors)


class _Backward(torch.autograd.Function):
    """Runs `Operator.backward` on the inputs, the sums and the outputs' gradients, in that order.

    The gradient of the sums goes on to `_Forward`, whose backward pass runs anyway.
    """

    @staticmethod
    def forward(ctx: Any, operator: Operator, wanted: list[bool], is_last_use: bool, *tensors: Any) -> Any:
        ctx.operator, ctx.wanted = operator, wanted
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        saved = Saved(*_split(tensors, len(wanted)), wanted)
        return _keep_wanted(operator.backward(saved, is_last_use), wanted)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        operator, tensors, num_inputs = ctx.operator, ctx.saved_tensors, len(ctx.wanted)
        saved = Saved(*_split(tensors, num_inputs), _find_wanted(ctx, tensors))
        is_given = [tangent is not None for tangent in tangents]
        only_features_move = any(is_given) and not any(is_given[operator.num_features :])
        if only_features_move and not torch.is_grad_enabled() and not _is_transformed(tangents):
            with autocast(tensors[0], None):
                grads = operator.double_backward(saved, _make_readable(tangents))
            return None, None, None, *_keep_wanted(grads, saved.wanted)

        def backward(*arguments: Any) -> Tensors:
            return _differentiate(operator.replay, arguments[:num_inputs], arguments[num_inputs:], ctx.wanted)

        # The formula computes the sums from the inputs, so they get no gradient of their own.
        wanted_inputs, _, wanted_grad_outputs = _split(saved.wanted, num_inputs)
        arguments, wanted = [*saved.inputs, *saved.grad_outputs], [*wanted_inputs, *wanted_grad_outputs]
        grads = _differentiate(backward, arguments, tangents, wanted)
        return None, None, None, *grads[:num_inputs], None, *grads[num_inputs:]


def _split(items: Sequence[Any], num_inputs: int) -> tuple[Sequence[Any], Any, Sequence[Any]]:
    """Return the items that stand for `_Backward`'s inputs, sums and outputs' gradients."""
    return items[:num_inputs], items[num_inputs], items[num_inputs + 1 :]


def _differentiate(
    formula: Callable[..., Tensors], inputs: Tensors, grad_outputs: Tensors, wanted: Sequence[bool]
) -> Tensors:
    """Return the wanted gradients of a formula's inputs, by running it under autograd."""
    create_graph = torch.is_grad_enabled()
    if not any(wanted) or all(grad is None for grad in grad_outputs):
        return [None] * len(inputs)
    inputs = list(inputs)
    with torch.enable_grad():
        # One input may be computed from another. Aliases keep the derivatives partial.
        for place, tensor in enumerate(inputs):
            if tensor is not None and create_graph and tensor.requires_grad:
                inputs[place] = tensor.view_as(tensor)
            elif tensor is not None:
                inputs[place] = tensor.detach().requires_grad_(wanted[place])
        pairs = zip(formula(*inputs), grad_outputs, strict=True)
    used = [(out, grad) for out, grad in pairs if grad is not None and out is not None and out.requires_grad]
    if not used:
        return [None] * len(inputs)
    outputs, grads = zip(*used, strict=True)
    sources = list(compress(inputs, wanted))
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


def _keep_wanted(grads: Tensors, wanted: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True))


def _make_readable(grads: Tensors) -> Tensors:
    """Lay gradients out for a kernel. Autograd's zeros may have no memory at all."""
    grads = [it.new_zeros(it.shape) if it is not None and it._is_zerotensor() else it for it in grads]
    return [None if grad is None else grad.contiguous() for grad in grads]


def _is_transformed(tensors: Tensors) -> bool:
    """Tell whether `torch.func` or a vectorized Hessian has left no memory that a kernel could read."""
    return torch._C._are_functorch_transforms_active() or not all(
        tensor is None or torch._C._has_storage(tensor) for tensor in tensors
    )


def autocast(like: Tensor, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Turn autocast on for this tensor's device, or with None turn it off."""
    if dtype is None and autocast_dtype(like) is None:
        return nullcontext()
    # The cache would keep a cast that was made without gradients.
    return torch.autocast(like.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which numbers of this type are summed: float32 at least."""
    return torch.promote_types(dtype, torch.float32)
