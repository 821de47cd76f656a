"""The recipes in adapters.md run, and each one's model learns."""

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.io import write

from tests.adapters.packages import RECIPES, contained, need
from tests.docs.test_python import EXAMPLES

pytestmark = pytest.mark.slow


@pytest.fixture
def frames(workspace):
    rng, frames = np.random.default_rng(0), [bulk("Cu", a=3.8, cubic=True) for _ in range(8)]
    for atoms in frames:
        atoms.symbols[0], atoms.calc = "Au", EMT()
        atoms.rattle(0.1, rng=rng)
        atoms.get_stress()
    write("emt.extxyz", frames)


def loss_of(package, names):
    """Return the project's own loss on the recipe's whole data set."""
    model, batch = names["model"], names["collate"](names.get("frames") or names["crystals"])
    if package == "mace":
        return names["criterion"](batch, model(batch.to_dict(), compute_stress=True))
    if package == "nequip":
        return names["criterion"](model(batch), batch)["weighted_sum"]
    if package == "sevenn":
        output = model(batch)
        return sum(weight * loss.get_loss(output, model) for loss, weight in names["trainer"].loss_functions)
    return names["criterion"](model(*batch[0])[0], batch[1])


@pytest.mark.parametrize("place", RECIPES)
def test_the_recipe_learns(place, frames, monkeypatch):
    need(package := RECIPES[place])
    recipe, *others = [example for example in EXAMPLES if example.place == place]
    names, before = {}, []
    step = torch.optim.Adam.step

    def note_the_first_loss(optimizer):
        if not before:
            before.append(loss_of(package, names).item())
        return step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", note_the_first_loss)
    with contained():
        torch.manual_seed(0)
        exec(recipe.blocks[0], names)
        # SevenNet's starts from trained weights, and takes two small steps.
        assert loss_of(package, names).item() < before[0] * (1 if package == "sevenn" else 0.5)
        for block in [*recipe.blocks[1:], *(block for other in others for block in other.blocks)]:
            exec(block, names)
