"""Times each way to the DGL batch that ALIGNN's model takes: lazygraph, ALIGNN's builder and its caches.

Real crystals, k-nearest with a cutoff of 8 Å, batches of 64, one thread.
"""

import contextlib
import io
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from alignn.graphs import Graph
from alignn.lmdb_dataset import TorchLMDBDataset, get_torch_dataset
from jarvis.core.atoms import Atoms

import lazygraph
from bench.common import print_table, read_data
from lazygraph.alignn import Collate
from lazygraph.benchmark.measure import format_number

TARGET = "formation_energy_per_atom"
BATCH_SIZE = 64
# Every eighth crystal, as many as ALIGNN builds in some seconds.
SAMPLE = slice(0, 2048, 8)
ROUNDS = 5
# The quick ways go through the sample so often in a round.
REPEATS = 25

# Makes the batch of these rows of the sample.
Way = Callable[[list[int]], Any]


def to_records(crystals: lazygraph.Structures) -> list[dict[str, Any]]:
    return [
        {
            "jid": atoms.info["id"],
            TARGET: float(atoms.info[TARGET]),
            "atoms": Atoms(
                atoms.cell.array, atoms.positions, atoms.get_chemical_symbols(), cartesian=True
            ).to_dict(),
        }
        for atoms in crystals.to_ase()
    ]


@contextlib.contextmanager
def alignn_cache(records: list[dict[str, Any]]) -> Iterator[TorchLMDBDataset]:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cache = get_torch_dataset(records, target=TARGET, use_canonize=True, tmp_name=f"{folder}/cache")
        with contextlib.closing(cache):
            yield cache


def microseconds(way: Way, batches: list[list[int]]) -> float:
    """Return the CPU time for one crystal."""
    start = time.process_time()
    for rows in batches:
        way(rows)
    return 1e6 * (time.process_time() - start) / sum(map(len, batches))


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="alignn")
    sample = read_data("crystals")[SAMPLE]
    records = to_records(sample)
    objects = [Atoms.from_dict(record["atoms"]) for record in records]
    batches = [list(range(start, start + BATCH_SIZE)) for start in range(0, len(sample), BATCH_SIZE)]
    collate = Collate(target=TARGET, tie_tolerance=0, backend="dgl", device="cpu")

    def build_one(row: int) -> tuple[Any, ...]:
        lattice, label = torch.tensor(objects[row].lattice_mat).float(), torch.tensor(records[row][TARGET])
        return *Graph.atom_dgl_multigraph(objects[row], cutoff=8.0), lattice, label

    with alignn_cache(records) as cache:
        # Finished graphs, which leave ALIGNN's collate function only its calls of `dgl.batch`.
        in_ram = [cache[row] for row in range(len(cache))]
        quick: dict[str, Way] = {
            "lazygraph, from Structures": lambda rows: collate(sample[rows]),
            "lazygraph, from records": lambda rows: collate([records[row] for row in rows]),
            "ALIGNN's graphs in RAM": lambda rows: cache.collate_line_graph([in_ram[row] for row in rows]),
        }
        slow: dict[str, Way] = {
            "ALIGNN's LMDB cache": lambda rows: cache.collate_line_graph([cache[row] for row in rows]),
            "ALIGNN's builder": lambda rows: cache.collate_line_graph([build_one(row) for row in rows]),
        }
        ways = quick | slow
        line_graphs = [way(batches[0])[1] for way in ways.values()]
        if len({tuple(graph.batch_num_edges().tolist()) for graph in line_graphs}) > 1:
            raise SystemExit("The ways disagree on the number of triplets.")
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, way in ways.items():
                times[name].append(microseconds(way, batches * REPEATS if name in quick else batches))

    medians = {name: statistics.median(values) for name, values in times.items()}
    ours = medians["lazygraph, from Structures"]
    table = [
        {"Way": name, "µs a crystal": format_number(median), "Relative": format_number(median / ours)}
        for name, median in medians.items()
    ]
    print_table(f"CPU time on {len(sample)} crystals, the median of {ROUNDS} interleaved rounds:", table)


if __name__ == "__main__":
    main()
