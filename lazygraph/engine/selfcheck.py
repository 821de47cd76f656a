"""Small builds that compare the kernels with the CPU, since nobody may have tried them on this GPU."""

from subprocess import CalledProcessError

import numpy as np
import torch
from numpy.typing import NDArray

from lazygraph.engine.job import CPU, Capacity, Engine, Fields, FlatRule, Job, Stage
from lazygraph.engine.symmetry import find_classes
from lazygraph.errors import LazygraphError
from lazygraph.rules import LineGraph, Nearest, Radius, Voronoi

# With 13³ atoms a cell needs a cell list, and a running sum more than one tile.
_LARGE, _SMALL = 13, 2
_OF_EDGES = ("edge_index", "shifts", "vectors", "distances", "face_areas")

Arrays = dict[str, NDArray[np.generic]]


def check_search(engine: Engine, reference: Engine, device: torch.device) -> None:
    """Raise unless every CUDA kernel gives the reference's results. It needs no Triton."""
    pairs = Radius(2.5, pairs={("H", "He"): 4.0, ("Li", "Be"): 1.0})
    numbers, positions, cell, pbc, ptr = _sample(_SMALL)
    crystals = [numbers, positions, cell, torch.ones_like(pbc), ptr]
    for geometry, job in (
        (_sample(_LARGE), _job(Nearest(2), LineGraph())),
        (_sample(_SMALL), _job(pairs, None)._replace(capacity=Capacity(100, 0))),
        (crystals, _job(Voronoi(), LineGraph())),
    ):
        expected = _build(reference, geometry, job, Stage.FILL)
        _compare(_build(engine, geometry, job._replace(device=device), Stage.FILL), expected)
    graph = reference.run(_symmetric_sample(), [], _job(Nearest(2), LineGraph()), Stage.EXPAND)[0]
    _compare(_classes(engine, graph, device), _classes(reference, graph, CPU))


def check_triplets(engine: Engine, reference: Engine, device: torch.device) -> None:
    """Raise unless Triton gives the reference's triplets, through its JIT and then when launched directly."""
    job = _job(Nearest(2), LineGraph())
    # The second differs, or it could pass on what the first left in memory.
    for geometry in (_sample(_SMALL), _sample(_SMALL + 1)):
        expected = _build(reference, geometry, job, Stage.EXPAND)
        _compare(_build(engine, geometry, job._replace(device=device), Stage.EXPAND), expected)


def raise_if_out_of_memory(error: Exception) -> None:
    """Pass on a lack of memory, which says nothing about the kernels and must not be remembered."""
    # The driver, Triton and torch's first call on a GPU each report it as a plain RuntimeError.
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or "out of memory" in str(error):
        raise error


def describe_failure(error: Exception) -> str:
    """Return an error as a clause of a warning."""
    return str(error).rstrip(".") if isinstance(error, LazygraphError) else f"{type(error).__name__}: {error}"


def describe_triton_failure(error: Exception) -> str:
    """Say why a Triton kernel failed its self-check, and what to do."""
    failure = f"Triton failed its self-check ({describe_failure(error)})"
    if isinstance(error, LazygraphError):
        return failure
    if isinstance(error, ModuleNotFoundError):
        return f"{failure}: install triton"
    # Triton compiles its launcher with the system's compiler.
    if isinstance(error, CalledProcessError) or "C compiler" in str(error):
        return f"{failure}: install a C compiler and Python's headers"
    return (
        f"{failure}: Triton may be too new for this GPU or its driver. "
        "Update the driver, or install the release of triton that your torch requires"
    )


def _job(neighbors: Radius | Nearest | Voronoi, line_graph: LineGraph | None) -> Job:
    return Job(
        FlatRule.from_rules(neighbors, line_graph), CPU, torch.float32, torch.int64, 1, max_bytes=2**30
    )


def _sample(side: int) -> list[torch.Tensor]:
    """Return a skewed crystal of side³ displaced atoms, a sheet with one atom in its cell, and a molecule."""
    skew = np.array([[2.5, 0, 0], [0.4, 2.4, 0], [-0.3, 0.5, 2.6]])
    sites = np.indices((side,) * 3).reshape(3, -1).T
    positions = np.concatenate([(sites[:, :, None] * skew).sum(1), skew[:1], skew])
    positions += 0.3 * np.sin(np.arange(positions.size) ** 2.0).reshape(-1, 3)
    pbc = np.array([[True] * 3, [True, True, False], [False] * 3])
    ptr = np.cumsum([0, len(sites), 1, 3])
    arrays = np.arange(len(positions)) % 90 + 1, positions, np.stack([side * skew, skew, 3 * skew]), pbc, ptr
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]


def _symmetric_sample() -> list[torch.Tensor]:
    """Return a cubic crystal with one foreign atom and errors of rounding, and a straight molecule."""
    sites = np.indices((5, 5, 5)).reshape(3, -1).T
    positions = 2.5 * np.concatenate([sites, sites[:3]])
    positions += 1e-6 * np.sin(np.arange(positions.size) ** 2.0).reshape(-1, 3)
    numbers = np.full(len(positions), 6)
    numbers[0] = 7
    cells, pbc = np.stack([12.5 * np.eye(3), np.zeros((3, 3))]), np.array([[True] * 3, [False] * 3])
    arrays = numbers, positions, cells, pbc, np.cumsum([0, len(sites), 3])
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]


def _classes(engine: Engine, graph: Fields, device: torch.device) -> Arrays:
    """Return the arrays of the classes that the engine finds, under names for a message."""
    graph = {name: tensor.to(device) for name, tensor in graph.items()}
    columns = {"atom": graph["positions"][:, :1] < 1}
    return {
        f"{kind} classes' {name}": tensor.numpy(force=True)
        for kind, classes in find_classes(engine, graph, columns, 1e-4, threads=1).items()
        for name, tensor in classes._asdict().items()
    }


def _build(engine: Engine, geometry: list[torch.Tensor], job: Job, stage: Stage) -> Arrays:
    """Return the arrays with the edges sorted, since the order within a centre is each engine's own."""
    fields, _ = engine.run(geometry, [], job, stage)
    arrays = {name: tensor.numpy(force=True) for name, tensor in fields.items()}
    arrays["edge_index"] = arrays["edge_index"].T
    order = np.lexsort([*arrays["shifts"].T, *arrays["edge_index"].T])
    if "links" in arrays:
        first, skipped, end = arrays["links"].ravel()[: 3 * len(order)].reshape(3, -1)
        rank = np.append(np.argsort(order), -1)
        links = np.stack([first, rank[skipped.clip(0, len(order))], np.diff(end, prepend=0)], axis=1)
        arrays["links"] = links[order]
    return arrays | {name: arrays[name][order] for name in _OF_EDGES if name in arrays}


def _compare(found: Arrays, expected: Arrays) -> None:
    for name, values in expected.items():
        # Only Triton rounds in its own way.
        tolerance = 1e-5 if name == "cosines" else 0
        if found[name].shape != values.shape or not np.allclose(found[name], values, 0, tolerance):
            raise LazygraphError(f"`{name}` differs from the CPU's in a small build. Please report this GPU.")
