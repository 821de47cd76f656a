"""Between an engine's tensors and the rest: structures in, and a graph, counts or an explained error out."""

import torch
from torch import Tensor

from lazygraph.engine import choice
from lazygraph.engine.inputs import check_elements, geometry_of, has_derivatives, search_inputs
from lazygraph.engine.job import COUNTS, Fields, Job, Stage
from lazygraph.engine.refusals import RefusedError, explain
from lazygraph.graph import Graph
from lazygraph.structures import Structures


def build(structures: Structures, job: Job) -> Graph:
    """Return a graph without features. Its floats may be in the job's `working_dtype`."""
    properties, atom_properties = structures.properties, structures.atom_properties
    fields, labels = _run(structures, [*properties.values(), *atom_properties.values()], job, Stage.EXPAND)
    if has_derivatives(structures.positions) or has_derivatives(structures.cell):
        for name in ("positions", "cell"):
            fields[name] = job.copy(getattr(structures, name), job.working_dtype())
    graph = Graph()
    vars(graph).update(fields)  # Passing them by keyword would copy them twice more.
    graph.ids, graph.tags = structures.ids, structures.tags.copy()
    graph.properties, graph.atom_properties = {}, {}
    if labels:
        graph.properties.update(zip(properties, labels, strict=False))
        graph.atom_properties.update(zip(atom_properties, labels[len(properties) :], strict=True))
    return graph


def count(structures: Structures, job: Job) -> Tensor:
    """Return the (3, B) atoms, edges and triplets of each structure."""
    fields, _ = _run(structures, [], job, Stage.COUNT)
    return torch.stack([fields[name] for name in COUNTS])


def _run(structures: Structures, labels: list[Tensor], job: Job, stage: Stage) -> tuple[Fields, list[Tensor]]:
    geometry = search_inputs(geometry_of(structures), job.device)
    check_elements(structures, job.plan)
    try:
        return choice.choose_engine(job).run(geometry, labels, job, stage)
    except RefusedError as refusal:
        raise explain(refusal.verdict, refusal.limits, structures, job) from None
