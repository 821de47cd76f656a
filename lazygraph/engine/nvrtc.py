"""NVRTC, the compiler that torch's CUDA builds bring along. It needs no toolkit and no GPU."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from lazygraph.errors import LazygraphError

# To look for beside a torch without CUDA.
_MAJOR_VERSIONS = ("13", "12")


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
        self._call("nvrtcGetSupportedArchs", known := (ctypes.c_int * count.value)())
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
        self._call(name, program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise LazygraphError(f"{name} failed: {self._library.nvrtcGetErrorString(result).decode()}")


def candidates() -> Iterator[Path | str]:
    """Only those of torch's major version, because the driver is known to run what they compile."""
    for major in [torch.version.cuda.partition(".")[0]] if torch.version.cuda else _MAJOR_VERSIONS:
        for folder in sys.path:
            yield from sorted(Path(folder).absolute().glob(f"nvidia/*/lib/libnvrtc.so.{major}*"))
        yield f"libnvrtc.so.{major}"


def _texts(texts: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
