"""`lazygraph.alignn` against ALIGNN's builder and caches: python -m bench.alignn_pipeline [speed | memory]

Real crystals, k-nearest with a cutoff of 8 Å, batches of 64, one thread, to the finished DGL batch.
"""

import argparse
import contextlib
import io
import json
import pickle
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from alignn.graphs import Graph
from alignn.lmdb_dataset import TorchLMDBDataset, get_torch_dataset
from jarvis.core.atoms import Atoms

import lazygraph
from bench.footprint import MB, in_fresh_process, resident_megabytes
from bench.real_data import read_data
from lazygraph.alignn import Collate, get_train_val_loaders
from lazygraph.benchmark.machine import forget_peak

TARGET = "formation_energy_per_atom"
BATCH_SIZE = 64
# Every eighth crystal, as many as ALIGNN builds in some seconds.
SAMPLE = slice(0, 2048, 8)
ROUNDS, REPEATS = 5, 25
# How many times as long as lazygraph from Structures these should take.
TARGETS = {"ALIGNN's graphs in RAM": 1.5, "ALIGNN's builder": 1000}
EPOCH_SIZE = 28_000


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


def measure_speed(crystals: lazygraph.Structures) -> None:
    sample = crystals[SAMPLE]
    records = to_records(sample)
    objects = [Atoms.from_dict(record["atoms"]) for record in records]
    batches = [range(start, start + BATCH_SIZE) for start in range(0, len(sample), BATCH_SIZE)]
    collate = Collate(target=TARGET, tie_tolerance=0, backend="dgl", device="cpu")

    def build_one(index: int) -> tuple[Any, ...]:
        lattice, label = (
            torch.tensor(objects[index].lattice_mat).float(),
            torch.tensor(records[index][TARGET]),
        )
        return *Graph.atom_dgl_multigraph(objects[index], cutoff=8.0), lattice, label

    def microseconds(make: Callable[[Sequence[int]], Any], repeats: int) -> float:
        start = time.process_time()
        for rows in batches * repeats:
            make(rows)
        return 1e6 * (time.process_time() - start) / (repeats * len(sample))

    with alignn_cache(records) as cache:
        # Finished graphs, which leave ALIGNN's collate function only its calls of `dgl.batch`.
        in_ram = [cache[row] for row in range(len(cache))]
        ways: dict[str, tuple[Callable[[Sequence[int]], Any], int]] = {
            "lazygraph, from Structures": (lambda rows: collate(sample[list(rows)]), REPEATS),
            "lazygraph, from records": (lambda rows: collate([records[row] for row in rows]), REPEATS),
            "ALIGNN's graphs in RAM": (
                lambda rows: cache.collate_line_graph([in_ram[row] for row in rows]),
                REPEATS,
            ),
            "ALIGNN's LMDB cache": (lambda rows: cache.collate_line_graph([cache[row] for row in rows]), 1),
            "ALIGNN's builder": (lambda rows: cache.collate_line_graph(list(map(build_one, rows))), 1),
        }
        sizes = {str(make(batches[0])[1].batch_num_edges()) for make, _ in ways.values()}
        assert len(sizes) == 1, "the ways disagree on the number of triplets"
        rounds = [{name: microseconds(*way) for name, way in ways.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in ways}
    print(f"CPU time for each of {len(sample)} crystals, the median of {ROUNDS} interleaved rounds")
    for name, median in medians.items():
        ratio, target = median / medians["lazygraph, from Structures"], TARGETS.get(name)
        verdict = f"  (target {target:,}: {'met' if ratio >= target else 'missed'})" if target else ""
        print(f"  {name:28}{median:10,.1f} µs{ratio:9,.2f} times{verdict}")


def memory_of_an_epoch(path: Path) -> tuple[float, int]:
    """Return the MB that the loaders add at their peak to the imports and the records, and the triplets."""
    torch.set_num_threads(1)
    records = list(islice(cycle(json.loads(path.read_bytes())), EPOCH_SIZE))
    forget_peak()
    before = resident_megabytes("VmRSS")
    train, val, test, _ = get_train_val_loaders(
        dataset_array=records, target=TARGET, batch_size=BATCH_SIZE, output_dir=path.parent, device="cpu"
    )
    triplets = sum(batch[1].num_edges() for loader in (train, val, test or ()) for batch in loader)
    return resident_megabytes("VmHWM") - before, triplets


def measure_memory(crystals: lazygraph.Structures) -> None:
    records = to_records(crystals)
    with alignn_cache(records[SAMPLE]) as cache:
        samples = [cache[index] for index in range(len(cache))]
    bytes_a_triplet = sum(len(pickle.dumps(item)) for item in samples) / sum(
        item[1].num_edges() for item in samples
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "records.json"
        path.write_text(json.dumps(records))
        added, triplets = in_fresh_process(memory_of_an_epoch, path)
    cached = bytes_a_triplet * triplets / MB
    print(f"An epoch of {EPOCH_SIZE:,} crystals")
    print(f"  lazygraph's loaders add     {added:10,.0f} MB at their peak")
    print(f"  ALIGNN's cache holds        {cached:10,.0f} MB{cached / added:9,.1f} times")


def main() -> None:
    measures = {"speed": measure_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=measures)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="alignn")
    crystals = read_data("crystals")
    for name, measure in measures.items():
        if only in (None, name):
            measure(crystals)


if __name__ == "__main__":
    main()
