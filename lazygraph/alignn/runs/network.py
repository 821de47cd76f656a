"""ALIGNN's five models behind one call, and `alignn_atomwise` without DGL."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lazygraph.adapters.dgl import import_dgl
from lazygraph.alignn import configs
from lazygraph.alignn._imports import import_extra
from lazygraph.alignn.backends import Backend
from lazygraph.alignn.fused.choice import choose_backend
from lazygraph.alignn.fused.model import fuse
from lazygraph.alignn.runs.repulsion import repulsion
from lazygraph.alignn.runs.weights import Weights
from lazygraph.errors import LazygraphError

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

# "out" (B, K) and "embeddings" (B, hidden). Where the model has them: "atomwise_pred" (N, ...),
# "additional" (B, ...), the forces "grad" (N, 3) in eV/Å, and "stress" (B, 3, 3) in GPa.
Outputs = dict[str, Tensor]

HEADS = ("fc3", "fc", "fc_atomwise", "fc_additional_output")
_DGL, _PURE = "alignn_atomwise", "alignn_atomwise_pure"
# Each model has a module of its own name.
_CLASSES = {
    "alignn": "ALIGNN",
    _DGL: "ALIGNNAtomWise",
    _PURE: "ALIGNNAtomWisePure",
    "alignn_atomwise_pure_smooth": "ALIGNNAtomWisePureSmooth",
    "ealignn_atomwise": "eALIGNNAtomWise",
}
# The pure models' buffer for LAMMPS, which is empty until they are exported.
_SPECIES_TABLE = "_species_table"
_LEFT_TO_US = dict.fromkeys(("use_penalty", "energy_mult_natoms", "force_mult_natoms"), False)


def what_needs_dgl(config: TrainingConfig) -> str | None:
    """Name what keeps the pure model from standing in. Where nothing does, it always stands in."""
    settings = dict(config.model)
    if settings["name"] != _DGL:
        return None if configs.is_pure_torch(config) else f"the model {settings['name']!r}"
    obstacles = {
        "extra_features": settings["extra_features"],
        "include_pos_deriv": settings["include_pos_deriv"],
        "a false batch_stress": not settings["batch_stress"] and settings["stresswise_weight"],
        "a false compute_line_graph": settings["alignn_layers"] and not config.compute_line_graph,
    }
    return next((name for name, is_set in obstacles.items() if is_set), None)


def what_needs_one_output(settings: Mapping[str, Any]) -> str | None:
    """Name the setting that joins (B, K) outputs with (B,) numbers, which fails unless B is 1."""
    if _is_separable(settings) or not (settings["classification"] or settings["output_features"] > 1):
        return None
    joined = ["use_atomref", "use_penalty"] if "use_atomref" in settings else []
    joined += [] if settings.get("mlp_first") else ["energy_mult_natoms"]
    return next(filter(settings.get, joined), None)


def _is_separable(settings: Mapping[str, Any]) -> bool:
    """Tell whether `repulsion` and `Network` can do what the model would do for a whole batch."""
    return settings["name"] == _PURE or (settings["name"] == _DGL and not settings["include_pos_deriv"])


def backend_of(config: TrainingConfig) -> Backend:
    if (cause := what_needs_dgl(config)) is None:
        return "torch"
    try:
        import_dgl()
    except ImportError as error:
        raise ModuleNotFoundError(f"DGL is needed for {cause}. {error}") from error
    return "dgl"


class Network(nn.Module):
    """The model of a config. It is drawn from torch's generator as ALIGNN's own would be."""

    def __init__(self, config: TrainingConfig, is_fused: bool) -> None:
        super().__init__()
        self.backend = backend_of(config)
        self.settings: dict[str, Any] = dict(config.model) | {"classification": configs.is_classifier(config)}
        name = self.settings["name"]
        self._is_stand_in = name == _DGL and self.backend == "torch"
        self._is_separable = _is_separable(self.settings)
        running: dict[str, Any] = self.settings | (_LEFT_TO_US if self._is_separable else {})
        if name == _PURE or self._is_stand_in:
            running |= {"name": _PURE, "use_zbl": False}
        module, kind = import_extra(f"alignn.models.{running['name']}"), _CLASSES[running["name"]]
        with _default_dtype(torch.promote_types(configs.DTYPES[config.dtype], torch.float32)):
            self.model: Any = getattr(module, kind)(getattr(module, f"{kind}Config")(**running))
        self.model.to(configs.DTYPES[config.dtype])
        self._is_fused = is_fused and name in (_DGL, _PURE)
        if self._is_fused:
            fuse(self.model)

    def convolution(self, device: torch.device) -> str:
        """Name the code that runs the convolution on this device."""
        if not self._is_fused:
            return "ALIGNN's own"
        dtype = next(self.parameters()).dtype
        module = choose_backend(device, self.settings["hidden_features"], dtype, dtype).__name__
        return {"kernels": "Triton", "native": "C++", "chunked": "torch"}[module.rpartition(".")[2]]

    def weights(self) -> Weights:
        """Return the state of the model that the config names, on the CPU."""
        state = self.model.state_dict()
        if self._is_stand_in:
            del state[_SPECIES_TABLE]
        return {name: values.cpu() for name, values in state.items()}

    def load_weights(self, weights: Weights, path: Path) -> None:
        """`path` is the file that they come from."""
        own = {_SPECIES_TABLE: self.model._species_table} if self._is_stand_in else {}
        try:
            self.model.load_state_dict(own | weights)
        except RuntimeError as error:
            raise LazygraphError(
                f"{path} does not fit the config.json beside it. Restore that config. {error}"
            ) from error

    def heads(self) -> dict[str, nn.Module]:
        """Return the last layers by their names, first of them the one that gives "out"."""
        return {name: getattr(self.model, name) for name in HEADS if hasattr(self.model, name)}

    def mixes_structures(self, with_forces: bool) -> bool:
        """Tell whether a structure's outputs would depend on its batch, however this is called."""
        get: Any = self.settings.get
        has_one_stress = self.backend == "dgl" and get("stresswise_weight") and not get("batch_stress", True)
        if (with_forces and has_one_stress) or what_needs_one_output(self.settings):
            return True
        if self._is_separable:
            return False
        if self.backend == "torch":
            return with_forces and get("force_mult_natoms")
        return with_forces or bool(get("use_penalty") and not get("energy_mult_natoms"))

    def forward(self, batch: Sequence[Any], with_forces: bool, as_in_training: bool = False) -> Outputs:
        """In ALIGNN's training, a structure's repulsion and its `force_mult_natoms` are the whole batch's."""
        *graphs, lattices, _ = batch
        g, settings = graphs[0], self.settings
        sizes, num_edges = sizes_of(g)
        owners = _owners(sizes, len(g.ndata["atom_features"]))
        if "calculate_gradient" in settings:
            self.model.config.calculate_gradient = with_forces
        if self.backend == "torch":
            graphs = [g, graphs[-1]]  # The pure models take two, even if they read one.
        elif not settings["alignn_layers"]:
            graphs = [g]

        def repel(_: Any, __: Any, out: Tensor) -> Tensor:
            return out + repulsion(settings, g, sizes, _owners(num_edges, len(g.edata["r"])), as_in_training)

        pooled: list[Tensor] = []
        head = next(iter(self.heads().values()))
        with ExitStack() as hooks:
            if self._is_separable:
                hooks.enter_context(head.register_forward_hook(repel))
            if self.backend == "dgl":
                hooks.enter_context(
                    self.model.readout.register_forward_hook(lambda *call: pooled.append(call[2]))
                )
            else:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: pooled.append(given[0])))
            result = self.model([*graphs, lattices])

        result = result if isinstance(result, dict) else {"out": result}
        embeddings = pooled[0].detach()
        if settings.get("mlp_first"):  # Its last layer sees each atom.
            embeddings = (
                torch.zeros_like(embeddings[: len(sizes)]).index_add(0, owners, embeddings) / sizes[:, None]
            )
        outputs = {"out": result["out"].reshape(len(sizes), -1), "embeddings": embeddings}
        # In the place of an output that it lacks, a model gives one number.
        for ours, theirs in (("atomwise_pred",) * 2, ("additional",) * 2, ("stress", "stresses")):
            if theirs in result and result[theirs].dim() > 1:
                outputs[ours] = result[theirs]
        if with_forces:
            scale = self._force_scale(sizes, as_in_training)
            outputs["grad"] = result["grad"].reshape(-1, 3) * scale[owners, None]
            if "stress" in outputs:
                outputs["stress"] = outputs["stress"].reshape(-1, 3, 3) * scale[:, None, None]
        return outputs

    def _force_scale(self, sizes: Tensor, as_in_training: bool) -> Tensor:
        if not self._is_separable:
            return torch.ones_like(sizes)
        scale = sizes if self.settings["energy_mult_natoms"] else torch.ones_like(sizes)
        if self.settings["force_mult_natoms"]:
            return scale * (sizes.sum() if as_in_training else sizes)
        return scale


def sizes_of(g: Any) -> tuple[Tensor, Tensor]:
    """Return the atoms and the edges of each structure, from either kind of graph."""
    atoms, edges = g.batch_num_nodes, g.batch_num_edges
    return (atoms(), edges()) if callable(atoms) else (atoms, edges)


def _owners(counts: Tensor, total: int) -> Tensor:
    return torch.repeat_interleave(counts, output_size=total)  # With the total, it need not wait for a GPU.


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
