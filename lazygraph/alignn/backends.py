"""The two kinds of graph that ALIGNN's models take: DGL's, and its own of pure torch."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from lazygraph.engine.dispatch import default_gpu
from lazygraph.errors import check_choice, needs_extra
from lazygraph.graph import dgl

Backend = Literal["dgl", "torch"]


def choose_backend(name: str) -> Backend:
    check_choice("backend", name, ("auto", "dgl", "torch"))
    if name != "torch":
        try:
            dgl.import_dgl()
        except dgl.DGLImportError as error:
            if name == "dgl":
                raise
            if error.name != "dgl":
                warnings.warn(f"{error} Until then the graphs are pure torch.", stacklevel=3)
        else:
            return "dgl"
    with needs_extra("alignn"):
        import alignn.torch_graph_builder  # noqa: F401
    return "torch"


def default_device(backend: Backend) -> torch.device | None:
    """Return the CPU if DGL cannot use the GPU, or else None, which leaves the choice to the builder."""
    if backend == "torch" or (gpu := default_gpu()) is None or dgl.runs_on(gpu):
        return None
    # Not a RuntimeWarning, since ALIGNN's trainer hides all of those.
    warnings.warn(
        f"lazygraph builds on the CPU, because {dgl.WITHOUT_CUDA}, or pass backend='torch'.",
        stacklevel=1,
    )
    return torch.device("cpu")


def batch_maker(backend: Backend) -> Callable[..., Any]:
    return dgl.make_batch if backend == "dgl" else _make_torch_batch


def _make_torch_batch(
    index: Tensor,
    num_nodes: Tensor,
    num_edges: Tensor,
    ndata: Mapping[str, Tensor],
    edata: Mapping[str, Tensor],
) -> Any:
    from alignn.torch_graph_builder import TorchGraph

    size = len(next(iter(ndata.values())))
    return TorchGraph(size, index[0], index[1], dict(ndata), dict(edata), num_nodes, num_edges)
