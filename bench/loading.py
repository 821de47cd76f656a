"""Time and memory of loading: python -m bench.loading [BENCHMARK ...]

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
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lazygraph
from bench.footprint import MB, folder_bytes, in_fresh_process, resident_megabytes
from bench.real_data import DATA
from lazygraph.benchmark.machine import describe_machine

NUM_CIFS = 28_000
ALIGNN_SAMPLE = 200
READER_SAMPLE = 300

Figures = dict[str, float]


@contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    figures[name], figures[f"{name}_cpu"] = time.perf_counter() - wall, time.process_time() - cpu


def train_on_folder(folder: Path) -> Figures:
    """The imports are torch and lazygraph. Those that `load` makes at first use count against it."""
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
    """ALIGNN at its best: no attempt to call cif2cell, no import timed, and nothing written to disk."""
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


def size(crystals: Path, work: Path) -> None:
    structures = lazygraph.load(crystals, store=work / "crystals.store")
    ids_and_labels = structures.ids.data.nbytes + sum(
        values.nbytes for values in structures.properties.values()
    )
    total, atoms = folder_bytes(work / "crystals.store"), len(structures.numbers)
    rest = (total - ids_and_labels - 32 * atoms) / len(structures)
    print(f"{len(structures):,} structures, {atoms:,} atoms: {total / MB:.2f} MB")
    print(f"beyond ids, labels and 32 bytes an atom: {rest:.1f} bytes a structure")


def opening(crystals: Path, work: Path) -> None:
    structures = lazygraph.load(crystals, primitive=False)
    structures[np.arange(1_000_000) % len(structures)].save(store := work / "million.store")
    figures = in_fresh_process(open_store, store)
    print(
        f"{figures['count']:,} structures, {folder_bytes(store) / MB:,.0f} MB: {seconds(figures, 'seconds')}"
    )
    print(f"more resident memory: {figures['after'] - figures['before']:.1f} MB")
    shutil.rmtree(store)


def scaling(crystals: Path, work: Path) -> None:
    # Compressed or not, files of frames can be joined end to end.
    (tenfold := work / f"tenfold-{crystals.name}").write_bytes(10 * crystals.read_bytes())
    folders = [write_cifs(crystals, work, count) for count in (NUM_CIFS // 10, NUM_CIFS)]
    for kind, sources in (("frames of one file", (crystals, tenfold)), ("CIFs", folders)):
        runs = []
        for source in sources:
            shutil.rmtree(work / "scaling.store", ignore_errors=True)
            runs.append(run := in_fresh_process(pack, source, work / "scaling.store"))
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


def readers(crystals: Path, work: Path) -> None:
    """Set `load`, with all its checks, against ASE's bare readers, and the screen against pymatgen."""
    import ase.io
    from pymatgen.io.ase import AseAtomsAdaptor

    from lazygraph.io.cleanup.primitive import may_reduce
    from lazygraph.structures.core import to_block

    def microseconds(run: Callable[[], Any]) -> float:
        return min(timeit.repeat(run, number=1, repeat=3, timer=time.process_time)) / READER_SAMPLE * 1e6

    structures = lazygraph.load(crystals, primitive=False)[:READER_SAMPLE]
    images = structures.to_ase()
    for format in ("cif", "vasp", "extxyz"):
        paths = [work / f"{index}.{format}" for index in range(len(images))]
        for path, atoms in zip(paths, images, strict=True):
            atoms.write(path, format)
        ours = microseconds(partial(lazygraph.load, paths, primitive=False))
        theirs = microseconds(lambda: [ase.io.read(file, format=format) for file in paths])  # noqa: B023
        print(f"{format}: {ours:,.0f} µs a file, ASE {theirs:,.0f} µs")
    ase.io.write(path := work / "frames.extxyz", images)
    ours = microseconds(lambda: lazygraph.load(path, primitive=False))
    theirs = microseconds(lambda: ase.io.read(path, ":"))
    print(f"frames of one extxyz: {ours:,.0f} µs each, ASE {theirs:,.0f} µs")
    frames = list(to_block(structures).frames())
    converted = [AseAtomsAdaptor.get_structure(atoms) for atoms in images]
    ours = microseconds(lambda: may_reduce(frames, 1e-3))
    theirs = microseconds(lambda: [structure.get_primitive_structure(1e-3) for structure in converted])
    print(f"ruling out a reduction: {ours:,.0f} µs a crystal, pymatgen {theirs:,.0f} µs")


def supercells(crystals: Path, work: Path) -> None:
    """Reduce perfect supercells of copper, each about ten times the last."""
    from ase.build import bulk

    for repeats in (8, 17, 37):
        atoms = bulk("Cu", cubic=True).repeat(repeats)
        times = timeit.repeat(partial(lazygraph.load, atoms), number=1, repeat=2, timer=time.process_time)
        print(f"{len(atoms):,} atoms to {len(lazygraph.load(atoms).numbers)}: {min(times):.3f} s of CPU")


BENCHMARKS = {each.__name__: each for each in (first_batch, size, opening, scaling, readers, supercells)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--crystals", type=Path, default=DATA / "crystals.extxyz.gz", help="extended XYZ")
    parser.add_argument("--work", type=Path, help="keep the CIFs here, for the next run on the same crystals")
    arguments = parser.parse_args()
    if unknown := set(arguments.benchmarks) - BENCHMARKS.keys():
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
