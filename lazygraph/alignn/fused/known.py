"""Which of ALIGNN's modules can be replaced by a formula. Each function returns why not, or None.

Classes are told by name, so that nothing here imports ALIGNN, and through it DGL.
"""

from torch import nn
from torch.nn.modules import module as torch_module

from lazygraph.alignn.fused.classes import plain_class

_DGL, _PURE = "alignn.models.alignn_atomwise.", "alignn.models.alignn_atomwise_pure."
DGL_MODEL, PURE_MODEL = f"{_DGL}ALIGNNAtomWise", f"{_PURE}ALIGNNAtomWisePure"
DGL_CONVOLUTION, PURE_CONVOLUTION = f"{_DGL}EdgeGatedGraphConv", f"{_PURE}EdgeGatedGraphConvPure"
PAIRS = f"{_DGL}ALIGNNConv", f"{_PURE}ALIGNNConvPure"
_RBF, _MLP = "alignn.models.utils.RBFExpansion", "alignn.models.utils.MLPLayer"

# In the order of `Weights`.
PARTS = {
    **dict.fromkeys(["src_gate", "dst_gate", "dst_update", "edge_gate"], nn.Linear),
    "bn_edges": nn.LayerNorm,
    "src_update": nn.Linear,
    "bn_nodes": nn.LayerNorm,
}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_a(module: nn.Module, *names: str) -> bool:
    """A subclass is not, since it may compute anything."""
    return name_of(plain_class(module)) in names


def has_own_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or "forward_tensors" in vars(module)


def is_watched(module: nn.Module) -> bool:
    return has_own_forward(module) or any(getattr(module, hooks) for hooks in _HOOKS)


def is_everything_watched() -> bool:
    return any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS)


def convolution_obstacle(layer: nn.Module) -> str | None:
    if not is_a(layer, DGL_CONVOLUTION, PURE_CONVOLUTION):
        return f"it is a {type(layer).__name__}"
    if not layer.residual:
        return "it has no residual connection"
    if has_own_forward(layer):
        return "its forward was replaced"
    return _first_obstacle([(name, getattr(layer, name), name_of(kind)) for name, kind in PARTS.items()])


def embedding_obstacle(embedding: nn.Module) -> str | None:
    if plain_class(embedding) is not nn.Sequential:
        return f"it is a {type(embedding).__name__}"
    if has_own_forward(embedding):
        return "its forward was replaced"
    mlp = [_MLP, *map(name_of, (nn.Sequential, nn.Linear, nn.LayerNorm, nn.SiLU))]
    kinds = [_RBF, *mlp, *mlp]
    parts = list(embedding.named_modules(remove_duplicate=False))[1:]
    obstacle = _first_obstacle([(*part, kind) for part, kind in zip(parts, kinds, strict=False)])
    return obstacle or (None if len(parts) == len(kinds) else "its layers are not ALIGNN's three")


def _first_obstacle(parts: list[tuple[str, nn.Module, str]]) -> str | None:
    for name, part, kind in parts:
        if not is_a(part, kind):
            return f"its {name} is a {type(part).__name__}"
        if is_watched(part):
            return f"its {name} has a hook or a forward of its own"
        if isinstance(part, nn.Linear | nn.LayerNorm) and (part.weight is None or part.bias is None):
            return f"its {name} lacks a weight or a bias"
    return None
