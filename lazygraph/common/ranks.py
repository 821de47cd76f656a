"""Which of the training processes this is."""

from __future__ import annotations

import os

import torch.distributed as dist


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what is None from the process group, or before there is one from what `torchrun` sets."""
    if world_size == 1 and rank is None:
        return 0, 1
    if dist.is_available() and dist.is_initialized():
        found = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif rank is None and world_size is not None:
        raise ValueError(
            f"world_size is {world_size}, but no process group says which rank this is. Pass rank."
        )
    else:
        found = 0, 1
    rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}, but must be from 0 to below world_size, which is {world_size}.")
    return rank, world_size
