"""Compiles the kernels, and caches one library for each set of sources, flags, compiler and vendor wheel."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from epsim._util import shipped_paths
from epsim._util.cache_dir import cache_dir, lock_cache_folder
from epsim._util.errors import InputError, UnavailableError, did_you_mean
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.backends.gpu.toolchain.find_nvcc import Nvcc, find_nvcc
from epsim.backends.gpu.toolchain.vendor_wheels import Wheel

OLDEST_ARCH = 80  # This is the first architecture with BF16.


def build(arch: str, nvshmem: Wheel | None, *, portable: bool = False, cuda_major: int | None = None) -> Path:
    """Compiles dispatch and combine for an architecture such as "sm_90", and returns the library's path.

    It needs no GPU and no torch. Without `nvshmem`, the kernels run over CUDA IPC. With `portable`, they use only the
    instructions of sm_80. Raises `InputError` for a bad architecture, and `UnavailableError` if there is no working
    toolchain.
    """
    sources = sorted(shipped_paths.KERNELS.glob("*.cu"))
    transports = shipped_paths.KERNELS / "transports"
    # A block of 1024 threads has only 64 registers per thread, so the transport's functions must fit in those too.
    flags = ["-rdc=true", "-maxrregcount=64"]
    if nvshmem is None:
        return build_cached("ipc", arch, portable, cuda_major, [*sources, transports / "ipc.cu"], flags)
    libraries = nvshmem.root / "lib"
    flags += [
        *_nvshmem_include_flags(nvshmem),
        f"-L{libraries}",
        # An RPATH is searched before LD_LIBRARY_PATH, which may hold another NVSHMEM.
        f"-Xlinker=--disable-new-dtags,-rpath={libraries}",
        *("-lnvshmem_device", "-l:libnvshmem_host.so.3"),
    ]
    sources += [transports / "nvshmem.cu", transports / "ibgda_state.cu"]
    return build_cached(f"nvshmem-{nvshmem.version}", arch, portable, nvshmem.cuda_major, sources, flags)


def build_nic(nvshmem: Wheel | None, *, cuda_major: int | None = None) -> Path:
    """Compiles the software NIC, which is host code. With `nvshmem`, it can attach to a library built on that version.

    It links the shared CUDA runtime, because only the runtime that registered a library's device symbols can find them.
    """
    major = nvshmem.cuda_major if nvshmem else cuda_major or vendor_wheels.installed_cuda_major()
    sources = sorted((shipped_paths.KERNELS / "nic").glob("*.cpp"))
    flags = [
        *("--no-device-link", "-cudart=none", "-cudadevrt=none", "-Xcompiler=-pthread"),
        f"-l:libcudart.so.{major}",  # The runtime's wheel has no libcudart.so.
        *(f"-Xlinker=-rpath={folder}" for folder in _library_folders(find_nvcc(major))),
    ]
    if nvshmem is None:
        sources = [path for path in sources if path.name != "nvshmem_attachment.cpp"]
    else:
        flags += _nvshmem_include_flags(nvshmem)
    name = f"nic-nvshmem-{nvshmem.version}" if nvshmem else "nic"
    return build_cached(name, f"sm_{OLDEST_ARCH}", False, major, sources, flags)


def _nvshmem_include_flags(nvshmem: Wheel) -> list[str]:
    return [f"-I{nvshmem.root / 'include'}", f"-Xcompiler=-idirafter,{shipped_paths.KERNELS / 'transports/include'}"]


def _library_folders(nvcc: Nvcc) -> list[Path]:
    """Returns the folders that may hold the compiler's CUDA runtime. `nvcc.path` may be a wrapper script."""
    steps = subprocess.run([nvcc.path, "--dryrun", "any.o"], capture_output=True, text=True, check=False).stderr
    folders = [*map(Path, re.findall(r'"-L([^"]+)"', steps)), nvcc.path.parent.parent / "lib"]
    return [folder for folder in dict.fromkeys(folders) if folder.name != "stubs"]


def build_cached(
    name: str, arch: str, portable: bool, cuda_major: int | None, sources: list[Path], extra_flags: list[str]
) -> Path:
    """Returns the path of the cached library, and compiles it first if it is missing."""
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
        *extra_flags,
    ]
    # The key leaves out where nvcc and the cached headers are, so that a cache can be copied to another host.
    key = _cache_key(nvcc.version, *(flag.replace(f"-I{cache_dir()}", "-I") for flag in flags))
    flags.append(f"-L{nvcc.path.parent.parent / 'lib'}")  # nvcc looks in lib64, which its wheels do not have.
    library = cache_dir() / f"{arch}-{name}-{key}" / "libepsim.so"
    if library.exists():
        return library

    known = [name for name in nvcc.architectures() if int(name.removeprefix("sm_")) >= OLDEST_ARCH]
    if arch not in known:
        raise InputError(f"arch is {arch!r}, which nvcc {nvcc.version} does not know. {did_you_mean(arch, known)}")
    with lock_cache_folder(library.parent):
        if not library.exists():
            _compile(nvcc, sources, flags, library)
    return library


def _cache_key(*settings: str) -> str:
    sources = [(path.name, path.read_bytes()) for path in sorted(shipped_paths.KERNELS.rglob("*.*"))]
    return hashlib.sha256(repr((settings, sources)).encode()).hexdigest()[:16]


def _compile(nvcc: Nvcc, sources: list[Path], flags: list[str], library: Path) -> None:
    """Runs nvcc. The library is moved into place atomically, so readers need no lock."""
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
                f"supports, and the CUDA runtime and CCCL headers. Its last lines were:\n{last_lines}"
            )
        output.replace(library)
