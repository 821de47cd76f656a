"""`GraphBuilder`: structures in, a `Graph` out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from lazygraph.common.torch_versions import is_compiling
from lazygraph.engine import dispatch
from lazygraph.engine.given_edges import build_on_edges
from lazygraph.engine.job import CUTOFF_SLACK, Capacity, FlatRule, Job
from lazygraph.engine.limits import explain_out_of_memory
from lazygraph.engine.padded import build_padded
from lazygraph.engine.symmetry import check_tolerance, count_classes
from lazygraph.engine.tensors import requires_gradients
from lazygraph.errors import GraphTooLargeError, check_choice, check_whole_number, taken_from
from lazygraph.graph import Graph
from lazygraph.graph.core import DEFAULT_TOLERANCE
from lazygraph.graph.featurizer import FeatureError, Features, Featurizer, check_callable, remember_on_host
from lazygraph.graph.geometry import attach_gradients
from lazygraph.rules import LineGraph, Nearest, Radius, Voronoi
from lazygraph.structures import Structures
from lazygraph.structures.core import gather_objects
from lazygraph.structures.datasets import gather_in_chunks, map_chunks

__all__ = ["GraphBuilder"]

_DTYPES = (None, torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MAX_THREADS = 1024
_MAX_CAPACITY = 2**48
_OUT_OF_MEMORY = (MemoryError, torch.cuda.OutOfMemoryError)


class Counts(NamedTuple):
    """The size of each structure's graph, as (B,) int64 tensors on the CPU."""

    num_atoms: Tensor
    num_edges: Tensor
    num_triplets: Tensor


class Collate(Protocol):
    """What `Loader` and `BudgetSampler` ask of a collate function. A builder and each adapter's offer it all.

    A plain function will do for a `Loader`, which then builds with the current GPU.
    """

    @property
    def device(self) -> torch.device | None:
        """Where it builds. None is the current GPU, or else the CPU."""

    @property
    def line_graph(self) -> LineGraph | None:
        """None if it makes no triplets, so that a budget of them would limit nothing."""

    def count(self, structures: Any) -> Counts:
        """Return each structure's atoms, edges and triplets, without building."""

    def __call__(self, items: Any) -> Any: ...


class GraphBuilder:
    """Builds the graph and line graph of a batch. Use it as a `collate_fn`, or call it directly.

    A builder is picklable, and safe to call from several threads. In a `DataLoader`'s worker it builds on the
    CPU with one thread, whatever its `device`.

    Args:
        neighbors: which pairs of atoms are edges.
        line_graph: which pairs of edges are triplets; None for no line graph.
        atom_features, edge_features, triplet_features, structure_features: name -> a callable from the
            `Graph` to a tensor with a row for each. They run in this order, and can read earlier ones.
        defer_features: leaves the features to `Graph.with_geometry`, which would compute them again anyway.
        symmetry: returns each graph's `reduce_symmetry(symmetry_tolerance)`, a `ReducedGraph`.
        transforms: callables from `Structures` to `Structures`, which run in order before the search.
        device: where to build. None is the current CUDA device at each call, or else the CPU.
        dtype: of the geometry and the features. None is torch's default. Edges are decided in float64
            regardless.
        label_dtype: of floating-point properties: float32 or float64. None is `dtype`, but at least float32.
        index_dtype: of `edge_index`, `triplet_index` and `batch`: int64 or int32.
        threads: for the CPU. None is `torch.get_num_threads()`.
        max_bytes: the most that one batch's edges and triplets may take. None is half of the device's memory,
            or of the cgroup's limit.
    """

    def __init__(
        self,
        neighbors: Radius | Nearest | Voronoi,
        line_graph: LineGraph | None = None,
        *,
        atom_features: Features | None = None,
        edge_features: Features | None = None,
        triplet_features: Features | None = None,
        structure_features: Features | None = None,
        defer_features: bool = False,
        symmetry: bool = False,
        symmetry_tolerance: float = DEFAULT_TOLERANCE,
        transforms: Iterable[Callable[[Structures], Structures]] = (),
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        label_dtype: torch.dtype | None = None,
        index_dtype: torch.dtype = torch.int64,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        check_choice("defer_features", defer_features, (True, False))
        check_choice("symmetry", symmetry, (True, False))
        check_tolerance("symmetry_tolerance", symmetry_tolerance)
        if symmetry and defer_features:
            raise ValueError(
                "symmetry and defer_features exclude each other, as a reduced graph has no positions. "
                "For forces, leave symmetry out, and call reduce_symmetry in the model."
            )
        check_choice("dtype", dtype, _DTYPES)
        check_choice("label_dtype", label_dtype, (None, torch.float32, torch.float64))
        check_choice("index_dtype", index_dtype, (torch.int64, torch.int32))
        if threads is not None:
            check_whole_number("threads", threads, highest=_MAX_THREADS)
        if max_bytes is not None and not (isinstance(max_bytes, Real) and max_bytes > 0):
            raise ValueError(f"max_bytes is {max_bytes!r}, but must be a number of bytes above zero.")
        self._rule = FlatRule.from_rules(neighbors, line_graph)
        self._neighbors, self._line_graph = neighbors, line_graph
        if triplet_features and line_graph is None:
            raise FeatureError(f"The triplet features {triplet_features} need triplets. Pass LineGraph().")
        kinds = {
            "atom": atom_features,
            "edge": edge_features,
            "triplet": triplet_features,
            "structure": structure_features,
        }
        features = {kind: named for kind, named in kinds.items() if named}
        self._featurizer = Featurizer(features) if features else None
        if self._featurizer is not None and isinstance(neighbors, Radius):
            self._featurizer.warn_of_wide_envelopes(neighbors._shortest_cutoff() + CUTOFF_SLACK)
        self.defer_features = defer_features
        self.symmetry, self.symmetry_tolerance = symmetry, symmetry_tolerance
        if not isinstance(transforms, Iterable):
            raise TypeError(f"transforms is {transforms!r}, but must be a list of transforms.")
        self.transforms = tuple(transforms)
        for index, transform in enumerate(self.transforms):
            check_callable(f"Transform {index}", transform)
        self.device = None if device is None else dispatch.parse_device(device)
        self.dtype = dtype
        self.label_dtype = label_dtype
        self.index_dtype = index_dtype
        self.threads = threads
        self.max_bytes = max_bytes if isinstance(max_bytes, int | None) else float(max_bytes)

    @property
    def neighbors(self) -> Radius | Nearest | Voronoi:
        return self._neighbors

    @property
    def line_graph(self) -> LineGraph | None:
        return self._line_graph

    def __repr__(self) -> str:
        return f"GraphBuilder({self.neighbors}, {self.line_graph}, device={self.device}, dtype={self.dtype})"

    def __call__(self, items: Any) -> Graph:
        """Build the graph of a `Structures`, or of anything that `Structures.from_objects` takes."""
        structures = self._transform(gather_objects(items))
        job = self._job()
        try:
            return self._build_with(dispatch.build, structures, job)
        except GraphTooLargeError:
            raise
        except _OUT_OF_MEMORY:
            pass  # leaving the handler frees what the failed build had allocated
        counts = None
        with suppress(*_OUT_OF_MEMORY):
            counts = self._count(structures)
        raise explain_out_of_memory(structures, counts, job)

    def padded(self, structures: Any, *, max_edges: int, max_triplets: int | None = None) -> Graph:
        """Build a graph of fixed shapes, for CUDA graphs and `torch.compile`.

        It has exactly `max_edges` edges and `max_triplets` triplets. The spare ones belong to one more
        structure of one atom, last in the batch, whose labels are zero. That needs at least one edge.

        For structures on the GPU this never waits for it, so it raises nothing about their values or their
        size. A batch that does not fit or is refused has NaN as its geometry, and `Graph.check` says why.
        The built-in transforms draw on the host, so they do wait, and cannot be captured or compiled.
        `Radius` with `pairs` waits too, if the structures have mixed sites.
        """
        if self.symmetry:
            raise ValueError("A reduced graph has no fixed shapes. To pad, make a builder without symmetry.")
        check_whole_number("max_edges", max_edges, highest=_MAX_CAPACITY)
        if (max_triplets is None) != (self._line_graph is None):
            raise ValueError(
                f"max_triplets is {max_triplets!r}, but must be given with a LineGraph, and only then."
            )
        if max_triplets is not None:
            check_whole_number("max_triplets", max_triplets, lowest=0, highest=_MAX_CAPACITY)
        job = self._job(Capacity(int(max_edges), int(max_triplets or 0)))
        return self._build_with(build_padded, self._transform(gather_objects(structures)), job)

    def from_edges(
        self, structures: Any, edge_index: Tensor | ArrayLike, shifts: Tensor | ArrayLike
    ) -> Graph:
        """Build the graph of a list of edges from outside, such as a simulation program's.

        Every edge is kept, whatever the builder's `neighbors`, and no transform is applied. The edges come
        back grouped by centre, and otherwise in their order.

        Args:
            structures: whatever a call takes.
            edge_index: (2, E) centres and neighbors, numbered through the batch, in any order.
            shifts: (E, 3) whole numbers of cell vectors, for the positions as given.
        """
        build = partial(build_on_edges, edge_index, shifts)
        return self._build_with(build, gather_objects(structures), self._job())

    def without_transforms(self) -> GraphBuilder:
        """Return a builder of the same graphs and features that leaves the atoms alone, for evaluation."""
        builder = copy.copy(self)
        builder.transforms = ()
        return builder

    def _transform(self, structures: Structures) -> Structures:
        """Apply the transforms, to a copy."""
        if self.transforms:
            # These may be the dataset itself, and a transform may work in place.
            structures = structures._map_tensors(torch.clone)
        for transform in self.transforms:
            structures = transform(structures)
            if not isinstance(structures, Structures):
                raise FeatureError(
                    f"The transform {transform!r} returned a {type(structures).__name__}. Return Structures."
                )
        return structures

    def _build_with(
        self, build: Callable[[Structures, Job], Graph], structures: Structures, job: Job
    ) -> Graph:
        """Build the bare graph, and then add its gradients and features, reduce it, and round it."""
        has_gradients = requires_gradients(structures)
        if self._featurizer is None and self.label_dtype is None and not has_gradients and not self.symmetry:
            return build(structures, job)._round_floats(job.dtype)
        # Half precision comes last: a distance in bfloat16 can be off by a good part of a Gaussian's width.
        rule, device, _, index, threads, max_bytes, capacity, labels = job  # Older compilers lack _replace.
        working = Job(rule, device, job.working_dtype(), index, threads, max_bytes, capacity, labels)
        graph = build(structures, working)
        if self.label_dtype is not None:
            graph._label_dtype = self.label_dtype
        if has_gradients and is_compiling():
            graph = graph.with_geometry()
        elif has_gradients:
            graph._set(attach_gradients(vars(graph)))
        if self._featurizer is not None and not job.capacity:
            remember_on_host(graph.numbers, structures.numbers)
        if self.symmetry:
            graph = self._reduce(graph, job)
        elif self._featurizer is not None and self.defer_features:
            self._featurizer.defer(graph)
        elif self._featurizer is not None:
            self._featurizer.fill(graph)
        return graph._round_floats(job.dtype)

    def _reduce(self, graph: Graph, job: Job) -> Graph:
        """Return the reduced graph with its features."""
        featurizer = self._featurizer
        reduce = partial(dispatch.reduce_symmetry, tolerance=self.symmetry_tolerance, threads=job.threads)
        if featurizer is None:
            return reduce(graph)
        if not featurizer.reads_only_classes():
            featurizer.fill(graph)
            return reduce(graph)
        # Bases of distances and cosines cannot split a class, so they need only a row for each.
        featurizer.fill(graph, skipped=("edge", "triplet"))
        reduced = reduce(graph)
        featurizer.fill(reduced, skipped=("atom",))
        return reduced

    def count(self, structures: Any) -> Counts:
        """Return each structure's atoms, edges and triplets, before transforms and without building.

        With `symmetry` it builds, and counts classes. It does not if there are transforms, which may break
        the symmetry.

        Its memory is bounded. Takes what a call takes, and any map-style dataset of those, such as
        a `Subset` or a `ConcatDataset`.
        """
        count = self._count_classes if self.symmetry and not self.transforms else self._count
        if isinstance(structures, Structures) or not isinstance(structures, Dataset):
            return Counts(*count(gather_objects(structures)))
        chunks = gather_in_chunks(structures, gather_objects)
        return Counts(*torch.cat(list(map_chunks(count, chunks)), dim=1))

    def _count_classes(self, structures: Structures) -> Tensor:
        return count_classes(self, structures, self._count(structures))

    def _count(self, structures: Structures) -> Tensor:
        """Return the (3, B) atoms, edges and triplets, counted in chunks that shrink if one is too large."""
        job = self._job()
        counts = torch.empty((3, len(structures)), dtype=torch.int64, device="cpu")
        ptr = structures.ptr.numpy(force=True)
        atoms_at_once = dispatch.choose_engine(job).atoms_counted_at_once
        begin = 0
        while begin < len(structures):
            end = max(begin + 1, int(np.searchsorted(ptr, ptr[begin] + atoms_at_once, "right")) - 1)
            try:
                with taken_from(range(begin, end)):
                    counts[:, begin:end] = dispatch.count(structures[begin:end], job)
                begin = end
            except GraphTooLargeError:
                if end == begin + 1:
                    raise
                atoms_at_once = int(ptr[end] - ptr[begin]) // 4
        return counts

    def _job(self, capacity: Capacity | None = None) -> Job:
        """Return the options for a build that starts now."""
        if capacity is not None and is_compiling():  # The operator places the work when it runs.
            device = self.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
            threads = self.threads or 0
        else:
            device, threads = dispatch.place_work(self.device, self.threads)
        dtype = self.dtype or torch.get_default_dtype()
        labels = self.label_dtype or (dtype if dtype is torch.float64 else torch.float32)
        return Job(self._rule, device, dtype, self.index_dtype, threads, self.max_bytes, capacity, labels)
