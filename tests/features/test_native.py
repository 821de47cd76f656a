"""The bases in C++ give torch's values. `test_builtin.py` compares them with scipy and e3nn."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import special

from lazygraph import GraphBuilder, LineGraph, Radius, _cpu
from lazygraph.features import BesselBasis, FourierBasis, GaussianBasis, LegendreBasis, SphericalHarmonics
from tests.samples import copper

KINDS = [GaussianBasis(0, 8, 41), BesselBasis(8, 8), LegendreBasis(6), SphericalHarmonics(3)]
BASES = [
    *KINDS,
    GaussianBasis(-1, 1, 1, width=0.7),
    BesselBasis(3, 19),
    FourierBasis(8),
    SphericalHarmonics(0),
]
# With what torch's own rounding of a center, a frequency or a recurrence gives.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-5}

each_basis = pytest.mark.parametrize("basis", BASES, ids=str)
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(params=_cpu.simd_levels())
def calls(request, monkeypatch):
    """The calls into C++, which runs at each SIMD level."""
    seen, expand = [], _cpu.expand
    monkeypatch.setenv("LAZYGRAPH_SIMD", request.param)
    monkeypatch.setattr(_cpu, "expand", lambda *arguments: seen.append(arguments) or expand(*arguments))
    return seen


def inputs_for(basis, rows, dtype=torch.float32):
    shape = (rows, 3) if basis.field == "vectors" else (rows,)
    low, high = (0, 12) if basis.field == "distances" else (-1, 1)
    return torch.tensor(np.random.default_rng(0).uniform(low, high, shape), dtype=dtype)


def assert_torchs(basis, values):
    tolerance = TOLERANCES[values.dtype]
    actual, expected = basis(values), basis._expand(values)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert actual.is_contiguous()


@each_dtype
@each_basis
def test_any_layout(basis, dtype, calls):
    values = inputs_for(basis, 120, dtype)
    layouts = [
        *(
            values,
            values[1:],
            values[::7],
            values[0],
            values[:1].expand_as(values),
            values.t().contiguous().t(),
        ),
        *(values.unflatten(0, (4, 30)).transpose(0, 1), torch.complex(values, values).conj().imag[:1]),
    ]
    for layout in layouts:
        assert_torchs(basis, layout)
    assert len(calls) == len(layouts)
    assert_torchs(basis, values[:0])
    assert torch.equal(values, inputs_for(basis, 120, dtype))


@each_dtype
@each_basis
def test_odd_values(basis, dtype, calls):
    odd = [math.nan, 0, -0.0, 1e-44, 1e-30, 1e-13, 1e-6, 1, -1, -3, 8, 8.5, 1e3, 1e9]
    if basis.field != "cosines":
        odd += [math.inf, -math.inf]
    elif dtype is torch.float32:
        odd.remove(1e9)  # Its powers overflow.
    values = torch.tensor(odd, dtype=dtype)
    assert_torchs(basis, torch.cartesian_prod(values, values, values) if basis.field == "vectors" else values)
    assert calls


@each_dtype
def test_sines_and_exponentials_are_right_to_rounding(dtype, calls):
    """These bases round no argument, so all error is that of the elementary functions."""
    epsilon = torch.finfo(dtype).eps
    phases = torch.cat([torch.logspace(-6, 12, 4000), torch.linspace(1, 8300, 4000)]).to(dtype)
    heights = BesselBasis(math.pi, 1)(phases)[:, 0].double() * phases / math.sqrt(2 / math.pi)
    assert np.abs(heights.numpy() - np.sin(phases.double().numpy())).max() < 4 * epsilon
    x = torch.arange(0, 6.32, 2**-9, dtype=dtype)
    bells = GaussianBasis(0, 0, 1, width=1)(x)[:, 0].double().numpy()
    squares = x.double().numpy() ** 2
    assert (np.abs(bells / np.exp(-squares) - 1) < (2 + squares) * epsilon).all()
    assert len(calls) == 2


def test_every_width_up_to_the_widest(calls):
    cosines = inputs_for(LegendreBasis(0), 37, torch.float64)
    for degree in (*range(18), 1023):
        expected = torch.tensor(special.eval_legendre(np.arange(degree + 1), cosines.numpy()[:, None]))
        for dtype, tolerance in TOLERANCES.items():
            actual = LegendreBasis(degree)(cosines.to(dtype)).double()
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    for basis in (GaussianBasis(0, 8, 1024, width=1), SphericalHarmonics(31)):
        assert_torchs(basis, inputs_for(basis, 19, torch.float64))


@each_dtype
@each_basis
def test_a_row_does_not_depend_on_its_batch(basis, dtype, calls):
    values = inputs_for(basis, 40, dtype)
    values[[5, 30]], values[13] = math.nan, 1e5
    whole = basis(values).nan_to_num(7)
    for first in range(0, 40, 3):
        for count in (1, 7, 17, 40):
            assert torch.equal(basis(values[first:][:count]).nan_to_num(7), whole[first:][:count])


@pytest.mark.parametrize("basis", KINDS, ids=str)
def test_thread_count_changes_no_bit(basis, calls, monkeypatch):
    values = inputs_for(basis, 500_003 // basis.size)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = basis(values)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(basis(values), alone)
    assert [call[-1] for call in calls] == [1, 3]
    torch.testing.assert_close(
        alone[::97], basis._expand(values[::97]), rtol=0, atol=TOLERANCES[torch.float32]
    )


def test_a_builder_uses_them_and_its_outputs_are_ordinary_tensors(calls):
    build = GraphBuilder(Radius(3.0), LineGraph(), triplet_features={"p": LegendreBasis(6)}, device="cpu")
    with torch.no_grad():
        kept = build(copper()).triplet_features["p"]
    copy = pickle.loads(pickle.dumps(kept))
    build(copper()).triplet_features["p"].zero_()
    assert len(calls) == 2
    assert torch.equal(kept, copy)
    weight = torch.ones((), requires_grad=True)
    kept.mul_(weight).sum().backward()
    torch.testing.assert_close(weight.grad, copy.sum())


def test_a_changed_attribute_counts(calls):
    bessel, gaussian, values = BesselBasis(8, 8), GaussianBasis(0, 8, 41), torch.linspace(0, 8, 20)
    bessel(values), gaussian(values)
    bessel.cutoff, gaussian.width = 5.0, 0.5
    assert torch.equal(bessel(values), BesselBasis(5, 8)(values))
    assert torch.equal(gaussian(values), GaussianBasis(0, 8, 41, width=0.5)(values))


def test_whole_numbers_and_wrong_shapes(calls):
    assert torch.equal(BesselBasis(8, 8)(torch.arange(5)), BesselBasis(8, 8)(torch.arange(5.0)))
    with pytest.raises(ValueError, match="unpack"):
        SphericalHarmonics(2)(torch.ones(6, 2))
