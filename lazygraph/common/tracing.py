"""Whether a compiler or a tracer is reading the code, which then must not look at values."""

import torch

# Torch 2.2 cannot tell.
is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)
# Unlike `is_compiling`, this is false in an export that runs Python itself. Torch 2.2 has only the old name.
is_dynamo = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def is_recording() -> bool:
    """Whether `torch.export` or `make_fx` is running the code, on tensors that must not outlive the trace."""
    if is_dynamo():
        return _is_exporting()
    return any(torch._C._get_dispatch_mode(mode) is not None for mode in _MODES)
