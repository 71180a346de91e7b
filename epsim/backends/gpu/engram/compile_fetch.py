"""Compiles the kernels of an Engram fetch against the device code in NCCL's headers. No NCCL library is linked."""

import hashlib
from pathlib import Path

from epsim._util import shipped_paths
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.engram.plan_and_report import ENTRIES_PER_RANK
from epsim.backends.gpu.toolchain import library_headers
from epsim.backends.gpu.toolchain.compile_kernels import build_cached
from epsim.backends.gpu.toolchain.vendor_wheels import Wheel
from epsim.libraries.installed_fetch import InstalledFetch


def build_engram(arch: str, nccl: Wheel, installed: InstalledFetch | None = None) -> Path:
    """Compiles epsim's own kernels, or with `installed` a library's own, and returns the path of the result.

    Raises `UnavailableError` if headers or a working toolchain are missing.
    """
    name, source = f"nccl-{nccl.version}", "engram_fetch.cu"
    flags = ["--expt-relaxed-constexpr", f"-I{nccl.root / 'include'}"]
    if installed:
        wheel, include = installed.wheel, library_headers.find(installed.wheel) / "include"
        # A user may patch the library's headers without changing its version.
        name, source = f"{wheel.name}-{wheel.version}-{_digest(include)}-{name}", installed.source
        macros = {**installed.macros, "ENTRIES_PER_RANK": ENTRIES_PER_RANK}
        flags += ["-std=c++20", f"-I{include}", *(f"-DEPSIM_{macro}={value}" for macro, value in macros.items())]
    return build_cached(name, arch, False, nccl.cuda_major, [shipped_paths.KERNELS / "engram" / source], flags)


def _digest(folder: Path) -> str:
    try:
        files = [(path.name, path.read_bytes()) for path in sorted(folder.rglob("*")) if path.is_file()]
    except OSError as error:
        raise UnavailableError(f"The header {error.filename} cannot be read: {error.strerror}.") from None
    return hashlib.sha256(repr(files).encode()).hexdigest()[:8]
