"""XDATCAR, OUTCAR and vasprun.xml."""

import ase.io
import ase.units
import numpy as np
import pytest
from pymatgen.core.trajectory import Trajectory
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, load
from tests.io.formats.samples import QUARTZ, read
from tests.io.inputs import write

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
