"""Builds the native code in the forms that only tests need."""

import fcntl
import importlib.util
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# With this set, such as to "address,undefined", both engines are tested in a sanitized build.
SANITIZE = os.environ.get("LAZYGRAPH_SANITIZE", "")


def cuda_headers():
    """Triton carries NVIDIA's cuda.h."""
    triton = importlib.util.find_spec("triton")
    return Path(triton.origin).parent / "backends/nvidia/include" if triton else ""


def build(target):
    folder = (
        ROOT / "build" / f"emulated-{sys.implementation.cache_tag}-{SANITIZE.replace(',', '-') or 'plain'}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DLAZYGRAPH_CUDA_HEADERS={cuda_headers()}",
        f"-DLAZYGRAPH_SANITIZE={SANITIZE}",
    ]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several pytest workers may ask at once
        for command in (
            ["-S", ROOT, "-B", folder, "-GNinja", *options],
            ["--build", folder, "--target", target],
        ):
            result = subprocess.run(["cmake", *command], env=environment, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"Cannot build {target}:\n{result.stdout}{result.stderr}")
    is_extension = target.startswith("_")
    return folder / (
        f"{target}{sysconfig.get_config_var('EXT_SUFFIX')}" if is_extension else f"lib{target}.so"
    )


@cache
def load(target):
    spec = importlib.util.spec_from_file_location(target, build(target))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
