"""Builds the native modules with CMake. Everything else is declared in pyproject.toml.

docs/install.md lists the variables that steer the build.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
REMEDY = (
    "It needs a C++17 compiler and Python's headers: `apt install g++ python3-dev` on Debian or Ubuntu, "
    "`xcode-select --install` on macOS. CXX names a compiler."
)


def cmake(*arguments: str | Path) -> None:
    if subprocess.run(["cmake", *arguments]).returncode:
        raise CompileError(f"lazygraph cannot be compiled, for the reason that CMake gives above. {REMEDY}")


class BuildWithCMake(build_ext):
    def build_extensions(self) -> None:
        options = [f"-DPython_EXECUTABLE={sys.executable}", *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
        with TemporaryDirectory() as build_dir:
            cmake("-S", ROOT, "-B", build_dir, "-GNinja", *options)
            cmake("--build", build_dir)
            for extension in self.extensions:
                target = Path(self.get_ext_fullpath(extension.name))
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(build_dir, target.name), target)


# A wheel takes all that lies in the build folder, so that must hold nothing of an earlier build.
with TemporaryDirectory() as build_base:
    setup(
        ext_modules=[Extension("lazygraph._cpu", []), Extension("lazygraph._cuda", [])],
        cmdclass={"build_ext": BuildWithCMake},
        options={"build": {"build_base": build_base}},
    )
