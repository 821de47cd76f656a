"""Draws symmetry.png: the graph of a CuO₂ plane, and its reduced graph."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lazygraph import Graph, GraphBuilder, LineGraph, Radius, ReducedGraph, Structures

SPACING, SIDE = 3.8, 3  # Å between copper atoms, and how many lie along an edge of the cell
ELEMENTS = {29: ("Cu", "#c8733a"), 8: ("O", "#0b6fb8")}
# Of an edge between unlike atoms, and between like ones.
EDGE_COLOURS = "#444444", "#2aa876"


def plane() -> Structures:
    corners = np.indices((SIDE, SIDE, 1)).reshape(3, -1).T
    positions = SPACING * (corners[:, None] + [[0, 0, 0], [0.5, 0, 0], [0, 0.5, 0]]).reshape(-1, 3)
    cell = SIDE * SPACING * np.eye(3)
    return Structures([29, 8, 8] * SIDE**2, positions, cell[None], [[True, True, False]], [0, len(positions)])


def set_title(axes: Axes, name: str, graph: Graph) -> None:
    sizes = (
        f"{len(graph.numbers)} atoms, {len(graph.distances)} edges, {graph.triplet_index.shape[1]} triplets"
    )
    axes.set_title(f"{name}\n{sizes}", fontsize=11)
    axes.set_aspect("equal")
    axes.axis("off")


def draw_whole(axes: Axes, graph: Graph) -> None:
    places, numbers = graph.positions[:, :2].numpy(), graph.numbers.tolist()
    for (centre, neighbor), vector in zip(
        graph.edge_index.T.tolist(), graph.vectors[:, :2].numpy(), strict=True
    ):
        half = np.stack([places[centre], places[centre] + vector / 2])
        axes.plot(*half.T, color=EDGE_COLOURS[numbers[centre] == numbers[neighbor]], zorder=1)
    axes.scatter(*places.T, s=170, c=[ELEMENTS[number][1] for number in numbers], zorder=2)
    set_title(axes, "Whole graph", graph)


def draw_reduced(axes: Axes, graph: ReducedGraph) -> None:
    for place, (number, size) in enumerate(zip(graph.numbers.tolist(), graph.atom_multiplicity, strict=True)):
        symbol, colour = ELEMENTS[number]
        axes.scatter(place, 0, s=1900, c=colour)
        axes.text(place, 0, f"{size} {symbol}", color="white", weight="bold", ha="center", va="center")
    edges = zip(graph.edge_index.T.tolist(), graph.distances, graph.edge_weights(), strict=True)
    for (centre, neighbor), distance, weight in edges:
        label, colour = f"{weight} of {distance:.2f} Å", EDGE_COLOURS[centre == neighbor]
        if centre == neighbor:
            start, stop, bend, at = (centre + 0.13, 0.1), (centre + 0.13, -0.1), -3, (centre + 0.72, 0)
        else:
            side = neighbor - centre
            start, stop = (centre + 0.13 * side, 0.1 * side), (neighbor - 0.13 * side, 0.1 * side)
            bend, at = -0.4, (0.5, 0.34 * side)
        style = {
            "arrowstyle": "-|>",
            "color": colour,
            "connectionstyle": f"arc3,rad={bend}",
            "linewidth": 1.5,
        }
        axes.annotate("", stop, start, arrowprops=style)
        axes.text(*at, label, color=colour, ha="center", va="center")
    axes.set(xlim=(-0.3, 2.05), ylim=(-0.95, 0.95))
    axes.text(0.85, -0.7, "An arrow says how many such edges leave one atom.", ha="center", fontsize=9)
    set_title(axes, "Reduced graph", graph)


if __name__ == "__main__":
    whole = GraphBuilder(Radius(2.8), LineGraph(), device="cpu")(plane())
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.25])
    draw_whole(left, whole)
    draw_reduced(right, whole.reduce_symmetry())
    figure.savefig(Path(__file__).with_name("symmetry.png"), dpi=110)
