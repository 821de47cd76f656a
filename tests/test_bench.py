import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius
from lazygraph.benchmark import measure, survey
from lazygraph.benchmark.measure import peak_bytes
from lazygraph.benchmark.peers import (
    ALIGNN_PEERS,
    RADIUS_PEERS,
    KNearest,
    NeighborPairs,
    Peer,
    PureTorch,
    Vesin,
)
from lazygraph.benchmark.prototypes import load_prototypes
from lazygraph.benchmark.survey import Trial, compare_with
from lazygraph.benchmark.workload import draw_sample, fill_batches
from lazygraph.cli import app
from lazygraph.structures import concatenate
from tests.samples import copper, mixed_batch

# Copper has 12 neighbors within 3 Å, so 12 edges and 12 × 11 triplets an atom, in float32 and int64.
EDGE_BYTES, TRIPLET_BYTES = 2 * 8 + 3 * 4 + 3 * 4 + 4, 2 * 8 + 4
COPPER_BYTES_PER_ATOM = 12 * EDGE_BYTES + 12 * 11 * TRIPLET_BYTES

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports peak memory")


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(measure, "_SHORTEST_TURN", 1e-9)


@pytest.fixture
def store(tmp_path):
    concatenate([copper(ids=[f"copper-{index}"]) for index in range(10)]).save(tmp_path / "[red]copper")
    return str(tmp_path / "[red]copper")


def bench(*options):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", "--seconds", "0", *options])


def trial(structures, neighbors, line_graph=None):
    return Trial([structures], neighbors, line_graph, torch.device("cpu"), threads=1, seconds=0)


@pytest.fixture
def whole_sample(monkeypatch):
    """Peers get all of the first batch, however slow the machine is."""
    monkeypatch.setattr(survey, "perf_counter", lambda: 0)


class Twin(Peer):
    """lazygraph itself, as a peer that tests can spoil."""

    name = package = "twin"

    def __init__(self, neighbors, line_graph, threads):
        self.neighbors, self.line_graph = neighbors, line_graph

    def prepare(self, structure):
        return structure

    def build(self, prepared):
        return GraphBuilder(self.neighbors, device="cpu")(list(prepared))

    def read_edges(self, built):
        return NeighborPairs(*built.edge_index.numpy(), built.shifts.numpy(), built.distances.numpy())


def test_prototypes_are_real_crystals_with_unique_ids():
    pytest.importorskip("pymatgen")
    prototypes = load_prototypes()
    assert len(set(prototypes.ids)) == len(prototypes) > 250
    cinnabar = prototypes[0]
    assert (cinnabar.ids[0], cinnabar.numbers.tolist()) == ("0-AB_hP6_154_a_b", [80] * 3 + [16] * 3)
    bonds = GraphBuilder(Nearest(1), device="cpu")(cinnabar).distances
    assert bonds.tolist() == pytest.approx([2.37] * 12, abs=0.01)


def test_work_is_warmed_up_takes_turns_and_is_waited_for(monkeypatch):
    clock, calls, durations = [0.0], [], {"a": iter([100, 1, 9, 2]), "b": iter([100, 5, 5, 5])}

    def spend(name):
        calls.append(name)
        clock[0] += next(durations[name]) if name in durations else 0.5

    monkeypatch.setattr(measure, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: spend("wait"))
    work = {"a": lambda: spend("a"), "b": lambda: spend("b")}
    times = measure.median_seconds(work, seconds=0, device=torch.device("cuda:0"))
    assert calls == ["a", "wait", "b", "wait"] * 4
    assert times == {"a": 2.5, "b": 5.5}


def test_samples_repeat_and_batches_are_whole():
    structures = mixed_batch(0)
    drawn = list(draw_sample(structures, 5).ids)
    assert drawn == list(draw_sample(structures, 5).ids)
    assert len(set(drawn)) == 5
    batches = fill_batches(structures[:3], 2)
    assert [list(batch.ids) for batch in batches] == [["mixed-0", "mixed-1"], ["mixed-2", "mixed-0"]]


@on_linux
def test_peak_memory_sees_outputs_that_this_process_would_recycle():
    build, cell = GraphBuilder(Nearest(12), LineGraph(), device="cpu", threads=1), copper((14, 14, 14))
    build(cell)
    output_bytes = COPPER_BYTES_PER_ATOM * len(cell.numbers)
    assert output_bytes <= peak_bytes(build, [cell] * 4, torch.device("cpu")) < 2 * output_bytes


@pytest.mark.hardware
def test_peak_gpu_memory_is_that_of_one_batch(gpu):
    build, cell = GraphBuilder(Nearest(12), LineGraph(), device=gpu), copper((14, 14, 14))
    output_bytes = COPPER_BYTES_PER_ATOM * len(cell.numbers)
    assert output_bytes <= peak_bytes(build, [cell] * 4, gpu) < 2 * output_bytes


@pytest.mark.usefixtures("whole_sample")
class TestPeers:
    @pytest.mark.parametrize("peer", RADIUS_PEERS)
    @pytest.mark.parametrize("cutoff", [3.615, 5])  # the first lies exactly on a shell of copper
    def test_libraries_agree_for_any_periodic_axes(self, peer, cutoff):
        # Older vesin has no threads to set, and older matscipy finds other edges here.
        pytest.importorskip(peer.package, minversion={"vesin": "0.7", "matscipy": "1.3"}.get(peer.package))
        structures = mixed_batch(0, sizes=(7, 1, 3, 22, 2, 13, 5, 9)) + copper()
        result = compare_with(peer, trial(structures, Radius(cutoff)))
        assert (result.status, result.reason, result.structures) == ("timed", None, 9)
        ratio = result.peer_seconds_per_structure / result.lazygraph_seconds_per_structure
        assert result.speedup == pytest.approx(ratio)

    @pytest.mark.parametrize("peer", ALIGNN_PEERS)
    @pytest.mark.parametrize("line_graph", [LineGraph(), None])
    def test_alignn_agrees(self, peer, line_graph):
        for package in ("alignn", "dgl", "matscipy", "pymatgen"):
            pytest.importorskip(package)
        result = compare_with(peer, trial(load_prototypes()[:3], Nearest(12), line_graph))
        assert (result.status, result.reason, result.structures) == ("timed", None, 3)
        ratio = result.peer_seconds_per_structure / result.finished_seconds_per_structure
        assert result.finished_speedup == pytest.approx(ratio)

    @pytest.mark.slow
    @pytest.mark.parametrize("peer_type", ALIGNN_PEERS)
    def test_the_finished_batch_is_the_peers(self, peer_type):
        for package in ("alignn", "dgl", "matscipy", "pymatgen"):
            pytest.importorskip(package)
        peer, crystals = peer_type(Nearest(12), LineGraph(), threads=1), load_prototypes()[:3]
        theirs = peer.build([peer.prepare(crystal) for crystal in crystals])
        ours = peer.collate(torch.device("cpu"), threads=1)(crystals)
        assert list(map(type, ours[:2])) == list(map(type, theirs))
        assert ours[0].edata["r"].shape == theirs[0].edata["r"].shape
        assert torch.equal(ours[0].ndata["atom_features"], theirs[0].ndata["atom_features"])

    @pytest.mark.parametrize(
        "spoil",
        [
            lambda edges: edges.select(slice(1, None)),
            lambda edges: edges.select(np.r_[1, 1 : len(edges.centres)]),
            lambda edges: edges._replace(neighbors=edges.centres),
            lambda edges: edges._replace(shifts=edges.shifts + 1),
            lambda edges: edges._replace(distances=edges.distances + 0.01),
            lambda edges: edges._replace(distances=edges.distances * np.nan),
        ],
        ids=["missing", "doubled", "neighbors", "shifts", "lengths", "nan"],
    )
    def test_other_edges_are_caught_and_not_timed(self, spoil):
        class Spoiled(Twin):
            def read_edges(self, built):
                edges = super().read_edges(built)
                return spoil(edges) if built.ids[0] == "second" else edges

        work = trial(copper(ids=["first"]) + copper(ids=["second"]), Radius(3))
        result = compare_with(Spoiled, work)
        assert (result.status, result.speedup) == ("other_edges", None)
        assert "found other edges in second" in result.reason
        assert compare_with(Twin, work).status == "timed"

    def test_free_ties_excuse_other_atoms_but_not_other_lengths(self):
        class Tied(Twin):
            breaks_ties_freely, stretch = True, 1.0

            def read_edges(self, built):
                edges = super().read_edges(built)
                return edges._replace(neighbors=edges.centres, distances=self.stretch * edges.distances)

        assert compare_with(Tied, trial(copper(), Radius(3))).status == "timed"
        Tied.stretch = 1.01
        assert compare_with(Tied, trial(copper(), Radius(3))).status == "other_edges"

    @pytest.mark.parametrize(
        ("peer", "rules", "reason"),
        [
            (Vesin, [Nearest(12)], "only for --radius"),
            (Vesin, [Radius(3), LineGraph()], "only for --no-line-graph"),
            (KNearest, [Radius(3)], "only for --nearest"),
        ],
    )
    def test_an_unsuitable_rule_is_named(self, peer, rules, reason):
        result = compare_with(peer, trial(copper(), *rules))
        assert (result.status, result.reason) == ("unsuitable", reason)

    def test_alignn_is_not_given_molecules(self):
        pytest.importorskip("alignn")
        result = compare_with(PureTorch, trial(copper().replace(pbc=[[False] * 3]), Nearest(2)))
        assert result.status == "unsuitable"
        assert "periodic" in result.reason


def test_a_slow_peer_and_lazygraph_get_the_same_short_sample(monkeypatch):
    sizes = set()

    class Recording(GraphBuilder):
        def __call__(self, items):
            sizes.add(len(items))
            return super().__call__(items)

    clock = iter(range(100))
    monkeypatch.setattr(survey, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(survey, "GraphBuilder", Recording)
    monkeypatch.setattr(survey, "_MAX_OVERRUN", 2500)
    work = Trial([mixed_batch(0)] * 2, Radius(3), None, torch.device("cpu"), threads=1, seconds=0.001)
    assert compare_with(Twin, work).structures == 3
    assert sizes == {8, 3}  # checked as a whole batch, and timed as the sample


def test_json_has_figures_that_fit_each_other(store):
    result = bench(store, "--json", "--sample", "4", "--batch-size", "3", "--nearest", "12", "--radius", "3")
    figures = json.loads(result.stdout)
    assert [figures[key] for key in ("structures", "atoms", "sampled", "batch_size")] == [10, 40, 4, 3]
    assert figures["machine"]["device"] == "cpu"
    nearest, radius = figures["results"]
    assert (nearest["rule"], nearest["cache_bytes"]) == ("Nearest(12)", 40 * COPPER_BYTES_PER_ATOM)
    assert (radius["rule"], radius["cache_bytes"]) == ("Radius(3)", 40 * 12 * EDGE_BYTES)
    assert radius["line_graph"] is radius["throughput"]["triplets_per_second"] is None
    speed = nearest["throughput"]
    assert speed["edges_per_second"] == pytest.approx(4 * 12 * speed["structures_per_second"])
    assert speed["triplets_per_second"] == pytest.approx(11 * speed["edges_per_second"])
    assert speed["milliseconds_per_batch"] == pytest.approx(3000 / speed["structures_per_second"])


def test_the_default_is_both_rules_on_the_prototypes():
    pytest.importorskip("pymatgen")
    figures = json.loads(bench("--json").stdout)
    assert (figures["structures"], figures["batch_size"]) == (len(load_prototypes()), 64)
    assert [result["rule"] for result in figures["results"]] == ["Nearest(12)", "Radius(5)"]


def test_every_peer_is_accounted_for_and_none_spoils_the_output(store, monkeypatch):
    class Broken(Twin):
        name = "broken"

        def build(self, prepared):
            print("chatter")
            raise OSError("[/bold] \x1b[2J")

    class Finishing(Twin):
        def collate(self, device, threads):
            return GraphBuilder(self.neighbors, device=device)

    monkeypatch.setattr(survey, "PEERS", (Broken, Vesin, KNearest, Finishing, Twin))
    monkeypatch.setitem(sys.modules, "vesin", None)
    monkeypatch.setenv("COLUMNS", "300")
    options = (store, "--compare", "--radius", "3")
    peers = json.loads(bench(*options, "--json").stdout)["results"][0]["peers"]
    assert [peer["status"] for peer in peers] == ["failed", "not_installed", "unsuitable", "timed", "timed"]
    assert [peer["finished_speedup"] is None for peer in peers[3:]] == [False, True]
    output = bench(*options).stdout
    assert "[red]copper: 10 structures" in output
    assert "broken: failed with OSError: [/bold] \\x1b[2J" in output


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--radius", "nan"], 2, "--radius"),
        (["--radius", "-1"], 2, "--radius"),
        (["--nearest", "0"], 2, "--nearest"),
        (["--batch-size", "0"], 2, "--batch-size"),
        (["--threads", "0"], 2, "--threads"),
        (["--device", "gpu"], 1, "--device cpu"),
        (["--device", "cuda:99"], 1, "--device cpu"),
        (["--device", "meta"], 1, "--device cpu"),
        (["--radius", "500"], 1, "copper-"),
    ],
)
def test_bad_options_get_a_message(store, options, code, message):
    result = bench(store, *options)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


@pytest.mark.parametrize("source", ["absent", "~absent.cif"])
def test_a_missing_source_is_named(source):
    result = bench(source)
    assert result.exit_code == 1
    assert source in result.stderr


@pytest.mark.slow
def test_a_store_needs_no_chemistry_library(store):
    program = (
        "import sys; sys.modules.update(dict.fromkeys('ase dgl gemmi pymatgen scipy spglib'.split()));"
        "from lazygraph.cli import app; app()"
    )
    options = ["bench", store, "--json", "--radius", "3", "--seconds", "0", "--threads", "2"]
    result = subprocess.run([sys.executable, "-c", program, *options], capture_output=True, check=True)
    assert json.loads(result.stdout)["machine"]["threads"] == 2
