import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, random_split

from lazygraph import StructureError, Structures
from lazygraph.structures.datasets import gather
from tests.data.helpers import assert_same, labelled

PARTS = [labelled(count, seed, most_atoms=4) for seed, count in enumerate((5, 1, 9))]


@st.composite
def nestings(draw, depth=3):
    """A wrapped dataset, and the same structures joined into one."""
    kind = draw(st.sampled_from(["plain", "subset", "concat"] if depth else ["plain"]))
    if kind == "plain":
        return (draw(st.sampled_from(PARTS)),) * 2
    inner, joined = draw(nestings(depth - 1))
    if kind == "concat":
        other, more = draw(nestings(depth - 1))
        return ConcatDataset([inner, Subset(other, []), other]), joined + more
    chosen = draw(st.lists(st.integers(-len(joined), len(joined) - 1), min_size=1, max_size=8))
    return Subset(inner, draw(st.sampled_from([list, tuple, np.array, torch.tensor]))(chosen)), joined[chosen]


@given(nestings(), st.data())
def test_any_nesting_gathers_what_the_joined_structures_hold(nesting, data):
    dataset, joined = nesting
    indices = data.draw(st.lists(st.integers(-len(joined), len(joined) - 1), max_size=12))
    assert_same(gather(dataset, indices), joined[indices])


def test_each_structures_inside_is_gathered_from_once(monkeypatch):
    dataset = random_split(ConcatDataset([PARTS[0], Subset(PARTS[2], range(2, 9))]), [12, 0])[0]
    sources, original = [], Structures.__getitem__
    monkeypatch.setattr(
        Structures, "__getitem__", lambda self, index: sources.append(self) or original(self, index)
    )
    gather(dataset, range(12))
    assert len(sources) == 3  # The third puts the parts in order.


def test_a_batch_from_one_part_has_the_properties_of_all():
    other = PARTS[2].replace(properties={"gap": torch.ones(9)}, atom_properties={})
    for indices in ([0, 1], [7, 6], [7, 0]):
        assert_same(gather(ConcatDataset([PARTS[0], other]), indices), (PARTS[0] + other)[indices])


def test_a_subclass_that_changes_its_items_is_not_bypassed():
    class Doubled(ConcatDataset):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item.replace(positions=2 * item.positions)

    assert torch.equal(gather(Doubled(PARTS), [1, 0]).positions, 2 * PARTS[0][[1, 0]].positions)


def test_lists_of_objects_and_targets_mix_with_structures():
    build = pytest.importorskip("ase.build")
    pairs = [(build.molecule("H2O"), 7.0), (build.bulk("Cu"), 8.0)]
    batch = gather(ConcatDataset([PARTS[1], pairs]), [2, 0, 1])
    assert batch.properties["target"].tolist() == [8, 0, 7]
    assert gather(pairs, [1, 1, 0]).ids == ["1", "1", "0"]
    assert batch.num_atoms.tolist() == [1, len(PARTS[1].numbers), 3]


def test_bad_indices_and_items_are_refused():
    with pytest.raises(IndexError, match="Index 15 is out of range for 15"):
        gather(ConcatDataset(PARTS), [15])
    with pytest.raises(StructureError, match=r"2 items of the list.* 6 structures.*ConcatDataset"):
        gather(PARTS, [0, 1])
