"""A training step issues few operations and never waits for the GPU, whatever the size of its batch."""

import pytest

from lazygraph.benchmark.prototypes import load_prototypes


@pytest.mark.parametrize(
    ("forces", "amp", "most"), [(False, False, 450), (False, True, 450), (True, False, 2000)]
)
@pytest.mark.parametrize("symmetry", [False, True])
def test_a_step_of_the_published_model(forces, amp, most, symmetry, stand_in):
    from bench.operations import count, our_loss

    counts = count(our_loss(load_prototypes()[:4], forces, symmetry), amp)
    assert 100 < counts["Operations"] <= most
    assert counts["Waits"] == 0
