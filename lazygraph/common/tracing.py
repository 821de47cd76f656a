"""Whether a compiler or a tracer follows the code. Then nothing may read values behind torch's back."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazygraph.common.torch_versions import is_dynamo, is_exporting

_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def is_recording() -> bool:
    """Whether `torch.export` or `make_fx` is running the code, on tensors that must not outlive the trace."""
    if is_dynamo():
        return is_exporting()
    return any(torch._C._get_dispatch_mode(mode) is not None for mode in _MODES)


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it is of a subclass, such as the fake tensors that `torch.export` runs Python on."""
    return not is_dynamo() and type(tensor) is not Tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether the operations are being recorded, to run later on other values."""
    return (
        is_dynamo()
        or is_stand_in(tensor)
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
