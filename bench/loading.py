"""Measures the time and memory of loading: to the first batch against ALIGNN, and as the data grow.

Each measurement runs in a fresh process on one thread. Times are wall-clock, with the CPU time beside them.
"""

import argparse
import os
import pickle
import shutil
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import lazygraph
from bench.common import DATA, MB, resident_megabytes
from lazygraph.benchmark.machine import describe_machine

NUM_CIFS = 28_000
ALIGNN_SAMPLE = 200

Figures = dict[str, float]


def in_fresh_process(measure: Callable[..., Figures], *paths: Path) -> Figures:
    """Measure where no earlier work has imported modules or left memory to reuse."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, *paths).result()


@contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    figures[name], figures[f"{name}_cpu"] = time.perf_counter() - wall, time.process_time() - cpu


def train_on_folder(folder: Path) -> Figures:
    """Load a folder and build one epoch's batches. What `load` imports at first use counts against it."""
    figures = {"imports": resident_megabytes("VmRSS")}
    with timed(figures, "first_batch"):
        structures = lazygraph.load(folder)
        build = lazygraph.GraphBuilder(lazygraph.Nearest(12), lazygraph.LineGraph(), device="cpu")
        batches = iter(torch.utils.data.DataLoader(structures, 64, shuffle=True, collate_fn=build))
        count = next(batches).num_structures
    with timed(figures, "epoch"):
        count += sum(graph.num_structures for graph in batches)
    return figures | {"peak": resident_megabytes("VmHWM"), "count": count}


def cache_with_alignn(folder: Path) -> Figures:
    """Estimate ALIGNN's cache from a sample, at its best: without cif2cell, imports or writing to disk."""
    from alignn.graphs import Graph
    from jarvis.core.atoms import Atoms

    def cache(path: Path) -> int:
        atoms = Atoms.from_cif(str(path), use_cif2cell=False)
        graphs = Graph.atom_dgl_multigraph(atoms, cutoff=8.0, max_neighbors=12, use_canonize=True)
        return len(pickle.dumps(graphs))

    paths = sorted(folder.glob("*.cif"))
    sample = [
        paths[index] for index in np.random.default_rng(0).choice(len(paths), ALIGNN_SAMPLE, replace=False)
    ]
    cache(sample[0])
    figures: Figures = {}
    with timed(figures, "seconds"):
        figures["bytes"] = sum(map(cache, sample))
    return {name: value * len(paths) / len(sample) for name, value in figures.items()}


def pack(source: Path, store: Path) -> Figures:
    figures = {"imports": resident_megabytes("VmRSS")}
    with timed(figures, "seconds"):
        figures["count"] = len(lazygraph.load(source, store=store))
    return figures | {"peak": resident_megabytes("VmHWM")}


def open_store(store: Path) -> Figures:
    figures = {"before": resident_megabytes("VmRSS")}
    with timed(figures, "seconds"):
        structures = lazygraph.load(store)
    return figures | {"after": resident_megabytes("VmRSS"), "count": len(structures)}


def write_cifs(crystals: Path, work: Path, count: int = NUM_CIFS) -> Path:
    """Write the crystals as pymatgen does, over and over up to `count` files, with an id_prop.csv."""
    from pymatgen.io.ase import AseAtomsAdaptor

    folder = work / f"cifs-{count}"
    if not (folder / "id_prop.csv").exists():
        folder.mkdir(exist_ok=True)
        images = lazygraph.load(crystals, primitive=False)[:count].to_ase()
        texts = [AseAtomsAdaptor.get_structure(atoms).to(fmt="cif") for atoms in images]
        for index, text in enumerate(islice(cycle(texts), count)):
            (folder / f"{index}.cif").write_text(text)
        (folder / "id_prop.csv").write_text(
            "".join(f"{index}.cif,{index / 7:.6f}\n" for index in range(count))
        )
    return folder


def seconds(figures: Figures, name: str) -> str:
    return f"{figures[name]:,.2f} s ({figures[f'{name}_cpu']:,.2f} s of CPU)"


def first_batch(crystals: Path, work: Path) -> None:
    """Go from a folder of CIFs to the first batch, beside ALIGNN."""
    folder = write_cifs(crystals, work)
    ours, theirs = in_fresh_process(train_on_folder, folder), in_fresh_process(cache_with_alignn, folder)
    print(f"{ours['count']:,} CIFs to the first batch: {seconds(ours, 'first_batch')}")
    print(
        f"ALIGNN, from {ALIGNN_SAMPLE} of them: {seconds(theirs, 'seconds')}, {theirs['bytes'] / MB:,.0f} MB"
    )
    ratios = [theirs[f"seconds{clock}"] / ours[f"first_batch{clock}"] for clock in ("", "_cpu")]
    print(f"sooner: {ratios[0]:.1f} times ({ratios[1]:.1f} by CPU time)")
    print(f"the rest of the epoch: {seconds(ours, 'epoch')}")
    print(f"peak memory above the imports: {ours['peak'] - ours['imports']:.0f} MB")


def opening(crystals: Path, work: Path) -> None:
    """Open a store of a million structures."""
    structures = lazygraph.load(crystals, primitive=False)
    store = work / "million.store"
    structures[np.arange(1_000_000) % len(structures)].save(store)
    megabytes = sum(path.stat().st_size for path in store.iterdir()) / MB
    figures = in_fresh_process(open_store, store)
    print(f"{figures['count']:,} structures, {megabytes:,.0f} MB: {seconds(figures, 'seconds')}")
    print(f"more resident memory: {figures['after'] - figures['before']:.1f} MB")
    shutil.rmtree(store)


def scaling(crystals: Path, work: Path) -> None:
    """Pack a store from some data, and from ten times as much."""
    tenfold = work / f"tenfold-{crystals.name}"
    tenfold.write_bytes(10 * crystals.read_bytes())  # Compressed or not, files of frames join end to end.
    folders = [write_cifs(crystals, work, count) for count in (NUM_CIFS // 10, NUM_CIFS)]
    for kind, sources in (("frames of one file", (crystals, tenfold)), ("CIFs", folders)):
        runs = []
        for source in sources:
            shutil.rmtree(work / "scaling.store", ignore_errors=True)
            run = in_fresh_process(pack, source, work / "scaling.store")
            runs.append(run)
            above = run["peak"] - run["imports"]
            memory = f"{run['peak']:.0f} MB, {above:.0f} above the imports"
            print(f"{run['count']:,} {kind}: {seconds(run, 'seconds')}, {memory}")
        small, large = runs
        print(
            f"ten times the data: {large['seconds'] / small['seconds']:.1f} times the time "
            f"({large['seconds_cpu'] / small['seconds_cpu']:.1f} by CPU time), "
            f"{large['peak'] / small['peak']:.2f} times the memory, "
            f"{(large['peak'] - large['imports']) / (small['peak'] - small['imports']):.2f} above the imports"
        )


def supercells(crystals: Path, work: Path) -> None:
    """Reduce perfect supercells of copper, each about ten times the last."""
    from ase.build import bulk

    for repeats in (8, 17, 37):
        atoms = bulk("Cu", cubic=True).repeat(repeats)
        times = timeit.repeat(partial(lazygraph.load, atoms), number=1, repeat=2, timer=time.process_time)
        print(f"{len(atoms):,} atoms to {len(lazygraph.load(atoms).numbers)}: {min(times):.3f} s of CPU")


BENCHMARKS = {each.__name__: each for each in (first_batch, opening, scaling, supercells)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--crystals", type=Path, default=DATA / "crystals.extxyz.gz", help="extended XYZ")
    parser.add_argument("--work", type=Path, help="keep the CIFs here, for the next run on the same crystals")
    arguments = parser.parse_args()
    unknown = set(arguments.benchmarks) - BENCHMARKS.keys()
    if unknown:
        parser.error(f"unknown benchmarks: {sorted(unknown)}")
    # Fresh processes inherit these, and read them as they start.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    os.environ["PYTHONWARNINGS"] = "ignore"
    warnings.simplefilter("ignore")
    print(f"{describe_machine(torch.device('cpu'), threads=1)}, load average {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        for name in arguments.benchmarks or BENCHMARKS:
            print(f"\n{name}")
            BENCHMARKS[name](arguments.crystals, work)


if __name__ == "__main__":
    main()
