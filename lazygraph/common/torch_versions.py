"""What depends on torch's release or on its private functions: tracing, autocast, pinning and the like.

Every release from 2.2 on is served, because DGL holds its users to the older ones.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils.data._utils.pin_memory import pin_memory

HAS_PYTREE_KEYS = "flatten_with_keys_fn" in inspect.signature(pytree.register_pytree_node).parameters  # 2.3
HAS_CUSTOM_OP = hasattr(torch.library, "custom_op")  # 2.4

# Unlike `is_compiling`, this is false in an export that runs Python itself. Torch 2.2 has only its old name.
is_dynamo = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
is_compiling = getattr(torch.compiler, "is_compiling", is_dynamo)
is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)

# Whether another backward pass may follow this one. Older releases do not say.
is_graph_retained = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)

_RECORDING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def is_recording() -> bool:
    """Whether `torch.export` or `make_fx` is running the code, on tensors that must not outlive the trace."""
    if is_dynamo():
        return is_exporting()
    return any(torch._C._get_dispatch_mode(mode) is not None for mode in _RECORDING_MODES)


def may_be_fake(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass, as the fake tensors are that `torch.export` runs Python on."""
    return not is_dynamo() and type(tensor) is not Tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether the operations are being recorded, to run later on other values."""
    return (
        is_dynamo()
        or may_be_fake(tensor)
        or torch.jit.is_tracing()
        # The two ways of make_fx.
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_addressable(tensor: Tensor) -> bool:
    """Whether a kernel may take its address: no derivative is wanted, and nothing watches the operations."""
    return not (
        is_traced(tensor)
        or (tensor.requires_grad and torch.is_grad_enabled())
        or torch._C._are_functorch_transforms_active()
        or torch._is_functional_tensor(tensor)
        or torch._C._len_torch_dispatch_stack() > 0
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor._is_zerotensor()  # autograd's zeros, which have no memory
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """Return the type in which autocast would now multiply this tensor, or None if it would not step in."""
    if like.dtype == torch.float64:
        return None
    if hasattr(torch, "get_autocast_dtype"):  # 2.4
        kind = like.device.type
        is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    if like.is_cuda:
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if like.is_cpu and torch.is_autocast_cpu_enabled() else None


def memory_fraction(device: torch.device) -> float:
    """Return the share of a GPU's memory that this process may use, or 1 if torch cannot tell."""
    if hasattr(torch.cuda, "get_per_process_memory_fraction"):
        return torch.cuda.get_per_process_memory_fraction(device)
    return 1.0


def tf32_setting(is_enabled: bool) -> tuple[str, str | bool]:
    """Return the attribute of `torch.backends.cuda.matmul` that turns TF32 on or off, and its value."""
    # From torch 2.9 on, reading the older setting raises once a program has used the newer.
    if hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        return "fp32_precision", "tf32" if is_enabled else "ieee"
    return "allow_tf32", is_enabled


@cache
def lets_containers_pin_themselves() -> bool:
    """Whether a `DataLoader` calls a tuple's own `pin_memory`. Older releases go straight to its tensors."""

    class Probe(tuple[Any, ...]):
        def pin_memory(self) -> Any:
            return self

    probe = Probe()
    return pin_memory(probe) is probe


def shield_from_pinning(part: Any) -> Any:
    """Return a tensor, or a batch of PyG or MACE, in a form that those older releases do not pin."""
    if isinstance(part, Tensor):
        return part.as_subclass(_Shielded)
    return part.apply(shield_from_pinning) if hasattr(part, "pin_memory") else part


class _Shielded(Tensor):
    """A tensor on which every operation, pinning included, gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def pin_memory(self, device: Any = None) -> Tensor:
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()
