"""The layers of ALIGNN's network. They compute again in the backward pass what ALIGNN would keep.

From the outside in:

- `fuse.py` puts the layers into ALIGNN's own models.
- `layers.py` has the modules, and `backends.py` chooses C++, Triton or torch for each call.
- `operators.py` has the forward and backward passes with their matrix products, and `autograd.py` joins
  them to autograd.
- `gating.py` has the formula, and computes all but its products in torch. `triton_backend.py` does the same
  on a GPU, and `csrc/cpu/gate.cpp` on a CPU.

Triton is imported at the first use on a GPU. DGL and ALIGNN are never imported.
"""

from lazygraph.alignn.conv.backends import backend_name
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.layers import Dense, EdgeGatedConv, Embedding, run_convolutions

__all__ = ["Dense", "EdgeGatedConv", "Edges", "Embedding", "backend_name", "run_convolutions"]
