"""TF32, in which a GPU multiplies float32 matrices faster, with about three significant digits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lazygraph.common.torch_versions import tf32_setting


def has_tf32(device: torch.device) -> bool:
    """Tell whether this is an NVIDIA GPU from Ampere on."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
    )


@contextmanager
def tf32_products(is_enabled: bool) -> Iterator[None]:
    """Turn TF32 on or off within the block, for all threads, whatever the program has set."""
    settings = torch.backends.cuda.matmul
    name, value = tf32_setting(is_enabled)
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)
