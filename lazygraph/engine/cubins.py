"""The CUDA kernels' machine code: compiled when a GPU first needs it, and kept on disk."""

from __future__ import annotations

import hashlib
import logging
import os
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from lazygraph import _cuda
from lazygraph.common.files import replacing
from lazygraph.engine.nvrtc import Nvrtc

MAIN_SOURCE = "cuda/kernels/all.cu"
# A fused multiply-add rounds differently, and every back end must decide each pair alike.
OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
# A rank waits this long for another one to compile, and then does so itself.
_LOCK_SECONDS = 30
_DIGEST_BYTES = hashlib.sha256().digest_size

# With no handler set up, Python prints a warning to stderr.
_log = logging.getLogger("lazygraph")


def cache_folder() -> Path:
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
        if kept := self.read():
            return kept
        from filelock import FileLock

        with ExitStack() as held:
            # The lock only spares other ranks the work, so a folder that cannot hold one does without.
            with suppress(OSError, NotImplementedError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS))
            return self.read() or self._compile()

    def read(self) -> bytes | None:
        """The file ends with a digest of the rest, as the driver would read past the end of a cut one."""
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
