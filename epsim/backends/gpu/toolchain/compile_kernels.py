"""Compiles the kernels once for each set of sources, flags, compiler and vendor's wheel."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from epsim._util import shipped_paths
from epsim._util.cache_dir import cache_dir, writing_to_cache
from epsim._util.errors import InputError, UnavailableError, suggestion
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.backends.gpu.toolchain.find_nvcc import Nvcc, find_nvcc
from epsim.backends.gpu.toolchain.vendor_wheels import Wheel

OLDEST_ARCH = 80  # The first with BF16.
_ENGRAM = "engram_fetch.cu"


def build(arch: str, nvshmem: Wheel | None, *, portable: bool = False, cuda_major: int | None = None) -> Path:
    """Dispatch and combine for an architecture such as "sm_90". Needs no GPU and no torch.

    Without `nvshmem` they run over CUDA IPC. `portable` keeps to the instructions of sm_80.
    Raises `InputError` for a bad architecture, and `UnavailableError` without a working toolchain.
    """
    sources = [path for path in sorted(shipped_paths.KERNELS.glob("*.cu")) if path.name != _ENGRAM]
    transports = shipped_paths.KERNELS / "transports"
    # 64 registers are all that a block of 1024 threads has, so the transport's functions must fit too.
    flags = ["-rdc=true", "-maxrregcount=64"]
    if nvshmem is None:
        return _built("ipc", arch, portable, cuda_major, [*sources, transports / "ipc.cu"], flags)
    libraries = nvshmem.root / "lib"
    flags += [
        f"-I{nvshmem.root / 'include'}",
        f"-Xcompiler=-idirafter,{transports / 'include'}",
        f"-L{libraries}",
        f"-Xlinker=--disable-new-dtags,-rpath={libraries}",  # Ahead of LD_LIBRARY_PATH, which may hold another.
        *("-lnvshmem_device", "-l:libnvshmem_host.so.3"),
    ]
    sources += [transports / "nvshmem.cu", transports / "ibgda_state.cu"]
    return _built(f"nvshmem-{nvshmem.version}", arch, portable, nvshmem.cuda_major, sources, flags)


def build_engram(arch: str, nccl: Wheel) -> Path:
    """The Engram fetch, around that NCCL's own device code. No NCCL library is linked."""
    flags = ["--expt-relaxed-constexpr", f"-I{nccl.root / 'include'}"]
    return _built(f"nccl-{nccl.version}", arch, False, nccl.cuda_major, [shipped_paths.KERNELS / _ENGRAM], flags)


def _built(name: str, arch: str, portable: bool, cuda_major: int | None, sources: list[Path], own: list[str]) -> Path:
    number = re.fullmatch(r"sm_([0-9]{2,3})", arch)
    if not number or int(number[1]) < OLDEST_ARCH:
        raise InputError(f"arch is {arch!r}, but must be sm_{OLDEST_ARCH} or later, such as sm_90 for Hopper.")
    nvcc = find_nvcc(cuda_major or vendor_wheels.installed_cuda_major())
    flags = [
        *("-std=c++17", "-O3", "-lineinfo", "-shared", "--threads=0"),
        f"-gencode=arch=compute_{OLDEST_ARCH if portable else number[1]},code={arch}",
        # torch carries its own copy of NVSHMEM's device library, whose symbols must not replace ours.
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        "-Xlinker=--exclude-libs=ALL,--no-undefined",
        f"-L{nvcc.path.parent.parent / 'lib'}",  # nvcc looks in lib64, which its wheels do not have.
        *own,
    ]
    library = cache_dir() / f"{arch}-{name}-{_digest(nvcc.version, *flags)}" / "libepsim.so"
    if library.exists():
        return library

    known = [name for name in nvcc.architectures() if int(name.removeprefix("sm_")) >= OLDEST_ARCH]
    if arch not in known:
        raise InputError(f"arch is {arch!r}, which nvcc {nvcc.version} does not know. {suggestion(arch, known)}")
    with writing_to_cache(library.parent):
        if not library.exists():
            _compile(nvcc, sources, flags, library)
    return library


def _digest(*settings: str) -> str:
    sources = [(path.name, path.read_bytes()) for path in sorted(shipped_paths.KERNELS.rglob("*.*"))]
    return hashlib.sha256(repr((settings, sources)).encode()).hexdigest()[:16]


def _compile(nvcc: Nvcc, sources: list[Path], flags: list[str], library: Path) -> None:
    """The library appears whole or not at all, so readers need no lock."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        output = Path(scratch, library.name)
        done = subprocess.run(
            [nvcc.path, *sources, *flags, "-o", output],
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
