"""The CUDA kernels' machine code: compiled by NVRTC when a GPU first needs it, and kept on disk.

Torch's CUDA builds bring NVRTC along. It needs no toolkit and no GPU.
"""

from __future__ import annotations

import ctypes
import hashlib
import logging
import os
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from lazygraph import _cuda
from lazygraph.common.files import replacing
from lazygraph.errors import LazygraphError

# To look for beside a torch without CUDA.
_MAJOR_VERSIONS = ("13", "12")

MAIN_SOURCE = "cuda/kernels/all.cu"
# A fused multiply-add rounds differently, and every back end must decide each pair alike.
OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
# A rank waits this long for another one to compile, and then does so itself.
_LOCK_SECONDS = 30
_DIGEST_BYTES = hashlib.sha256().digest_size

# With no handler set up, Python prints a warning to stderr.
_log = logging.getLogger("lazygraph")


class Nvrtc:
    """One copy of the library, given by its path or by a name that the system's loader finds."""

    def __init__(self, library: Path | str) -> None:
        self._library, self._path = ctypes.CDLL(str(library)), library
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"

    @staticmethod
    def find() -> Nvrtc:
        """Load the first copy that works, or raise an error that names its package."""
        for library in candidates():
            with suppress(OSError):
                return Nvrtc(library)
        major = (torch.version.cuda or _MAJOR_VERSIONS[0]).partition(".")[0]
        package = "nvidia-cuda-nvrtc" if int(major) >= 13 else f"nvidia-cuda-nvrtc-cu{major}"
        raise LazygraphError(
            f"NVRTC, which compiles the CUDA kernels, is missing. Run `pip install {package}`."
        )

    def target_for(self, architecture: int) -> int:
        """Return what to compile for: this architecture, or else the first of its family, which it runs."""
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        for target in (architecture, architecture // 10 * 10):
            if target in known:
                return target
        raise LazygraphError(
            f"NVRTC {self.version} cannot compile for sm_{architecture}, only for "
            f"{', '.join(f'sm_{number}' for number in known)}. Install a torch that supports this GPU."
        )

    def compile(self, main: str, sources: Mapping[str, str], options: Collection[str]) -> tuple[bytes, str]:
        """Return the cubin of the source named `main`, which may include the others, and the log."""
        if isinstance(self._path, Path):
            # NVRTC asks the loader for this by name, and the loader does not look in a wheel's folder.
            for builtins in self._path.parent.glob(f"libnvrtc-builtins.so.{self.version}"):
                ctypes.CDLL(str(builtins))
        program = ctypes.c_void_p()
        headers = len(sources), _texts(sources.values()), _texts(sources)
        self._call("nvrtcCreateProgram", ctypes.byref(program), f'#include "{main}"'.encode(), None, *headers)
        try:
            # NVRTC 12.1 leaves its thread in the C locale, where Python would read and write files as ASCII.
            with ThreadPoolExecutor(1) as thread:
                failed = thread.submit(
                    self._library.nvrtcCompileProgram, program, len(options), _texts(options)
                ).result()
            log = self._read("nvrtcGetProgramLog", program).decode(errors="replace").strip("\0\n")
            if failed:
                raise LazygraphError(f"NVRTC {self.version} cannot compile the CUDA kernels: {log}")
            return self._read("nvrtcGetCUBIN", program), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, name: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"{name}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(name, program, content)
        return content.raw

    def _call(self, name: str, *arguments: object) -> None:
        result = getattr(self._library, name)(*arguments)
        if result:
            raise LazygraphError(f"{name} failed: {self._library.nvrtcGetErrorString(result).decode()}")


def candidates() -> Iterator[Path | str]:
    """Yield the copies of NVRTC of torch's major version, whose output the driver is known to run."""
    for major in [torch.version.cuda.partition(".")[0]] if torch.version.cuda else _MAJOR_VERSIONS:
        for folder in sys.path:
            yield from sorted(Path(folder).absolute().glob(f"nvidia/*/lib/libnvrtc.so.{major}*"))
        yield f"libnvrtc.so.{major}"


def _texts(texts: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def cache_folder() -> Path:
    """Return the folder in which compiled kernels are kept."""
    # Unlike Path.home, this does not raise for a user without a home, as in some containers.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lazygraph")  # noqa: PTH111


class Cubin:
    """The kernels for one architecture, such as 90. `path` is where they are kept, or would be."""

    def __init__(self, architecture: int, nvrtc: Nvrtc | None = None) -> None:
        self.nvrtc = nvrtc or Nvrtc.find()
        self.target = f"sm_{self.nvrtc.target_for(architecture)}"
        self._sources, self._options = _cuda.kernel_sources(), (*OPTIONS, f"--gpu-architecture={self.target}")
        key = hashlib.sha256(repr((self._sources, self._options, self.nvrtc.version)).encode()).hexdigest()
        self.path = cache_folder() / f"search-{self.target}-{key[:32]}.cubin"

    def load(self) -> bytes:
        """Return the machine code, compiling it unless a whole copy is kept."""
        kept = self.read()
        if kept:
            return kept
        from filelock import FileLock

        with ExitStack() as held:
            # The lock only spares other ranks the work, so a folder that cannot hold one does without.
            with suppress(OSError, NotImplementedError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS))
            return self.read() or self._compile()

    def read(self) -> bytes | None:
        """Return the kept machine code if its digest is right. The driver would read past a cut one's end."""
        with suppress(OSError):
            content = self.path.read_bytes()
            code, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
            if hashlib.sha256(code).digest() == digest:
                return code
        return None

    def _compile(self) -> bytes:
        _log.warning(
            "lazygraph is compiling its CUDA kernels for %s, which takes a few seconds.", self.target
        )
        code, _ = self.nvrtc.compile(MAIN_SOURCE, self._sources, self._options)
        draft = self.path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            with replacing(self.path, "wb", partial=draft) as file:
                file.write(code + hashlib.sha256(code).digest())
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            _log.warning(
                "lazygraph cannot keep its kernels in %s (%s), so each process compiles them. "
                "Set XDG_CACHE_HOME to a folder that it may write to.",
                self.path.parent,
                error.strerror,
            )
        return code
