"""Reading a file that `torch.save` wrote, without running any code that is pickled in it.

`torch.load` is not used, as its `weights_only` can be bypassed before torch 2.10 (CVE-2025-32434 and
CVE-2026-24747). Here the pickle can build only containers and records. Tensors are made after it has ended.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.common.files import raise_if_of_machine
from lazygraph.errors import LazygraphError

Weights = dict[str, Tensor]

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
}


def read_weights(path: Path | zipfile.Path) -> Weights:
    return weights_in(read_saved(path), path)


def weights_in(saved: dict[str, Any], path: Path | zipfile.Path) -> Weights:
    """Return the weights among all that was read from `path`."""
    weights = saved.get("model", saved)  # Older releases of ALIGNN save the optimizer as well.
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise _unusable(path)
    # Some releases save the model within its DistributedDataParallel.
    return {str(name).removeprefix("module."): values for name, values in weights.items()}


def read_saved(path: Path | zipfile.Path) -> dict[str, Any]:
    """Return the dict that torch saved. What is neither a tensor nor plain data comes as a blank object."""
    with path.open("rb") as file:
        try:
            # Seeking within a compressed file would unpack it again each time.
            with zipfile.ZipFile(file if isinstance(path, Path) else io.BytesIO(file.read())) as archive:
                saved = _load(archive)
        except Exception as error:  # A damaged pickle fails in many ways.
            raise_if_of_machine(error)
            raise _unusable(path) from error
    if not isinstance(saved, dict):
        raise _unusable(path)
    return saved


def _load(archive: zipfile.ZipFile) -> Any:
    (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))

    @cache
    def read_storage(key: str, dtype: torch.dtype) -> Tensor:
        data = bytearray(archive.read(f"{name.removesuffix('.pkl')}/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    def with_tensors(value: Any) -> Any:
        if isinstance(value, _SavedTensor):
            _, dtype, key, *_ = value.storage
            return read_storage(key, dtype).as_strided(value.size, value.stride, value.offset)
        if isinstance(value, dict):
            return {key: with_tensors(item) for key, item in dict.items(value)}
        return type(value)(map(with_tensors, value)) if type(value) in (list, tuple) else value

    return with_tensors(_DataOnly(archive.open(name)).load())


class _SavedTensor(NamedTuple):
    storage: tuple[Any, ...]
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _SavedTensor(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Blank

    def persistent_load(self, storage: Any) -> Any:
        return storage


class _Blank:
    """Stands for any class or function, and for whatever that would have made."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any) -> _Blank:
        return self

    __setstate__ = __setitem__ = extend = __call__


def _unusable(path: Path | zipfile.Path) -> LazygraphError:
    return LazygraphError(
        f"{path} is damaged, or holds more than weights, which is unsafe to load. "
        "Save the model's state_dict() again, with torch 1.6 or later."
    )
