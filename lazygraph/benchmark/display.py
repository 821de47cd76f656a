"""Shows a survey in a terminal."""

from collections import defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from lazygraph.benchmark.comparison import Comparison
from lazygraph.benchmark.survey import Result, Survey
from lazygraph.common.printable import format_bytes, printable


def show_survey(survey: Survey) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for part in _parts(survey):
        console.print(part)


def format_number(value: float) -> str:
    """Return three significant digits, which is more than a timing has, and no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def _parts(survey: Survey) -> Iterator[RenderableType]:
    yield (
        f"{printable(survey.source)}: {survey.structures:,} structures, {survey.atoms:,} atoms, "
        f"{format_bytes(survey.structure_bytes)}"
    )
    sample = f", from a sample of {survey.sampled:,}" if survey.sampled < survey.structures else ""
    yield f"Batches of {survey.batch_size:,}{sample}, on {survey.machine}"
    columns = [_own_figures(survey, result) for result in survey.results]
    yield _table(
        ["", *(result.rule for result in survey.results)],
        [[label, *(column[label] for column in columns)] for label in columns[0]],
    )
    yield from _comparisons(survey)
    yield from _left_out(survey)


def _own_figures(survey: Survey, result: Result) -> dict[str, str]:
    figures = result.throughput
    triplets, peak = figures.triplets_per_second, figures.peak_memory_bytes
    about = "about " if survey.sampled < survey.structures else ""
    return {
        "Search": result.search,
        "Line graph and cosines": result.line_graph or "-",
        "Structures a second": format_number(figures.structures_per_second),
        "Edges a second": format_number(figures.edges_per_second),
        "Triplets a second": "-" if triplets is None else format_number(triplets),
        "Milliseconds a batch": format_number(figures.milliseconds_per_batch),
        "Peak GPU memory" if survey.machine.gpu else "Peak memory": (
            "not measured" if peak is None else format_bytes(peak)
        ),
        "A cache would weigh": about + format_bytes(result.cache_bytes),
        "  against the structures": f"{format_number(result.cache_bytes / survey.structure_bytes)}×",
        "Symmetry leaves fewer edges": _times(result.symmetry.fewer_edges),
        "  and fewer triplets": _times(result.symmetry.fewer_triplets),
        "  in milliseconds a batch": format_number(figures.milliseconds_per_reduced_batch),
    }


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{format_number(ratio)}×"


def _comparisons(survey: Survey) -> Iterator[RenderableType]:
    rows = [row for result in survey.results for peer in result.peers for row in _rows(peer, result.rule)]
    if rows:
        yield "Microseconds a structure. Both sides were checked to find the same edges."
        if survey.machine.device != "cpu":
            yield "The peers run on the CPU, and their times include no upload."
        yield _table(["", "Rule", "Sample", "Peer", "lazygraph", "Speedup"], rows)


def _rows(peer: Comparison, rule: str) -> Iterator[list[str]]:
    theirs = peer.peer_seconds_per_structure
    if not theirs:
        return
    for labels, ours in (
        ([peer.peer, rule, f"{peer.structures:,}"], peer.lazygraph_seconds_per_structure),
        (["  to the finished batch", "", ""], peer.finished_seconds_per_structure),
    ):
        if ours:
            yield [
                *labels,
                format_number(1e6 * theirs),
                format_number(1e6 * ours),
                f"{format_number(theirs / ours)}×",
            ]


def _left_out(survey: Survey) -> Iterator[str]:
    """Say why peers were not timed. A peer that suits one of the rules need not explain the others."""
    suited = {peer.peer for result in survey.results for peer in result.peers if peer.status != "unsuitable"}
    for result in survey.results:
        names_by_reason = defaultdict(list)
        for peer in result.peers:
            if peer.reason and not (peer.status == "unsuitable" and peer.peer in suited):
                names_by_reason[peer.reason].append(peer.peer)
        for reason, names in names_by_reason.items():
            yield f"Not timed for {result.rule}: {', '.join(names)}: {printable(reason)}"


def _table(headers: list[str], rows: list[list[str]]) -> Table:
    figures = (Column(header, justify="right", overflow="fold") for header in headers[1:])
    table = Table(headers[0], *figures, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table
