"""What a source archive and an installed package must hold, judged by the files that git tracks."""

import subprocess
import sysconfig
import tarfile
from importlib.metadata import Distribution
from pathlib import Path

EXTENSION = sysconfig.get_config_var("EXT_SUFFIX")
BUILD_FILES = ("CMakeLists.txt", "MANIFEST.in", "pyproject.toml", "setup.py")
DOCUMENTS = ("CHANGELOG.md", "LICENSE", "README.md", "docs/install.md")


def add_stale_files(clone: Path) -> None:
    """Add what earlier builds and runs leave in a checkout. None of it may be shipped."""
    built = f"build/lib.{sysconfig.get_platform()}-cpython-{sysconfig.get_config_var('py_version_nodot')}"
    for name in (
        f"lazygraph/_cuda{EXTENSION}",
        "lazygraph/_cpu.abi3.so",
        "lazygraph/__pycache__/removed.pyc",
        f"{built}/lazygraph/_cuda{EXTENSION}",
        f"{built}/lazygraph/removed.py",
        "lazygraph_run/config.py",
        "csrc/cpu/search.o",
        "cifs/id_prop.csv",
    ):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text("stale")


def check_source_archive(archive: Path, clone: Path) -> None:
    with tarfile.open(archive) as tar:
        names = {member.name.partition("/")[2] for member in tar if member.isfile()}
    expected = {*_tracked(clone, "csrc", "lazygraph"), *BUILD_FILES, *DOCUMENTS, "PKG-INFO", "setup.cfg"}
    _compare(archive.name, {name for name in names if not name.startswith("lazygraph.egg-info/")}, expected)


def check_installed(site_packages: Path, clone: Path) -> None:
    (metadata,) = site_packages.glob("lazygraph-*.dist-info")
    names = {
        str(file)
        for file in Distribution.at(metadata).files or []
        if file.parts[0] != metadata.name and file.hash  # bytecode that pip compiled has no hash
    }
    modules = {f"lazygraph/{name}{EXTENSION}" for name in ("_cpu", "_cuda")}
    expected = {*_tracked(clone, "lazygraph"), *modules, "lazygraph/py.typed", "../../../bin/lazygraph"}
    _compare("The installed package", names, expected)
    assert (metadata / "licenses/LICENSE").is_file()


def _tracked(clone: Path, *folders: str) -> list[str]:
    return subprocess.check_output(["git", "ls-files", *folders], cwd=clone, text=True).splitlines()


def _compare(what: str, names: set[str], expected: set[str]) -> None:
    assert names == expected, f"{what} lacks {sorted(expected - names)}, and adds {sorted(names - expected)}."
