"""Every adapter trains on `force` and `virial` columns, or says what it leaves out."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from lazygraph import StructureError, Structures, load
from lazygraph.adapters.base import read_target
from lazygraph.transforms import Rotate
from tests.adapters.inputs import GPA

FORCES = [[0.1, 0.2, 0.3], [-0.1, -0.2, -0.3]]
# A cell of 64 Å³ under compression.
VIRIAL = np.array([[6.4, 0.64, 0], [0.64, 12.8, 0], [0, 0, 19.2]])
STRESS = -VIRIAL / 64


def text(forces="force", stress="virial", values=VIRIAL):
    rows = [
        f"Cu {place} {' '.join(map(str, row))}\n"
        for place, row in zip(("0 0 0", "2 2 1"), FORCES, strict=True)
    ]
    tensor = " ".join(map(str, np.ravel(values)))
    columns = f"Properties=species:S:1:pos:R:3:{forces}:R:3"
    return f'2\nLattice="4 0 0 0 4 0 0 0 4" {columns} energy=-7 {stress}="{tensor}"\n{"".join(rows)}'


@pytest.fixture
def read(tmp_path):
    def read(*frames):
        (tmp_path / "frames.xyz").write_text("".join(frames))
        return load(tmp_path / "frames.xyz")

    return read


def chgnet(structures, **options):
    from lazygraph.adapters.chgnet import Collate

    targets = Collate(device="cpu", **options)(structures)[1]
    return [torch.cat(targets[key]) if key in targets else None for key in "fs"]


def matgl(structures, **options):
    from lazygraph.adapters.matgl import Collate

    batch = Collate(device="cpu", **options)(structures)
    forces, stresses = batch[4:] or (None, None)
    return forces, stresses if stresses is not None and stresses.any() else None


def alignn(structures):
    from lazygraph.alignn import Collate

    names = {"target_grad": "atomwise_grad", "target_stress": "stresses"}
    collate = Collate(target="energy", backend="torch", device="cpu", **names)
    collate._labels = replace(collate._labels, optional=frozenset(names.values()))  # as from a config
    data = collate(structures)[0].ndata
    return data.get("atomwise_grad"), data["stresses"][::2].flatten(0, 1) if "stresses" in data else None


@pytest.fixture(params=[chgnet, matgl, alignn])
def labels_of(request):
    """Gives the forces, and the stresses as (3 B, 3) in GPa, or None where the batch has none."""
    pytest.importorskip(request.param.__name__)
    return request.param


@pytest.mark.parametrize(
    "frames",
    [[text()], [text(stress="virials")], [text(), text("forces", "stress", STRESS)]],
    ids=["virial", "virials", "both"],
)
def test_they_are_used(labels_of, read, frames):
    forces, stresses = labels_of(read(*frames))
    np.testing.assert_allclose(forces, FORCES * len(frames), rtol=1e-6)
    np.testing.assert_allclose(stresses, np.tile(GPA * STRESS, (len(frames), 1)), rtol=1e-6)


def test_a_stress_comes_before_a_virial(labels_of, read):
    structures = read(text())
    structures.properties["stress"] = torch.eye(3)[None]
    np.testing.assert_allclose(labels_of(structures)[1], GPA * np.eye(3), rtol=1e-6)


@pytest.mark.parametrize(
    ("frame", "kind", "name"),
    [
        (text("REF_forces", "target", 1), "forces", "REF_forces"),
        (text(stress="dft_virial"), "stress", "dft_virial"),
        (text(values=range(6)), "stress", "virial"),
    ],
    ids=["forces", "virial", "six numbers"],
)
def test_a_label_that_is_left_out_is_named(labels_of, read, frame, kind, name):
    with pytest.warns(UserWarning, match=rf"gets no {kind}, though the structures have \['{name}'\]"):
        assert labels_of(read(frame))[kind == "stress"] is None


@pytest.mark.parametrize("labels_of", [chgnet, matgl], indirect=True)
def test_the_options_decide(labels_of, read):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        forces, stresses = labels_of(read(text("REF_forces")), forces="REF_forces", stress=None)
    assert (len(forces), stresses) == (2, None)
    with pytest.warns(UserWarning, match="'virial', which is taken for a stress"):
        labels_of(read(text()), stress="virial")


def test_alignn_takes_no_virial_for_a_stress_of_unknown_unit(read):
    pytest.importorskip("alignn")
    from lazygraph.alignn import Collate

    options = {"target": "energy", "backend": "torch", "device": "cpu"}
    forces = Collate(target_grad="forces", **options)(read(text()))[0].ndata["forces"]
    np.testing.assert_allclose(forces, FORCES, rtol=1e-6)
    with pytest.raises(StructureError, match="no label 'stress'"):
        Collate(target_stress="stress", **options)(read(text()))


def test_a_force_column_turns_with_its_structure(read):
    structures = read(text())
    turned = Rotate()(structures)
    torch.testing.assert_close(
        turned.atom_properties["force"], structures.atom_properties["force"] @ turned.cell[0] / 4
    )


def test_the_charge_and_spin_of_molecules_do_not_compete_with_the_only_label():
    from pymatgen.core import Molecule

    molecule = Molecule(["H", "H"], [[0, 0, 0], [0, 0, 0.7]], properties={"gap": 1.5})
    assert read_target(Structures.from_objects(molecule), None).tolist() == [1.5]
