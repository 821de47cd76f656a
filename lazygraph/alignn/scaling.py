"""`Scaling`: from the outputs of a network's last layer, of order one, to the user's labels."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lazygraph.graph import Graph
from lazygraph.structures import Structures
from lazygraph.structures.elements import MAIN_OCCUPANT, NUMBERS, SYMBOLS, occupants, weighted_rows

Floats = NDArray[np.float64]

# The strengths of the ridge regression, from none to so much that only the mean is left.
_RIDGES = (10.0 ** np.arange(-10, 5)).astype(np.float64)
_STRUCTURES_AT_ONCE = 16_384
# A label that is no total gets offsets for its elements if they leave at most this share of its spread.
# Formation energies are left with nearly half, and the network learns those better without offsets.
_WORTH_OFFSETS = 0.25
# A label of unknown kind is a total if that leaves at most this share of the error. Chance gives about 1.
_CLEARLY_BETTER = 0.9
# Relative to a label, what is left of it after a fit is rounding below this.
_ROUNDING = 1e-7


@dataclass(frozen=True)
class Scaling:
    """What a run knows of its K targets. Without a `scale`, the last layer's outputs stay as they are.

    A prediction is `(output * scale + mean + the mean offset of the atoms) / factor`. For a total, that is
    multiplied by the number of atoms.

    Attributes:
        names: the user's name for each target.
        classes: the text of each class, unless they are numbers.
        offsets: symbol -> K numbers. An element that is not listed has none.
        factor: the `target_multiplication_factor` with which ALIGNN, or an earlier release, has trained.
    """

    names: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    is_total: tuple[bool, ...] = ()
    scale: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    offsets: dict[str, tuple[float, ...]] = field(default_factory=dict)
    factor: float = 1.0

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_record(saved: Any, width: int) -> Scaling:
        """Raise `KeyError`, `TypeError` or `ValueError` if it is no scaling of `width` outputs."""

        def row(values: Any, kind: type = float) -> tuple[Any, ...]:
            if len(values) not in (0, width) or not all(map(math.isfinite, values)):
                raise ValueError(f"{values!r:.60} are not {width} numbers")
            return tuple(map(kind, values))

        return Scaling(
            names=tuple(map(str, saved["names"])),
            classes=tuple(map(str, saved["classes"])),
            is_total=row(saved["is_total"], bool),
            scale=row(saved["scale"]),
            mean=row(saved["mean"]),
            offsets={SYMBOLS[NUMBERS[name]]: row(each) for name, each in dict(saved["offsets"]).items()},
            factor=float(saved["factor"]),
        )

    def fold(self, weights: dict[str, Tensor], head: str) -> dict[str, Tensor]:
        """Return weights whose last layer, `head`, applies the scale and the mean itself."""
        if not self.scale:
            return weights
        return _map_head(weights, head, _doubles(self.scale), _doubles(self.mean))

    def unfold(self, weights: dict[str, Tensor], head: str) -> dict[str, Tensor]:
        """Undo `fold`."""
        if not self.scale:
            return weights
        scale = _doubles(self.scale)
        return _map_head(weights, head, 1 / scale, -_doubles(self.mean) / scale)

    def standardize(self, structures: Structures, labels: Tensor) -> Tensor:
        """Return the (B, K) outputs with which the last layer would predict these labels."""
        scaler = Scaler(self, labels.shape[1])
        sizes = scaler.sizes(structures.num_atoms)
        owners = torch.repeat_interleave(structures.num_atoms)
        return (labels * self.factor / sizes - scaler.offsets_of(structures, owners)) / scaler.scale


class Scaler(nn.Module):
    """A `Scaling` on a network's device. It adds nothing to the state dict."""

    scale: Tensor
    mean: Tensor
    table: Tensor
    is_total: Tensor

    def __init__(self, scaling: Scaling, width: int) -> None:
        super().__init__()
        self.scaling = scaling
        table = torch.zeros(len(SYMBOLS), width, dtype=torch.float64)
        for symbol, offsets in scaling.offsets.items():
            table[NUMBERS[symbol]] = _doubles(offsets)
        buffers = {
            "scale": _doubles(scaling.scale or (1.0,) * width),
            "mean": _doubles(scaling.mean or (0.0,) * width),
            "table": table,
            "is_total": torch.tensor(scaling.is_total or (False,) * width),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def stretch(self, out: Tensor) -> Tensor:
        """Apply the scale to the last layer's (B, K) outputs. Forces are the gradient of the result."""
        return out * self.scale.to(out.dtype) if self.scaling.scale else out

    def finish(self, graph: Graph, out: Tensor) -> Tensor:
        """Apply all the rest. That is done in float64, as an energy may be 10⁷ times its error."""
        if self.scaling.scale:
            out = out + self.offsets_of(graph, graph.batch)
        if any(self.scaling.is_total):
            out = out.double() * self.sizes(graph.num_atoms)
        return out if self.scaling.factor == 1 else out / self.scaling.factor

    def sizes(self, num_atoms: Tensor) -> Tensor:
        """Return (B, K): the number of atoms for a total, and else 1."""
        return num_atoms.unsqueeze(1).where(self.is_total, 1)

    def offsets_of(self, sites: Graph | Structures, owners: Tensor) -> Tensor:
        """Return the mean, plus each structure's mean offset. `owners` has the structure of each atom."""
        if not self.scaling.offsets:
            return self.mean
        if MAIN_OCCUPANT in sites.atom_properties:
            rows = weighted_rows(self.table, *occupants(sites))
        else:
            rows = self.table.index_select(0, sites.numbers.long())
        sums = rows.new_zeros(len(sites.num_atoms), rows.shape[1]).index_add_(0, owners, rows)
        return self.mean + sums / sites.num_atoms.unsqueeze(1)


class Fit(NamedTuple):
    """One label, as far as the composition explains it. All but `error` are per atom if it is a total."""

    mean: float
    offsets: Floats  # For each atomic number.
    spread: float  # The root mean square of the label about its mean.
    left: float  # The same about the fit, as expected for new structures.
    error: float  # `left`, in the label's own unit.


def fit_scaling(
    known: Scaling, structures: Structures, labels: Tensor, with_offsets: bool, lowest_scale: float = 0.0
) -> Scaling:
    """Return `known` with the scale, mean and offsets that suit the training set and its (B, K) labels."""
    scales, means, columns = [], [], []
    for values, is_total in zip(labels.T, known.is_total, strict=True):
        # Totals and force fields need offsets even for a few materials. Elsewhere those would only memorize.
        fit = fit_composition(structures, values, is_total, for_new_materials=not (is_total or lowest_scale))
        has_offsets = with_offsets and (is_total or fit.left < _WORTH_OFFSETS * fit.spread)
        scales.append(float(max(fit.left if has_offsets else fit.spread, lowest_scale)) or 1.0)
        means.append(fit.mean)
        columns.append(fit.offsets * has_offsets)
    offsets = _by_symbol(np.stack(columns, 1))
    return replace(known, scale=tuple(scales), mean=tuple(means), offsets=offsets, factor=1.0)


def fits_better_as_total(structures: Structures, values: Tensor) -> bool:
    """Tell whether the compositions explain a label better as a sum over the atoms than as a mean."""
    as_total, as_mean = (fit_composition(structures, values, is_total) for is_total in (True, False))
    return bool(as_total.error < _CLEARLY_BETTER * as_mean.error)


def fit_composition(
    structures: Structures, values: Tensor, is_total: bool, for_new_materials: bool = False
) -> Fit:
    """Fit a number for each element to the (B,) `values`, of which NaN are left out.

    It is a ridge regression towards the mean, whose strength generalized cross-validation chooses (Golub,
    Heath and Wahba 1979). So it does not fit the noise of a small set with many elements. Copies of a
    structure count once in that, and with `for_new_materials` so do all structures of one composition.
    """
    labels = values.double().numpy()
    is_known = ~np.isnan(labels)
    count = int(is_known.sum())
    if not count:
        return Fit(0.0, np.zeros(len(SYMBOLS)), 0.0, 0.0, 0.0)
    sizes = is_known * (structures.num_atoms.numpy() if is_total else 1.0)
    mean = np.nansum(labels) / sizes.sum()
    deviations = np.nan_to_num(labels - mean * sizes)
    typical_size = math.sqrt(np.square(sizes).sum() / count)

    gram, moments, compositions = _normal_equations(structures, sizes, deviations)
    squares = np.square(deviations).sum()
    keys = [compositions[is_known]]
    if not for_new_materials:
        keys.append(labels[is_known] / sizes[is_known])
    distinct = np.unique(keys, axis=1).shape[1]
    offsets, error = _best_ridge_fit(gram, moments, squares, count, distinct, _RIDGES * typical_size**2)
    spread = math.sqrt(squares / count)
    if spread <= _ROUNDING**2 * abs(mean) * typical_size:  # The label is constant.
        return Fit(float(mean), np.zeros(len(SYMBOLS)), 0.0, 0.0, 0.0)
    error = max(error, _ROUNDING * spread)
    return Fit(float(mean), offsets, spread / typical_size, error / typical_size, error)


def refit_offsets(
    scaling: Scaling, structures: Structures, labels: Tensor, fixed: Collection[str]
) -> Scaling:
    """Return the scaling with the offsets of the structures' elements fitted to their (B, K) labels.

    The `fixed` elements keep theirs, and so do those that the structures lack.
    """
    table = Scaler(scaling, labels.shape[1]).table.numpy()
    residuals = scaling.standardize(structures, labels).numpy() * scaling.scale
    is_free = np.array([symbol not in fixed for symbol in SYMBOLS])
    for offsets, left, is_total in zip(table.T, residuals.T, scaling.is_total, strict=True):
        count = int(np.isfinite(left).sum())
        if count and (is_total or offsets.any()):
            gram, moments, _ = _normal_equations(structures, np.isfinite(left) * 1.0, np.nan_to_num(left))
            gram *= np.outer(is_free, is_free)
            # No mean is fitted here, which leaves one more degree of freedom.
            offsets += _best_ridge_fit(gram, moments, np.nansum(left**2), count, count + 1, _RIDGES)[0]
    return replace(scaling, offsets=_by_symbol(table))


def _by_symbol(table: Floats) -> dict[str, tuple[float, ...]]:
    return {SYMBOLS[number]: tuple(row.tolist()) for number, row in enumerate(table) if row.any()}


def _normal_equations(structures: Structures, sizes: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return XᵀX and Xᵀ `values`, where X has each structure's shares of the elements times its size.

    The third result has a number for each structure, equal for equal shares and otherwise different.
    """
    gram, moments = np.zeros((len(SYMBOLS), len(SYMBOLS))), np.zeros(len(SYMBOLS))
    codes, compositions = np.random.default_rng(0).random(len(SYMBOLS)), np.empty(len(structures))
    for start in range(0, len(structures), _STRUCTURES_AT_ONCE):
        part = slice(start, start + _STRUCTURES_AT_ONCE)
        shares = _fractions(structures[part])
        amounts = shares * sizes[part, None]
        gram += amounts.T @ amounts
        moments += amounts.T @ values[part]
        compositions[part] = shares @ codes
    return gram, moments, compositions.round(12)


def _best_ridge_fit(
    gram: Floats, moments: Floats, squares: float, count: int, distinct: int, ridges: Floats
) -> tuple[Floats, float]:
    """Solve X w = y with each of the `ridges`. Return the w with the least expected error, and that error.

    `gram` is XᵀX, `moments` is Xᵀy, `squares` is yᵀy, and `count` is the length of y, whose mean is removed.
    So many of its rows are `distinct`.
    """
    is_present = gram.diagonal() > 0
    eigenvalues, axes = np.linalg.eigh(gram[is_present][:, is_present])
    eigenvalues = eigenvalues.clip(min=0)
    along_axes = axes.T @ moments[is_present]

    # A fit must do better than the mean alone.
    best = np.zeros(len(gram))
    least_error = math.sqrt(squares / count) * distinct / max(distinct - 1, 1)
    for ridge in ridges:
        degrees_of_freedom = distinct - 1 - (eigenvalues / (eigenvalues + ridge)).sum()
        if degrees_of_freedom < 0.5:
            continue
        solution = along_axes / (eigenvalues + ridge)
        squares_left = max(squares - solution @ (2 * along_axes - eigenvalues * solution), 0.0)
        error = math.sqrt(squares_left / count) * distinct / degrees_of_freedom
        if error < least_error:
            best[is_present], least_error = axes @ solution, error
    return best, least_error


def _fractions(structures: Structures) -> Floats:
    """Return (B, elements): the share of each element among the sites of each structure."""
    elements, shares = structures.numbers.long().unsqueeze(1), torch.ones(1, 1)
    if MAIN_OCCUPANT in structures.atom_properties:
        elements, shares = occupants(structures)
    owners = torch.repeat_interleave(structures.num_atoms).unsqueeze(1)
    amounts = torch.zeros(len(structures), len(SYMBOLS), dtype=torch.float64)
    amounts.index_put_((owners, elements), shares.double(), accumulate=True)
    return (amounts / structures.num_atoms.unsqueeze(1)).numpy()


def _doubles(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _map_head(weights: dict[str, Tensor], head: str, factors: Tensor, shifts: Tensor) -> dict[str, Tensor]:
    """Return weights whose linear layer `head` gives its earlier outputs times `factors`, plus `shifts`."""
    weight, bias = weights[f"{head}.weight"], weights[f"{head}.bias"]
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return weights | {
        f"{head}.weight": (weight * factors.unsqueeze(1)).to(dtype),
        f"{head}.bias": (bias * factors + shifts).to(dtype),
    }
