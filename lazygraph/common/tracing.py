"""Whether `torch.compile` is reading the code, which then must not look at values."""

import torch

# Torch 2.2 cannot tell.
is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)
