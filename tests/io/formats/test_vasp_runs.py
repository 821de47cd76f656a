"""XDATCAR, OUTCAR and vasprun.xml."""

import gzip

import ase.io
import ase.units
import numpy as np
import pytest
import torch
from pymatgen.core.trajectory import Trajectory
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, Structures, load
from lazygraph.io.formats import parsing
from tests.io.formats.samples import QUARTZ, read
from tests.io.inputs import warns_if, write
from tests.shared import shared_path

HEADER = "Cubic salt\n1.0\n4 0 0\n0 4 0\n0 0 4\nK Br\n1 1\n"
FRAME = "Direct configuration=     1\n0 0 0\n0.5 0.5 0.5\n"


@pytest.mark.parametrize(("writer", "stretch"), [("ase", 1), ("pymatgen", 1), ("pymatgen", 1.1)])
def test_what_libraries_write(writer, stretch, tmp_path):
    frames = [QUARTZ.copy(), QUARTZ.copy()]
    frames[1].set_cell(QUARTZ.cell * stretch)
    if writer == "ase":
        ase.io.write(tmp_path / "XDATCAR", frames)
    else:
        structures = [AseAtomsAdaptor.get_structure(atoms) for atoms in frames]
        Trajectory.from_structures(structures, constant_lattice=False).write_Xdatcar(tmp_path / "XDATCAR")
    found = load(tmp_path / "XDATCAR", primitive=False)
    assert found.numbers.tolist() == QUARTZ.numbers.tolist() * 2
    np.testing.assert_allclose(found.cell[1], frames[1].cell, atol=1e-4)
    np.testing.assert_allclose(found.positions[9:], frames[1].get_positions(wrap=writer == "ase"), atol=1e-4)


@pytest.mark.parametrize("name", ["XDATCAR", "a.vasp"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER.replace("K Br", "K_sv/0a1b2c3d Br/9f8e7d6c") + FRAME * 2,
        HEADER + FRAME.replace("0 0 0", "0 0 0 K").replace("5\n", "5 Br\n") * 2,
        HEADER + FRAME.replace("0 0 0", "-0.00-0.00-0.00") * 2,
        (HEADER + FRAME + "\n") * 2,
        (HEADER.replace("Cubic salt", "") + FRAME) * 2,
        HEADER + FRAME + "\n0 0 0\n0.5 0.5 0.5\n",
    ],
    ids=["potentials", "symbols", "touching", "restarted", "untitled", "blank marks"],
)
def test_xdatcar_dialects(name, text, tmp_path):
    structures = read(tmp_path, name, text)
    assert (structures.numbers.tolist(), structures.positions.tolist()) == (
        [19, 35] * 2,
        [[0] * 3, [2] * 3] * 2,
    )


@pytest.mark.parametrize("tail", [FRAME[:-12], FRAME[:20], HEADER, "0.1 0.1 0.1\n" + FRAME])
def test_a_broken_xdatcar(tail, tmp_path):
    with pytest.raises(StructureError, match="cut short"):
        read(tmp_path, "XDATCAR", HEADER + FRAME + tail)


OUTCAR_HEADER = (
    " POTCAR:    PAW_PBE N 08Apr2002\n" * 2
    + " k-points NKPTS = 1 k-points in BZ NKDIM = 1 number of bands NBANDS= 8\n"
    + " k-points in reciprocal lattice and weights: x\n 0 0 0 1\n ions per type = 2\n ISPIN = 1 spin\n"
    + " NELM   = 8;   NELMIN= 2\n EDIFF  = 0.1E-04   stopping-criterion for ELM\n"
)
ITERATION = "---- Iteration 1( 1) ----\n"


def step(energy, is_predicted=False):
    ml = "ML " * is_predicted
    return (
        f"{'' if is_predicted else ITERATION}  {ml}FORCE on cell =-STRESS\n  in kB {energy} 0 0 0 0 0\n"
        " direct lattice vectors\n 6 0 0\n 0 6 0\n 0 0 6\n"
        f" POSITION{' ' * 20}TOTAL-FORCE (eV/Angst){' (ML)' * is_predicted}\n ---\n"
        f" 0 0 0 {energy} 0 0\n 0 0 1.1 0 0 0\n"
        f"  {ml}FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n ---\n"
        f"  free  energy {ml}TOTEN = {energy} eV\n\n"
        f"  {ml}energy  without entropy= {energy} {ml}energy(sigma->0) = {energy}\n"
    )


def test_predictions_stay_out_of_computed_steps(tmp_path):
    text = OUTCAR_HEADER + step(0, True) + step(-16) + step(-9, True) + step(-17)
    structures = read(tmp_path, "OUTCAR", text)
    assert structures.properties["energy"].tolist() == [-16, -17]
    assert structures.atom_properties["forces"][::2, 0].tolist() == [-16, -17]
    np.testing.assert_allclose(structures.properties["stress"][:, 0, 0] / ase.units.GPa, [1.6, 1.7])
    with pytest.warns(UserWarning, match="2 steps come from VASP's machine-learned"):
        assert len(read(tmp_path, "OUTCAR", text + step(-9, True) * 2)) == 2
    with pytest.raises(StructureError, match="every step comes from VASP's machine-learned"):
        read(tmp_path, "OUTCAR", OUTCAR_HEADER + step(-9, True))


def ended(iteration, change, remark=""):
    """The end of an electronic loop, in place of the one iteration of `step`."""
    last = (
        f"-- Iteration 2( {iteration}) --\n total energy-change (2. order) :{change}  (-0.1E-07)\n{remark}\n"
    )
    return step(-5).replace(ITERATION, ITERATION + last)


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (ended(8, "-0.2E-02"), "stopped at NELM = 8 without converging (its last change is 0.002 eV)"),
        (ended(7, "-0.2E-02", "aborting loop EDIFF was not reached (unconverged)"), "did not converge"),
        (step(-5).replace("TOTAL-FORCE", ""), "lacks its positions"),
        (step(-5).replace("in kB -5", "in kB ******"), "cannot be read"),
        (step(-5).replace("0 0 0 -5 0 0", "0 0 0 ************ 0"), "cannot be read"),
        (step(-5).replace(") = -5", ") = ********"), "cannot be read"),
    ],
    ids=range(6),
)
def test_an_odd_step_is_left_out(odd, reason, tmp_path):
    with pytest.warns(UserWarning, match="step 2"):
        structures = read(tmp_path, "OUTCAR", OUTCAR_HEADER + step(-4) + odd + ended(8, "-0.2E-05"))
    assert (structures.ids, structures.properties["energy"].tolist()) == (["OUTCAR@0", "OUTCAR@2"], [-4, -5])
    [skipped] = structures.report.skipped
    assert f"step 2 {reason}" in skipped.reason


def test_forces_below_their_energy(tmp_path):
    def in_old_order(energy):
        forces, mark, energies = step(energy).removeprefix(ITERATION).partition("  FREE")
        return ITERATION + mark + energies + forces

    structures = read(tmp_path, "OUTCAR", OUTCAR_HEADER + in_old_order(-4) + in_old_order(-5))
    assert structures.atom_properties["forces"][::2, 0].tolist() == [-4, -5]
    assert structures.properties["energy"].tolist() == [-4, -5]


def test_runs_end_to_end_keep_their_own_elements(tmp_path):
    text = OUTCAR_HEADER + step(-4) + OUTCAR_HEADER.replace("PBE N ", "PBE O_h ") + step(-5)
    assert read(tmp_path, "OUTCAR", text).numbers.tolist() == [7, 7, 8, 8]


@pytest.mark.parametrize("axes", ["x", "xyz"])
def test_moments_are_those_of_ase(axes, tmp_path):
    tables = "".join(
        f" magnetization ({axis})\n\n# of ion s p tot\n---\n 1 0 0 {index}.5\n 2 0 0 -1.5\n"
        "---\ntot 0 0 0\n\n\n\n"
        for index, axis in enumerate(axes)
    )
    total = f" number of electron 10.0 magnetization {' 0.5' * len(axes)}\n"
    structures = read(
        tmp_path, "OUTCAR", OUTCAR_HEADER + step(-4).replace(ITERATION, ITERATION + total + tables)
    )
    results = ase.io.read(tmp_path / "OUTCAR").calc.results
    assert structures.atom_properties["magmoms"].tolist() == results["magmoms"].tolist()
    np.testing.assert_array_equal(structures.properties["magmom"][0], results["magmom"], strict=True)


def test_an_outcar_that_breaks_off(tmp_path):
    write(tmp_path, {"CONTCAR": "as a killed run leaves it\n"})
    with pytest.warns(UserWarning, match="breaks off"):
        assert len(read(tmp_path, "OUTCAR", OUTCAR_HEADER + step(-16) + ITERATION)) == 1
    with pytest.raises(StructureError, match="no ionic step is finished"):
        read(tmp_path, "OUTCAR", OUTCAR_HEADER + ITERATION)


STRUCTURE = (
    '<structure><crystal><varray name="basis"><v>3 0 0</v><v>0 3 0</v><v>0 0 3</v></varray></crystal>\n'
    '<varray name="positions"><v>0 0 0</v></varray></structure>\n'
)
ENERGY = '<energy><i name="e_fr_energy">-2</i><i name="e_0_energy">-2</i></energy>\n'


def vasprun(symbol, potential, end="</modeling>\n"):
    return (
        '<modeling>\n<kpoints><varray name="kpointlist"><v>0 0 0</v></varray></kpoints>\n<atominfo>\n'
        f'<array name="atoms"><set><rc><c>{symbol}</c><c>   1</c></rc></set></array>\n'
        '<array name="atomtypes">'
        f"<set><rc><c>1</c><c>{symbol}</c><c>9</c><c>8</c><c>{potential}</c></rc></set></array>\n</atominfo>\n"
        + STRUCTURE.replace("<structure>", '<structure name="initialpos">')
        + f"<calculation><scstep>{ENERGY}</scstep>{STRUCTURE}{ENERGY}</calculation>\n{end}"
    )


@pytest.mark.parametrize(
    ("symbol", "potential", "number"),
    [("X ", " PAW_PBE Xe 07Sep2000", 54), ("r ", "PAW_PBE Zr_sv 04Jan2005", 40), ("Si", "unknown", 14)],
)
def test_the_potential_names_the_element(symbol, potential, number, tmp_path):
    structures = read(tmp_path, "run.XML", vasprun(symbol, potential))
    assert (structures.numbers.tolist(), structures.properties["energy"].tolist()) == ([number], [-2])


def test_an_element_that_nothing_names(tmp_path):
    with pytest.raises(StructureError, match="called 'X', which is no element"):
        read(tmp_path, "vasprun.xml", vasprun("X ", "unknown"))


@pytest.mark.parametrize(
    ("end", "doubt"), [("", "breaks off"), (STRUCTURE + "</modeling>", "1 steps come from")]
)
def test_what_a_vasprun_loses_is_reported(end, doubt, tmp_path):
    with pytest.warns(UserWarning, match=doubt):
        assert len(read(tmp_path, "vasprun.xml", vasprun("Si", "US Si", end))) == 1


def test_the_tables_of_a_plain_vasprun_may_pass_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_LINES", 50_000)
    text = vasprun("Si", "US Si").replace(
        "</calc", "<set>\n" + "<r> 0.0 1.0 </r>\n" * 60_000 + "</set></calc"
    )
    assert len(read(tmp_path, "vasprun.xml", text)) == 1
    with pytest.raises(StructureError, match="which is the limit"):
        read(tmp_path, "vasprun.xml.gz", gzip.compress(text.encode()))


# The energies of the steps that load, how many are left out, and why the first is.
RUNS = {
    "data/public/OUTCAR.sevennet.gz": ([-347.41144759], 0, None),
    "data/public/OUTCAR.Al.gz": ([-3.743359], 0, None),
    "data/public/OUTCAR.Ge.vdw.gz": ([-33.36836054], 0, None),
    "data/public/OUTCAR.ch4.unconverged.gz": ([-23.98994591, -23.9510773], 1, "step 1 stopped at NELM = 15"),
    "data/public/OUTCAR.nwrite0.gz": (
        [-253.13334953, -252.37927641],
        8,
        "step 2 lacks its positions.*NWRITE",
    ),
    "cases/reported_2/vasp-odd-step/OUTCAR": ([-5.1, -5.3], 2, "step 2 lacks its positions"),
    "cases/reported_2/vasp-unconverged-steps/OUTCAR": ([-6.1, -6.2], 1, "step 2 stopped at NELM.*1.9 eV"),
    "cases/reported_2/outcar-finished-called-broken/OUTCAR": ([-6.0], 0, None),
}


@pytest.mark.parametrize("errors", ["raise", "skip"])
@pytest.mark.parametrize("name", RUNS)
def test_real_and_reported_runs(name, errors):
    energies, num_left_out, reason = RUNS[name]
    with warns_if(reason, reason):
        structures = load(shared_path(name), errors=errors)
    assert structures.properties["energy"].tolist() == energies
    assert (len(structures.report.skipped), structures.report.warnings) == (num_left_out, [])


def test_the_stress_of_vasp_5_2():
    stress = load(shared_path("data/public/OUTCAR.Al.gz")).properties["stress"][0]
    np.testing.assert_allclose(stress, -0.090594 * ase.units.GPa * np.eye(3))


def test_a_run_that_never_converged_is_refused():
    with pytest.raises(StructureError, match=r"skipping 5.*step 1 stopped at NELM = 100"):
        load(shared_path("data/public/vasprun.unconverged.xml.gz"))


@pytest.mark.parametrize("name", ["OUTCAR.sevennet", "OUTCAR.ch4.unconverged", "vasprun.unconverged.xml"])
def test_real_steps_are_those_of_ase(name, tmp_path):
    text = gzip.decompress(shared_path(f"data/public/{name}.gz").read_bytes()).decode()
    # With more iterations allowed, every step counts as converged.
    text = text.replace('"NELM">   100', '"NELM">   999').replace("NELM   =     15", "NELM   =     99")
    structures = read(tmp_path, name, text.replace('"PSTRESS">      0.0', '"PSTRESS">     50.0'))
    steps = ase.io.read(tmp_path / name, ":", "vasp-xml" if "xml" in name else "vasp-out")
    expected = Structures.from_objects(steps)
    for part in ("numbers", "positions", "cell", "properties", "atom_properties"):
        torch.testing.assert_close(getattr(structures, part), getattr(expected, part), rtol=1e-6, atol=1e-9)
