"""Builds and loads device.cpp."""

import ctypes
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import zlib
from pathlib import Path

from filelock import FileLock

from tests.native import ROOT

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
FOLDER = ROOT / "build" / f"stand-in-{importlib.metadata.version('torch')}"


def build():
    target = FOLDER / f"device-{zlib.crc32(SOURCE.read_bytes()):08x}.so"
    with FileLock(FOLDER / "lock"):  # several pytest workers may ask at once
        if not target.exists():
            options = ["-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-isystem", TORCH / "include"]
            libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            draft = target.with_suffix(".partial")
            subprocess.run(
                [os.environ.get("CXX", "c++"), *options, SOURCE, *libraries, "-o", draft], check=True
            )
            draft.replace(target)
    return target


if "torch" in sys.modules:
    raise ImportError("Import the stand-in before torch, which looks for CUDA only once.")
if (TORCH / "lib/libtorch_cuda.so").exists():
    raise ImportError(
        "The stand-in needs a build of torch without CUDA. "
        "docs/contributing.md says how to install one, under 'The stand-in device'."
    )
FOLDER.mkdir(parents=True, exist_ok=True)
library = ctypes.CDLL(build())
for name in ("allocated_bytes", "peak_bytes", "get_limit"):
    getattr(library, name).restype = ctypes.c_int64
library.set_limit.argtypes = ctypes.c_int, ctypes.c_int64
