"""Finds the NVSHMEM wheel, and a CUDA compiler that can link it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from epsim.errors import UnavailableError

_CUDA_MAJORS = (12, 13)
_SYSTEM_NVCC = Path("/usr/local/cuda/bin/nvcc")
_HOW_TO_GET_NVCC = {
    12: "Install a CUDA 12 toolkit, or conda-forge's cuda-nvcc 12",
    13: "Run `pip install 'epsim[cu13]'`, or install a CUDA 13 toolkit",
}


@dataclass(frozen=True)
class Nvshmem:
    version: str
    cuda_major: int
    root: Path
    """Holds `include` and `lib`."""


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str

    def architectures(self) -> list[str]:
        return re.findall(r"sm_\d+", _ask(self.path, "--list-gpu-code"))


def find_nvshmem() -> Nvshmem:
    """The installed wheel. Raises `UnavailableError` unless there is exactly one."""
    found = [
        Nvshmem(wheel.version, major, Path(str(wheel.locate_file("nvidia/nvshmem"))))
        for major in _CUDA_MAJORS
        if (wheel := _installed(f"nvidia-nvshmem-cu{major}"))
    ]
    if not found:
        raise UnavailableError(
            "The kernels need NVSHMEM, which is not installed. Run `pip install 'epsim[cu13]'` "
            "('epsim[cu12]' for CUDA 12), or only `pip install nvidia-nvshmem-cu13` to compile."
        )
    if len(found) > 1:
        raise UnavailableError(
            "nvidia-nvshmem-cu12 and nvidia-nvshmem-cu13 are both installed, and overwrite each other's "
            "files. Uninstall both, then install the one that matches torch."
        )
    return found[0]


def find_nvcc(cuda_major: int) -> Nvcc:
    """The first compiler of that major version: device code does not link across majors."""
    others = {}
    for path in _nvcc_candidates():
        if version := re.search(r"release (\d+)\.\d+, V([\d.]+)", _ask(path, "--version")):
            if int(version[1]) == cuda_major:
                return Nvcc(path, version[2])
            others[path] = version[2]
    seen = "".join(f" {path} is {version}." for path, version in others.items())
    raise UnavailableError(
        f"nvidia-nvshmem-cu{cuda_major} needs nvcc {cuda_major}, and none was found.{seen} "
        f"{_HOW_TO_GET_NVCC[cuda_major]}, and put it on PATH or set CUDA_HOME."
    )


def _nvcc_candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    if wheel := _installed("nvidia-cuda-nvcc"):
        yield from (Path(str(file.locate())) for file in wheel.files or () if file.name == "nvcc")
    yield _SYSTEM_NVCC


def _installed(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def _ask(nvcc: Path, option: str) -> str:
    """What the compiler prints, or nothing if it does not run."""
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""
