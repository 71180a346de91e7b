"""Compiles the kernels once for each set of sources, flags, compiler and NVSHMEM."""

import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from epsim import shipped
from epsim.errors import InputError, UnavailableError, suggestion
from epsim.gpu.toolchain import Nvcc, Nvshmem, find_nvcc, find_nvshmem

OLDEST_ARCH = 80  # The first with BF16.
_LIBRARY = "libepsim.so"


def build(arch: str) -> list[Path]:
    """The compiled kernels for an architecture such as "sm_90". Needs no GPU and no torch.

    Raises `InputError` for a bad architecture, and `UnavailableError` without a working toolchain.
    """
    number = re.fullmatch(r"sm_([0-9]{2,3})", arch)
    if not number or int(number[1]) < OLDEST_ARCH:
        raise InputError(f"arch is {arch!r}, but must be sm_{OLDEST_ARCH} or later, such as sm_90 for Hopper.")
    nvshmem = find_nvshmem()
    nvcc = find_nvcc(nvshmem.cuda_major)
    flags = _flags(arch, nvcc, nvshmem)
    folder = cache_dir() / f"{arch}-{_digest(nvcc.version, nvshmem.version, *flags)}"
    library = folder / _LIBRARY
    if library.exists():
        return [library]

    known = [name for name in nvcc.architectures() if int(name.removeprefix("sm_")) >= OLDEST_ARCH]
    if arch not in known:
        raise InputError(f"arch is {arch!r}, which nvcc {nvcc.version} does not know. {suggestion(arch, known)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not library.exists():
                _compile(nvcc, flags, library)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write the kernel cache: {error}. Set EPSIM_CACHE_DIR to a folder that you can write."
        ) from error
    return [library]


def cache_dir() -> Path:
    if folder := os.environ.get("EPSIM_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "epsim"


def _flags(arch: str, nvcc: Nvcc, nvshmem: Nvshmem) -> list[str]:
    libraries = nvshmem.root / "lib"
    return [
        *("-std=c++17", "-O3", "-lineinfo", "-shared", "-rdc=true"),
        f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}",
        "-maxrregcount=64",  # All that a block of 1024 threads has, so the transport's functions must fit too.
        # torch carries its own copy of NVSHMEM's device library, whose symbols must not replace ours.
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        "-Xlinker=--exclude-libs=ALL,--no-undefined",
        f"-I{nvshmem.root / 'include'}",
        f"-L{libraries}",
        f"-L{nvcc.path.parent.parent / 'lib'}",  # nvcc looks in lib64, which its wheels do not have.
        f"-Xlinker=-rpath={libraries}",
        *("-lnvshmem_device", "-l:libnvshmem_host.so.3"),
    ]


def _digest(*settings: str) -> str:
    sources = [(path.name, path.read_bytes()) for path in sorted(shipped.KERNELS.glob("*.cu*"))]
    return hashlib.sha256(repr((settings, sources)).encode()).hexdigest()[:16]


def _compile(nvcc: Nvcc, flags: list[str], library: Path) -> None:
    """The library appears whole or not at all, so readers need no lock."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        output = Path(scratch, library.name)
        done = subprocess.run(
            [nvcc.path, *sorted(shipped.KERNELS.glob("*.cu")), *flags, "-o", output],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            last_lines = "\n".join(done.stdout.splitlines()[-30:])
            raise UnavailableError(
                f"{nvcc.path} ({nvcc.version}) could not compile the kernels. It needs a g++ that it "
                f"supports, and the CUDA runtime and CCCL headers. It ended with:\n{last_lines}"
            )
        output.replace(library)
