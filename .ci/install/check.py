"""The body of `make install-check`: installs the last commit by each route, and builds and trains with it."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

import contents

ROOT = Path(__file__).resolve().parents[2]
SITE_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
# These would let Python find another lazygraph, or change the build.
OVERRIDES = ("CMAKE_ARGS", "MYPYPATH", "PYTHONOPTIMIZE", "PYTHONPATH")
# Hiding them shows that the declared build requirements suffice.
HIDDEN_PROGRAMS = ("cmake", "ninja")
# A torch with CUDA brings it, and the one of development has none.
NVRTC = ["nvidia-cuda-nvrtc"] if sys.platform == "linux" else []

Variables = dict[str, str]


def announce(step: str) -> None:
    print(f"== {step}", flush=True)


def hide_build_tools(variables: Variables, shadows: Path) -> Variables:
    """Replace each folder on the PATH that has a hidden program by links to its other programs."""
    folders = [Path(folder).absolute() for folder in variables["PATH"].split(os.pathsep)]
    for index, folder in enumerate(folders):
        if any((folder / name).exists() for name in HIDDEN_PROGRAMS):
            folders[index] = shadow = shadows / str(index)
            shadow.mkdir(parents=True)
            for program in folder.iterdir():
                if program.name not in HIDDEN_PROGRAMS:
                    (shadow / program.name).symlink_to(program)
    return {**variables, "PATH": os.pathsep.join(map(str, folders))}


class Sandbox:
    """A temporary folder with a clone of the checkout, and the environments made from it."""

    def __init__(self, folder: Path, variables: Variables) -> None:
        self.folder, self.variables = folder, variables
        self.clone = folder / "clone"
        self.tools = folder / "tools"
        self.dependencies = folder / "dependencies"
        self.run("git", "clone", "--quiet", ROOT, self.clone)
        self.run("git", "-C", self.clone, "--no-pager", "log", "--oneline", "-1")
        contents.add_stale_files(self.clone)
        venv.create(self.tools, with_pip=True, symlinks=True)
        self.pip(self.tools, "install", "build", "mypy")

    def run(self, *command: str | Path) -> None:
        subprocess.run(command, cwd=self.folder, env=self.variables, check=True)

    def pip(self, environment: Path, *arguments: str | Path) -> None:
        self.run(environment / "bin/python", "-m", "pip", "--quiet", *arguments)

    def build_source_archive(self) -> Path:
        self.run(self.tools / "bin/pyproject-build", "--quiet", "--sdist", "--outdir", "sdist", self.clone)
        (archive,) = (self.folder / "sdist").iterdir()
        contents.check_source_archive(archive, self.clone)
        return archive

    def build_wheel(self, wheels: Path) -> Path:
        """Build in the clone itself, as `pip install .` does, where earlier builds could leak in."""
        self.pip(self.tools, "wheel", "--no-deps", "--wheel-dir", wheels, self.clone)
        (wheel,) = wheels.iterdir()
        print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB", flush=True)
        return wheel

    def install_dependencies(self, wheel: Path) -> None:
        """Install what the wheel declares, with the torch that development uses, and NVRTC."""
        constraints = self.clone / "requirements-dev.txt"
        venv.create(self.dependencies, with_pip=True, symlinks=True)
        self.pip(self.dependencies, "install", "--constraint", constraints, wheel, *NVRTC)
        self.pip(self.dependencies, "uninstall", "--yes", "lazygraph")

    def check_route(self, source: str | Path, with_types: bool) -> None:
        """Install `source` into a new environment that has the dependencies, and use it there."""
        with TemporaryDirectory(dir=self.folder) as name:
            environment = Path(name)
            python, site_packages = environment / "bin/python", environment / SITE_PACKAGES
            venv.create(environment, symlinks=True)
            shutil.copytree(
                self.dependencies / SITE_PACKAGES, site_packages, copy_function=os.link, dirs_exist_ok=True
            )
            # pip would otherwise reuse the wheel that it built in an earlier check.
            self.pip(environment, "install", "--no-cache-dir", source)
            contents.check_installed(site_packages, self.clone)
            flags = ["--compile"] if NVRTC else []
            self.run(python, self.clone / ".ci/install/use.py", *flags)
            if with_types:
                program = self.clone / ".ci/install/typed_program.py"
                self.run(self.tools / "bin/mypy", "--strict", "--python-executable", python, program)


def check_all(folder: Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name not in OVERRIDES}
    announce("Building the source archive")
    sandbox = Sandbox(folder, hide_build_tools(variables, folder / "path"))
    archive = sandbox.build_source_archive()
    announce("Building the wheel")
    wheel = sandbox.build_wheel(folder / "wheel")
    announce("Installing its dependencies")
    sandbox.install_dependencies(wheel)
    for source in (wheel, archive, f"git+{sandbox.clone.as_uri()}"):
        announce(f"Installing and using {source}")
        sandbox.check_route(source, with_types=source == wheel)


def main() -> None:
    if subprocess.run(["git", "diff", "--quiet", "HEAD"], cwd=ROOT).returncode:
        announce("Changes that are not committed are left out")
    with TemporaryDirectory(prefix="lazygraph-install-") as folder:
        check_all(Path(folder).resolve())
    announce("All three routes passed")


if __name__ == "__main__":
    main()
