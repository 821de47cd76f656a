"""Disordered sites: refused, given to their main element, or kept as mixed sites."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from pymatgen.core import Lattice, Structure

from lazygraph import GraphBuilder, Radius, StructureError, load
from lazygraph.features import ElementTable
from lazygraph.io.store.summary import summarize
from lazygraph.report import Report
from lazygraph.structures.elements import SYMBOLS
from tests.io.inputs import assert_same, cif, load_checking_warnings, poscar, warns_if, write
from tests.samples import copper, mixed_sites
from tests.shared import shared_path


def site_species(structures):
    """Return element -> share for each site, as a model sees them."""
    build = GraphBuilder(Radius(0.5), atom_features={"x": ElementTable.one_hot()}, dtype=torch.float64)
    rows = build(structures).atom_features["x"].tolist()
    return [{SYMBOLS[z]: round(share, 9) for z, share in enumerate(row, 1) if share} for row in rows]


def load_sites(tmp_path, sites, disorder="mix"):
    return load(
        write(tmp_path, {"a.cif": cif(["X0 Cs .5 .5 .5 1", *sites], 3.5)}) / "a.cif", disorder=disorder
    )


@pytest.mark.parametrize(
    ("sites", "expected", "numbers"),
    [
        (["A Fe 0 0 0 .3", "B Mg 0 0 0 .7"], [{"Fe": 0.3, "Mg": 0.7}], [12]),
        (["A Fe 0 0 0 .3", "B Mg 1 0 0 .4", "C Fe 0 0 .9999 .3"], [{"Fe": 0.6, "Mg": 0.4}], [26]),
        (["A O 0 0 0 .2"], [{"O": 0.2}], [8]),
        (["A O .05 0 0 .5", "B O .95 0 0 .5"], [{"O": 0.5}, {"O": 0.5}], [8, 8]),
        (["A Fe 0 0 0 .52", "B Mg 0 0 0 .5"], [{"Fe": 0.52, "Mg": 0.5}], [26]),
        (["A Fe 0 0 0 1", "B Mg 0 0 0 0", "C O .5 0 0 0"], [{"Fe": 1}], [26]),
        (["A Fe2+ 0 0 0 .333", "B Fe3+ 0 0 0 .666"], [{"Fe": 1}], [26]),
    ],
)
def test_each_site_keeps_its_elements_and_shares(sites, expected, numbers, tmp_path):
    structures = load_sites(tmp_path, sites)
    assert (site_species(structures), structures.numbers.tolist()) == ([{"Cs": 1}, *expected], [55, *numbers])
    assert bool(structures.atom_properties) == (expected != [{"Fe": 1}])
    assert structures.report == Report()


@pytest.mark.parametrize(
    ("sites", "disorder", "message"),
    [
        (
            ["A Fe 0 0 0 1", "B Mg 0 0 0 1"],
            "mix",
            r"a\.cif: site A is 100% Fe and 100% Mg, which overfills it",
        ),
        (["A Fe 0 0 0 -.2"], "mix", "site A has the occupancy -0.2"),
        (["A Fe 0 0 0 -.2"], "majority", "site A has the occupancy -0.2"),
    ],
)
def test_refusals(sites, disorder, message, tmp_path):
    with pytest.raises(StructureError, match=message):
        load_sites(tmp_path, sites, disorder)


@pytest.mark.parametrize(
    ("sites", "message", "kept", "is_doubtful"),
    [
        (["A Fe 0 0 0 .3", "B Mg 0 0 0 .7"], "site A is 30% Fe and 70% Mg", [12], False),
        (["A Fe 0 0 0 .3", "B Mg 1 0 0 .4", "C Fe 0 0 .9999 .3"], "60% Fe and 40% Mg", [26], False),
        (["A O 0 0 0 .9"], "90% O", [8], False),
        (["A O 0 0 0 .2"], "20% O", [], True),
        (["A Fe 0 0 0 .5", "B Mg 0 0 0 .5"], "50% Fe and 50% Mg", [26], True),
        (["A Fe 0 0 0 1", "B Mg 0 0 0 1"], "100% Fe and 100% Mg", [26], True),
        (["A O .05 0 0 .5", "B O .95 0 0 .5", "C O .5 0 0 .5"], "50% O", [8, 8], True),
    ],
)
def test_a_disordered_site_is_refused_or_goes_to_its_majority(sites, message, kept, is_doubtful, tmp_path):
    with pytest.raises(
        StructureError, match=f'{message}. Pass disorder="majority".*"mix".*\n.*errors="skip"'
    ):
        load_sites(tmp_path, sites, disorder="raise")
    # Beside the caesium, only a tenth of an atom is little.
    with warns_if(message != "90% O", "more than half" if is_doubtful else "changes the composition"):
        structures = load_sites(tmp_path, sites, disorder="majority")
    assert (structures.numbers.tolist(), structures.report.ordered) == ([55, *kept], ["a.cif"])
    assert any("more than half" in remark.reason for remark in structures.report.warnings) == is_doubtful


@pytest.mark.parametrize(
    "sites", [["A Fe2+ 0 0 0 .333", "B Fe3+ 0 0 0 .666"], ["A Fe 0 0 0 1.00(2)"], ["A Fe 0 0 0 ."]]
)
def test_one_element_that_fills_its_site_is_ordered(sites, tmp_path):
    structures = load_sites(tmp_path, sites, disorder="raise")
    assert (structures.numbers.tolist(), structures.report.ordered) == ([55, 26], [])


def test_alternate_locations_keep_their_places(tmp_path):
    line = "ATOM  {:5d}  O  {}HOH A   1    {:8.3f}   0.000   0.000{:6.2f}  0.00           O\n"
    write(tmp_path, {"a.pdb": line.format(1, "A", 0, 0.25) + line.format(2, "B", 1.5, 0.75) + "END\n"})
    structures = load(tmp_path / "a.pdb", disorder="mix")
    found = zip(structures.positions[:, 0].tolist(), site_species(structures), strict=True)
    assert dict(found) == {0: {"O": 0.25}, 1.5: {"O": 0.75}}


def test_site_properties_stay_with_their_sites():
    species = [{"Au": 0.3, "Cu": 0.7}, {"O": 0.1}, "Fe"]
    alloy = Structure(4 * np.eye(3), species, np.eye(3) / 2, site_properties={"magmom": [1, 2, 3]})
    structures = load(alloy, disorder="mix")
    assert site_species(structures) == [{"Au": 0.3, "Cu": 0.7}, {"O": 0.1}, {"Fe": 1}]
    assert structures.atom_properties["magmom"].tolist() == [1, 2, 3]
    with pytest.raises(StructureError, match="Structure 0: site 0 is 30% Au and 70% Cu"):
        load(alloy)
    with pytest.warns(UserWarning, match="more than half"):
        structures = load(alloy, disorder="majority")
    assert (structures.numbers.tolist(), structures.atom_properties["magmom"].tolist()) == ([29, 26], [1, 3])


def test_sites_of_any_number_of_elements_go_through_workers_a_table_and_the_store(tmp_path):
    five = dict.fromkeys(("Cr", "Mn", "Fe", "Co", "Ni"), 0.2)
    files = {f"m{index:03}.vasp": poscar(29) for index in range(300)}
    files |= {
        "a.cif": cif(["A Li 0 0 0 .5"], 3),
        "z.cif": cif([f"{symbol}1 {symbol} 0 0 0 .2" for symbol in five], 3),
    }
    table = "".join(f"{name},1\n" for name in sorted(files, reverse=True))
    write(tmp_path / "files", files | {"id_prop.csv": table})
    load(tmp_path / "files", disorder="mix", workers=2, store=tmp_path / "store")
    stored = load(tmp_path / "store", store=tmp_path / "copy")
    assert site_species(stored) == [five, *[{"Cu": 1}] * 300, {"Li": 0.5}]
    assert load(tmp_path / "store").report.incomplete == {}
    assert set(summarize(stored)["elements"]) == {*five, "Cu", "Li"}


def rock_salt(*cations):
    corners = [[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    return Structure(Lattice.cubic(4.2), [*cations, *"OOOO"], [*corners, *np.add(corners, 0.5)])


SOME_IRON, MORE_IRON = {"Mg": 0.7, "Fe": 0.3}, {"Mg": 0.6, "Fe": 0.4}
HALVES = {"Mg": 0.5, "Fe": 0.5}


@pytest.mark.parametrize(
    ("cations", "kept"),
    [
        ([SOME_IRON] * 4, [SOME_IRON]),
        ([SOME_IRON] * 2 + [MORE_IRON] * 2, [SOME_IRON, MORE_IRON]),
        ([SOME_IRON] * 3 + [{"Mg": 1}], [SOME_IRON] * 3 + [{"Mg": 1}]),
        ([{"Mg": 0.9}] * 2 + [{"Mg": 1}] * 2, [{"Mg": 0.9}, {"Mg": 1}]),
        ([HALVES] * 3 + [dict(reversed(HALVES.items()))], [HALVES]),
    ],
)
def test_reduction_merges_only_sites_that_are_filled_alike(cations, kept):
    def kinds(sites):
        counts = Counter(tuple(sorted(site.items())) for site in sites)
        return {site: count / len(sites) for site, count in counts.items()}

    expected = [*kept, *[{"O": 1}] * len(kept)]
    assert kinds(site_species(load(rock_salt(*cations), disorder="mix"))) == kinds(expected)


def test_mixed_sites_with_labels_on_their_atoms_keep_their_cell():
    alloy = Structure(Lattice.cubic(3.0), [{"Fe": 0.6, "Ni": 0.4}] * 2, [[0, 0, 0], [0.5, 0.5, 0.5]])
    record = {"structure": alloy, "magmoms": [2.0, 1.0]}
    for source in (record, record | {"structure": alloy.as_dict()}):
        assert load([source], disorder="mix").atom_properties["magmoms"].tolist() == [2, 1]
    with pytest.raises(StructureError, match=r"'magmoms' has shape \(4,\), for 2 atoms"):
        load([record | {"magmoms": [1.0] * 4}], disorder="mix")


def test_mixed_structures_load_as_they_are_or_by_majority():
    assert_same(load(mixed_sites()), mixed_sites())
    with pytest.warns(UserWarning, match="from OMg0.7Fe0.3Li0.4 to OMg, and no element fills more than half"):
        ordered = load(mixed_sites() + copper(), disorder="majority", primitive=False)
    assert (ordered.numbers.tolist(), ordered.atom_properties) == ([8, 12, 6, 6, 6, 6], {})
    assert ordered.report.ordered == ["alloy"]


def test_majority_warns_when_the_composition_changes_much():
    species = [{"Li": 20 / 28}] * 28 + [{"Ge": 0.5, "P": 0.5}] * 4 + ["P"] * 2 + ["S"] * 24
    crystal = Structure(Lattice.cubic(10), species, np.random.default_rng(0).random((58, 3)))
    with pytest.warns(UserWarning, match='from Li20Ge2P4S24 to Li28Ge4P2S24.*Pass disorder="mix"'):
        load(crystal, disorder="majority")


def test_majority_says_nothing_of_a_trace():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        structures = load(rock_salt(*[{"Mg": 0.97, "Fe": 0.03}] * 4), disorder="majority")
    assert sorted(structures.numbers.tolist()) == [8, 12]


def test_real_cifs_have_the_composition_that_pymatgen_reads():
    folder = shared_path("data/files/cif")
    structures = load_checking_warnings(folder, disorder="mix", errors="skip", primitive=False)
    mixed = [one for one in structures if (one.atom_properties["occupant_0"] > 0).any()]
    assert len(mixed) >= 3
    for one in mixed:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = Structure.from_file(folder / one.ids[0]).composition.element_composition.as_dict()
        assert sum(map(Counter, site_species(one)), Counter()) == pytest.approx(expected, abs=0.01), one.ids


def test_majority_orders_a_store_of_mixed_sites(tmp_path):
    alloy = Structure(Lattice.cubic(3.0), [{"Cu": 0.96, "Au": 0.04}, "Zn"], [[0, 0, 0], [0.5, 0.5, 0.5]])
    load(alloy, disorder="mix", store=tmp_path / "mixed")
    for store in (None, tmp_path / "ordered"):
        ordered = load(tmp_path / "mixed", disorder="majority", store=store)
        assert (ordered.numbers.tolist(), ordered.atom_properties) == ([29, 30], {})
    with pytest.raises(ValueError, match="would overwrite the source"):
        load(tmp_path / "mixed", disorder="majority", store=tmp_path / "mixed")
