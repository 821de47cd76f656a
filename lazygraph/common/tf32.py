"""TF32, in which a GPU multiplies float32 matrices faster, with about three significant digits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def has_tf32(device: torch.device) -> bool:
    """Tell whether this is an NVIDIA GPU from Ampere on."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
    )


@contextmanager
def tf32_products(is_enabled: bool) -> Iterator[None]:
    """Turn TF32 on or off within the block, for all threads, whatever the program has set."""
    settings = torch.backends.cuda.matmul
    value: str | bool
    # From torch 2.9 on, reading the older setting raises once a program has used the newer.
    if hasattr(settings, "fp32_precision"):
        name, value = "fp32_precision", "tf32" if is_enabled else "ieee"
    else:
        name, value = "allow_tf32", is_enabled
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)
