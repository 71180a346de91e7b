"""Finds a CUDA compiler with the same major version as the vendors' wheels."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.toolchain import vendor_wheels

_SYSTEM_NVCC = Path("/usr/local/cuda/bin/nvcc")
_HOW_TO_GET_NVCC = {
    12: "Install a CUDA 12 toolkit, or conda-forge's cuda-nvcc 12",
    13: "Run `pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.*'`, or install a CUDA 13 toolkit",
}


@dataclass(frozen=True)
class Nvcc:
    """A CUDA compiler on this host."""

    path: Path
    version: str

    def architectures(self) -> list[str]:
        return re.findall(r"sm_\d+", _nvcc_output(self.path, "--list-gpu-code"))


def find_nvcc(cuda_major: int) -> Nvcc:
    """Returns the first compiler of that major version, because device code does not link across major versions.

    Raises `UnavailableError` if there is none.
    """
    other_versions = {}
    for path in _nvcc_candidates():
        if version := re.search(r"release (\d+)\.\d+, V([\d.]+)", _nvcc_output(path, "--version")):
            if int(version[1]) == cuda_major:
                return Nvcc(path, version[2])
            other_versions[path] = version[2]
    seen = "".join(f" {path} is {version}." for path, version in other_versions.items())
    raise UnavailableError(
        f"A cu{cuda_major} build needs nvcc {cuda_major}, and none was found.{seen} "
        f"{_HOW_TO_GET_NVCC[cuda_major]}, and put it on PATH or set CUDA_HOME."
    )


def _nvcc_candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    if wheel := vendor_wheels.find_distribution("nvidia-cuda-nvcc"):
        yield from (Path(str(file.locate())) for file in wheel.files or () if file.name == "nvcc")
    yield _SYSTEM_NVCC


def _nvcc_output(nvcc: Path, option: str) -> str:
    """Returns what the compiler prints for `option`, or "" if it does not run."""
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""
