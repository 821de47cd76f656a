"""Reading a file of weights, without running any code that is pickled in it."""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lazygraph.common.machine import raise_if_of_machine
from lazygraph.errors import LazygraphError

Weights = dict[str, Tensor]

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "ByteStorage": torch.uint8,
}


def read_weights(path: Path) -> Weights:
    saved = read_saved(path)
    weights = saved.get("model", saved)  # Older releases of ALIGNN save the optimizer as well.
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise _unusable(path)
    return weights


def read_saved(path: Path) -> dict[str, Any]:
    """Return the dict that torch saved. What is neither a tensor nor plain data comes as a blank object."""
    path.stat()  # A missing file is not a damaged one.
    try:
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            with zipfile.ZipFile(path) as archive:
                saved = _DataOnly(archive).load()
    except Exception as error:  # A damaged pickle fails in many ways.
        raise_if_of_machine(error)
        raise _unusable(path) from error
    if not isinstance(saved, dict):
        raise _unusable(path)
    return saved


class _DataOnly(pickle.Unpickler):
    """For checkpoints that hold a scheduler's method, and through it the whole optimizer."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(name))
        self._archive, self._folder = archive, name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda flat, offset, size, stride, *_: flat.as_strided(size, stride, offset)
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Blank

    def persistent_load(self, saved_id: Any) -> Tensor:
        _, dtype, key, *_ = saved_id
        data = bytearray(self._archive.read(f"{self._folder}/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


class _Blank:
    """Stands for any class or function, and for whatever that would have made."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any) -> _Blank:
        return self

    __setstate__ = __setitem__ = extend = __call__


def _unusable(path: Path) -> LazygraphError:
    return LazygraphError(
        f"{path} is damaged, or holds more than weights, which is unsafe to load. "
        "Save the model's state_dict() again."
    )
