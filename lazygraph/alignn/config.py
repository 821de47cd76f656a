"""The settings of a model and of its training, read from and written as ALIGNN's `config.json`."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch

from lazygraph.alignn.label_options import LabelOptions
from lazygraph.alignn.scaling import Scaling
from lazygraph.errors import LazygraphError
from lazygraph.labels import TARGET

CONFIG_NAME = "config.json"
# A file of its own, because ALIGNN refuses a config with a key that it does not know.
RECORD_NAME = "lazygraph.json"
# A record without a version is of version 1. Version 2 added the scaling.
RECORD_VERSION = 2
DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "float16": torch.float16,
    "bfloat": torch.bfloat16,
}
CLASSIC, ATOMWISE, PURE = "alignn", "alignn_atomwise", "alignn_atomwise_pure"
SMOOTH, EALIGNN = "alignn_atomwise_pure_smooth", "ealignn_atomwise"
# Our own model, and its neighbor strategies for properties and for force fields.
LAZYGRAPH = "lazygraph"
FADING_NEAREST, FADING_RADIUS = "fading_nearest", "fading_radius"


@dataclass
class ModelConfig:
    """A model's settings, under ALIGNN's names. The defaults are those of its `alignn_atomwise`.

    Lengths are in Å. `from_dict` gives each model its own defaults.
    """

    name: str
    alignn_layers: int = 2
    gcn_layers: int = 2
    atom_input_features: int = 1
    edge_input_features: int = 80
    triplet_input_features: int = 40
    embedding_features: int = 64
    hidden_features: int = 64
    extra_features: int = 0
    output_features: int = 1
    link: Literal["identity", "log", "logit"] = "identity"
    zero_inflated: bool = False
    classification: bool = False
    num_classes: int = 2  # 1 is a classifier that ends in one output and a sigmoid.
    # The classic model has none of those that follow.
    atomwise_output_features: int = 0
    additional_output_features: int = 0
    graphwise_weight: float = 1.0
    gradwise_weight: float = 1.0
    stresswise_weight: float = 0.0
    atomwise_weight: float = 0.0
    additional_output_weight: float = 0.0
    calculate_gradient: bool = True
    grad_multiplier: int = -1
    stress_multiplier: float = 1.0
    energy_mult_natoms: bool = True
    force_mult_natoms: bool = False
    add_reverse_forces: bool = True
    lg_on_fly: bool = True
    batch_stress: bool = True
    include_pos_deriv: bool = False
    use_cutoff_function: bool = False
    multiply_cutoff: bool = False
    inner_cutoff: float = 3.0
    exponent: int = 5
    use_penalty: bool = True
    penalty_factor: float = 0.1
    penalty_threshold: float = 1.0
    # Only some models have these: see _MODEL_KEYS.
    use_zbl: bool | None = False  # None is true for a force field.
    zbl_cutoff: float = 0.9
    three_body_cutoff: float = 3.5
    conv_type: Literal["alignn", "n_alignn", "t_alignn"] = "alignn"
    num_heads: int = 1
    radial_cutoff: float = 8.0
    smooth_cutoff_coeff: float = 5.0
    radial_basis: Literal["bessel", "gaussian"] = "bessel"
    angular_basis: Literal["fourier", "cosine"] = "fourier"
    radial_learnable: bool = True
    angular_learnable: bool = True
    use_atomref: bool = False
    mlp_first: bool = False
    remove_torque: bool = False
    # The keys that the config spelled out.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @staticmethod
    def from_dict(given: Any) -> ModelConfig:
        """Check and complete the settings. A key that is missing acts as in the release that saved them."""
        name = given.get("name") if isinstance(given, Mapping) else None
        if not isinstance(name, str) or name not in _MODEL_KEYS:
            raise ValueError(f"the model's name is {name!r}, but must be one of {', '.join(_MODEL_KEYS)}")
        values = _checked(ModelConfig, given, _MODEL_KEYS[name])
        defaults = _MODEL_DEFAULTS.get(name, {})
        if values.keys() >= _SAVED_BY_EVERY_RELEASE:
            defaults = defaults | _BEFORE_THEY_EXISTED
        return ModelConfig(**defaults | values, given=frozenset(values))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that ALIGNN's class of this name takes."""
        return {key: getattr(self, key) for key in _MODEL_KEYS[self.name]}

    @property
    def num_outputs(self) -> int:
        return self.num_classes if self.classification else self.output_features

    @property
    def fits_forces(self) -> bool:
        return self.calculate_gradient and self.gradwise_weight != 0

    @property
    def fits_stress(self) -> bool:
        return self.fits_forces and self.stresswise_weight != 0

    @property
    def further_labels(self) -> list[str]:
        """The labels besides the target that the loss asks for, under the names of the network's outputs."""
        is_asked = {
            "atomwise": self.atomwise_weight,
            "forces": self.fits_forces,
            "stress": self.fits_stress,
            "additional": self.additional_output_features and self.additional_output_weight,
        }
        return [name for name in is_asked if is_asked[name]]

    @property
    def is_pure(self) -> bool:
        """Whether ALIGNN's class is one of those that need no DGL."""
        return self.name in (PURE, SMOOTH)

    @property
    def takes_extra_features(self) -> bool:
        return self.extra_features > 0 and not self.is_pure

    @property
    def head(self) -> str:
        """The name of the layer that gives the targets."""
        return "fc3" if self.takes_extra_features else "fc"

    @property
    def moves_atoms(self) -> bool:
        """Whether ALIGNN's class computes the bond vectors itself, from the atoms' positions."""
        return self.name == EALIGNN or (self.name == ATOMWISE and self.include_pos_deriv)

    @property
    def is_wrapped(self) -> bool:
        """Whether it needs ALIGNN's own class, because our network is not this model."""
        return self.name == SMOOTH or self.moves_atoms or self.conv_type != "alignn"

    @property
    def force_multipliers(self) -> int:
        """How often the model multiplies its output's gradient by the number of atoms, to get forces."""
        return (self.energy_mult_natoms and not self.mlp_first) + (self.force_mult_natoms or self.moves_atoms)


# The settings that each model has, in groups.
_OF_EVERY_MODEL = (
    "name alignn_layers gcn_layers atom_input_features edge_input_features triplet_input_features "
    "embedding_features hidden_features extra_features output_features classification"
).split()
_OF_LINKS = ["link", "zero_inflated"]
_OF_FURTHER_OUTPUTS = (
    "atomwise_output_features additional_output_features graphwise_weight gradwise_weight stresswise_weight "
    "atomwise_weight additional_output_weight calculate_gradient"
).split()
_OF_ALIGNNS_FORCES = (
    "grad_multiplier stress_multiplier energy_mult_natoms force_mult_natoms add_reverse_forces lg_on_fly "
    "batch_stress include_pos_deriv inner_cutoff exponent use_penalty penalty_factor penalty_threshold"
).split()
_OF_CUTOFF_FUNCTION = ["use_cutoff_function", "multiply_cutoff"]
_OF_ATTENTION = ["conv_type", "num_heads"]
_OF_SMOOTH_BASES = (
    "radial_cutoff smooth_cutoff_coeff radial_basis angular_basis radial_learnable angular_learnable"
).split()
_OF_ATOMWISE = _OF_EVERY_MODEL + _OF_LINKS + _OF_FURTHER_OUTPUTS + _OF_ALIGNNS_FORCES
_MODEL_KEYS = {
    LAZYGRAPH: [*_OF_EVERY_MODEL, "num_classes", *_OF_FURTHER_OUTPUTS],
    CLASSIC: [*_OF_EVERY_MODEL, "num_classes", *_OF_LINKS],
    ATOMWISE: [*_OF_ATOMWISE, *_OF_CUTOFF_FUNCTION],
    PURE: [*_OF_ATOMWISE, *_OF_CUTOFF_FUNCTION, *_OF_ATTENTION, "use_zbl", "zbl_cutoff", "three_body_cutoff"],
    SMOOTH: [*_OF_ATOMWISE, *_OF_ATTENTION, *_OF_SMOOTH_BASES, "use_atomref", "mlp_first"],
    EALIGNN: [*_OF_ATOMWISE, *_OF_CUTOFF_FUNCTION, "remove_torque"],
}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    LAZYGRAPH: {"atom_input_features": 92, "stresswise_weight": 0.05, "use_penalty": False},
    CLASSIC: {"alignn_layers": 4, "gcn_layers": 4, "atom_input_features": 92, "hidden_features": 256}
    | {"calculate_gradient": False, "energy_mult_natoms": False, "use_penalty": False},
    PURE: {"penalty_factor": 0.5, "use_zbl": None},
    SMOOTH: {"penalty_factor": 0.5, "energy_mult_natoms": False, "use_atomref": True, "mlp_first": True},
    EALIGNN: {"inner_cutoff": 4.0, "remove_torque": True},
}
# ALIGNN's trainer saves every key that its release has, even these, which nobody writes by hand. A key that
# such a config lacks came later, and the code before it acted as if it had the value below.
_SAVED_BY_EVERY_RELEASE = {"grad_multiplier", "link", "zero_inflated"}
_BEFORE_THEY_EXISTED = {
    "energy_mult_natoms": False,  # from 2023.5
    "add_reverse_forces": False,  # from 2023.8
    "lg_on_fly": False,
    "exponent": 3,  # from 2024.8
    "use_penalty": False,  # from 2024.10
    "use_zbl": False,  # from 2026.8.11
}


@dataclass
class Config:
    """The settings of a run, under ALIGNN's names and with its defaults. Lengths are in Å."""

    # Predictions depend on these.
    atom_features: Literal["basic", "atomic_number", "cfid", "cgcnn"] = "cgcnn"
    neighbor_strategy: str = "k-nearest"
    cutoff: float = 5.0
    cutoff_extra: float = 3.0
    three_body_cutoff: float | None = 3.5
    max_neighbors: int | None = 12
    use_canonize: bool = True
    compute_line_graph: bool = True
    dtype: Literal["float32", "float64", "float16", "bfloat"] = "float32"
    classification_threshold: float | None = None
    model: ModelConfig = field(default_factory=lambda: ModelConfig(ATOMWISE))
    # These concern only training.
    target: str = "exfoliation_energy"
    target_multiplication_factor: float | None = None
    n_train: int | None = None
    n_val: int | None = None
    n_test: int | None = None
    train_ratio: float | None = None  # The rest. ALIGNN has 0.8, and drops what is then left over.
    val_ratio: float | None = 0.1
    test_ratio: float | None = 0.1
    keep_data_order: bool = False  # ALIGNN has true, and so tests on the end of a sorted table.
    random_seed: int | None = 123
    epochs: int = 300
    lr_total_epochs: int | None = None
    batch_size: int = 64
    optimizer: Literal["adamw", "sgd"] = "adamw"
    scheduler: Literal["onecycle", "none"] = "onecycle"
    learning_rate: float = 1e-2
    weight_decay: float = 0.0
    criterion: Literal["l1", "mse"] = "l1"
    warmup_steps: int | None = None
    n_early_stopping: int | None = None
    use_amp: bool = False
    deterministic: bool = False
    gpu_memory_fraction: float | None = None
    resume_checkpoint: bool = False
    output_dir: str = "."
    filename: str = "sample"
    write_predictions: bool = True
    standard_scalar_and_pca: bool = False
    save_dataloader: bool = False
    progress: bool = True
    # ALIGNN's other keys, which change nothing here, and are saved as they came.
    unused: dict[str, Any] = field(default_factory=dict)
    # ALIGNN has no such keys, so the run's record holds these.
    tie_tolerance: float = 0.0
    energy_per_atom: bool = False  # True overrules the model's flags: see `fits_energy_per_atom`.
    penalty_in_energy: bool = False  # In ALIGNN, the penalty on short bonds may act on the forces alone.
    scaling: Scaling = field(default_factory=Scaling)
    # The keys that the config spelled out.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @staticmethod
    def from_dict(given: Any, is_of_weights: bool = False) -> Config:
        """Check and complete the settings. Beside weights, a faulty key of the training is left out."""
        if not isinstance(given, Mapping):
            raise ValueError("it is no JSON object")
        values: dict[str, Any] = {"unused": {key: given[key] for key in _UNUSED_KEYS if key in given}}
        for key in [key for key in given if key not in ("model", *_UNUSED_KEYS)]:
            try:
                values |= _checked(Config, {key: given[key]}, _CONFIG_KEYS)
            except ValueError:
                if not is_of_weights or key in PREDICTION_KEYS:
                    raise
        model = ModelConfig.from_dict(given.get("model", {"name": ATOMWISE}))
        defaults = _OUR_DEFAULTS if model.name == LAZYGRAPH else {}
        config = Config(**defaults | values, model=model, given=frozenset(given))
        # ALIGNN's trainer sets the model's flag only after it has saved the config.
        config.model.classification |= config.classification_threshold is not None
        return config

    def to_dict(self) -> dict[str, Any]:
        """Return a config that ALIGNN loads, if it names one of its models."""
        values = {key: getattr(self, key) for key in _CONFIG_KEYS}
        if self.warmup_steps is None:  # ALIGNN takes only a number.
            del values["warmup_steps"]
        return self.unused | values | {"model": self.model.to_dict()}

    def record(self) -> dict[str, Any]:
        """Return the config's part of `lazygraph.json`."""
        return {
            "version": RECORD_VERSION,
            "graph": self.graph_options(),
            "energy_per_atom": self.energy_per_atom,
            "penalty_in_energy": self.penalty_in_energy,
            "scaling": self.scaling.to_record(),
        }

    def graph_options(self) -> dict[str, Any]:
        """Return the options of `Collate` on which a model's predictions depend."""
        name = self.neighbor_strategy
        return {
            "neighbor_strategy": name,
            "cutoff": self.cutoff,
            "max_neighbors": self.max_neighbors,
            "use_canonize": self.use_canonize,
            "cutoff_extra": self.cutoff_extra,
            "atom_features": self.atom_features,
            "three_body_cutoff": self.three_body_cutoff if name in ("pure_torch", FADING_RADIUS) else None,
            "line_graph": self.compute_line_graph,
            "tie_tolerance": self.tie_tolerance,
        }

    def changed_graph_options(self, earlier: Mapping[str, Any]) -> str:
        """Name the keys that give other graphs than the `earlier` options."""
        now = self.graph_options()
        return ", ".join(key for key in now if key != "tie_tolerance" and now[key] != earlier.get(key))

    def target_options(self) -> LabelOptions:
        """Return what makes the targets of the loss. Only a classifier's differ from the user's labels."""
        is_classifier = self.model.classification
        return LabelOptions(
            TARGET,
            classification=is_classifier,
            classification_threshold=self.classification_threshold,
            target_multiplication_factor=self.target_multiplication_factor if is_classifier else None,
        )

    @property
    def fits_energy_per_atom(self) -> bool:
        return self.model.fits_forces and (self.energy_per_atom or self.model.force_multipliers > 0)

    @property
    def has_stress(self) -> bool:
        """Whether a force field can give one. ALIGNN defines none for these two settings."""
        is_by_positions = self.model.name == ATOMWISE and self.model.include_pos_deriv
        return self.neighbor_strategy != "radius_graph_jarvis" and not is_by_positions

    @property
    def uses_zbl(self) -> bool:
        """Whether nuclei repel each other. Of ALIGNN's graphs, only `pure_torch` has their charges."""
        is_on = self.model.use_zbl is not False and self.model.fits_forces
        return is_on and self.neighbor_strategy == "pure_torch"


_OUR_DEFAULTS: dict[str, Any] = {
    "target": "target",
    "three_body_cutoff": None,
    "epochs": 100,
    "learning_rate": 5e-3,
    "weight_decay": 1e-5,
}
PREDICTION_KEYS = (
    "atom_features neighbor_strategy cutoff cutoff_extra three_body_cutoff max_neighbors use_canonize "
    "compute_line_graph dtype classification_threshold model"
).split()
_NOT_IN_FILE = ("unused", "tie_tolerance", "energy_per_atom", "penalty_in_energy", "scaling", "given")
_CONFIG_KEYS = [each.name for each in fields(Config) if each.name not in _NOT_IN_FILE]
_UNUSED_KEYS = (
    "version dataset id_tag num_workers pin_memory write_checkpoint store_outputs log_tensorboard "
    "normalize_graph_level_loss distributed data_parallel ddp_find_unused_parameters use_lmdb read_existing"
).split()
# The lowest value of a whole number, where that is not 0.
_LOWEST = {
    "epochs": 1,
    "batch_size": 1,
    "hidden_features": 1,
    "output_features": 1,
    "num_classes": 1,
    "n_early_stopping": 1,
    "edge_input_features": 2,
    "triplet_input_features": 2,
    "grad_multiplier": -(2**63),
    "random_seed": -(2**63),
}


def _checked(kind: type, given: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    """Return the values in the types of the fields of `kind`."""
    hints = get_type_hints(kind)
    for key in given:
        if key not in keys:
            similar = get_close_matches(str(key), keys, 1)
            hint = f" (did you mean {similar[0]!r}?)" if similar else ""
            raise ValueError(f"{key!r} is no setting of {given.get('name', 'ALIGNN')}{hint}")
    return {key: _converted(key, value, hints[key]) for key, value in given.items()}


def _converted(key: str, value: Any, hint: Any) -> Any:
    """Convert a value as ALIGNN does, which also takes a number or a truth value as text."""
    if get_origin(hint) is Literal:
        if value in get_args(hint):
            return value
        raise ValueError(f"{key} is {value!r}, but must be one of {', '.join(get_args(hint))}")
    kind, *optional = get_args(hint) or (hint,)
    if (value is None and optional) or (kind is str and isinstance(value, str)):
        return value
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if kind is bool:
        is_valid, wanted = number in (0, 1), "true or false"
    elif kind is int:
        lowest = _LOWEST.get(key, 0)
        is_valid, wanted = number.is_integer() and number >= lowest, f"a whole number from {lowest} up"
    elif kind is float:
        is_valid, wanted = math.isfinite(number), "a finite number"
    else:
        is_valid, wanted = False, "text"
    if not is_valid:
        raise ValueError(f"{key} is {value!r:.60}, but must be {wanted}")
    return value if type(value) is kind else kind(number)


def read_config(source: Any, is_of_weights: bool = False) -> Config:
    """Return the config in a file, a dict, or ALIGNN's own object."""
    source = Path(source) if isinstance(source, str | os.PathLike) else source
    is_file = hasattr(source, "read_bytes")  # It may lie in a zip.
    try:
        if is_file:
            return Config.from_dict(json.loads(source.read_bytes()), is_of_weights)
        return Config.from_dict(source if isinstance(source, Mapping) else source.model_dump())
    except (RecursionError, ValueError) as error:
        name = source if is_file else "The config"
        raise ValueError(f"{name} is not a config of ALIGNN: {error}. Correct it.") from error


def read_run(folder: Any, record_path: Any = None) -> tuple[Config, dict[str, Any]]:
    """Return the config of a trained folder, which may lie in a zip, and its record. ALIGNN leaves none."""
    config = read_config(folder / CONFIG_NAME, is_of_weights=True)
    path = record_path or folder / RECORD_NAME
    if config.target_multiplication_factor and not config.model.classification:
        config.scaling = Scaling(factor=config.target_multiplication_factor)
    if not path.exists():
        if config.model.name == LAZYGRAPH:
            raise LazygraphError(
                f"{path} is missing, and holds the scale of the model's outputs. Restore it."
            )
        # Whatever their flags, ALIGNN's force fields give an energy per atom, unless they sum over atoms.
        config.energy_per_atom = config.model.fits_forces and not config.model.mlp_first
        return config, {}
    try:
        record = json.loads(path.read_bytes())
        record |= {name: dict(record[name]) for name in ("reading", "graph")}
        config.tie_tolerance = float(record["graph"].get("tie_tolerance", 0.0))
        if record.get("version", 1) > RECORD_VERSION:
            raise LazygraphError(f"{path} comes from a newer release. Upgrade lazygraph.")
        if "version" in record:
            config.scaling = Scaling.from_record(record["scaling"], config.model.num_outputs)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise LazygraphError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    config.energy_per_atom = bool(record.get("energy_per_atom"))
    config.penalty_in_energy = bool(record.get("penalty_in_energy"))
    if changed := config.changed_graph_options(record["graph"]):
        raise LazygraphError(
            f"{path} and the {CONFIG_NAME} beside it disagree on {changed}. Delete the first if ALIGNN "
            "has since trained into this folder, or else restore the second."
        )
    return config, record
