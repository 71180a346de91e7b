"""Finds a version of NCCL or NVSHMEM in a folder that the user names, the installed wheel, or the cache."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from epsim._util.cache_dir import cache_dir, lock_cache_folder
from epsim._util.errors import InputError, UnavailableError, did_you_mean

CUDA_MAJORS = (12, 13)

# The header that holds the version, and the prefix of its macros.
_VERSION_HEADERS = {"nccl": ("nccl.h", "NCCL_"), "nvshmem": ("nvshmem_version.h", "NVSHMEM_VENDOR_")}
# The files to extract. NCCL's device code is all in its headers. NVSHMEM's bitcode, which is most of its wheel, is not
# needed.
_EXTRACTED_FILES = {"nccl": r"include/.+", "nvshmem": r"include/.+|lib/[^/]+\.(a|so\.\d+)"}


@dataclass(frozen=True)
class Wheel:
    """One version of NCCL or NVSHMEM on this host."""

    name: str
    version: str
    cuda_major: int
    root: Path
    """The folder that holds `include`, and for NVSHMEM also `lib`."""


def find_installed(name: str) -> Wheel | None:
    """Returns the installed wheel of "nccl" or "nvshmem", if there is one."""
    found = [
        Wheel(name, wheel.version, major, Path(str(wheel.locate_file(f"nvidia/{name}"))))
        for major in CUDA_MAJORS
        if (wheel := find_distribution(f"nvidia-{name}-cu{major}"))
    ]
    if len(found) > 1:
        raise UnavailableError(
            f"nvidia-{name}-cu12 and nvidia-{name}-cu13 are both installed, and overwrite each other's "
            "files. Uninstall both, then install the one that matches torch."
        )
    return found[0] if found else None


def installed_cuda_major() -> int:
    """Returns the CUDA major version of the installed wheels, which torch chose, or else the newest one."""
    wheel = find_installed("nvshmem") or find_installed("nccl")
    return wheel.cuda_major if wheel else CUDA_MAJORS[-1]


def default_nvshmem() -> str:
    """Returns the version of the installed NVSHMEM. Raises `UnavailableError` if there is none."""
    if wheel := find_installed("nvshmem"):
        return wheel.version
    raise UnavailableError(
        "NVSHMEM is not installed. Run `pip install nvidia-nvshmem-cu13` (-cu12 for CUDA 12). "
        "Or pass a version, or none, to --nvshmem."
    )


def find(name: str, version: str, cuda_major: int | None = None) -> Wheel:
    """Returns that version of the library. If it is missing, raises `UnavailableError` with the command to fetch it."""
    wanted, major = _parse_version(name, version), cuda_major or installed_cuda_major()
    variable = f"EPSIM_{name.upper()}_DIR"
    for folder in filter(None, os.environ.get(variable, "").split(os.pathsep)):
        if (folder_version := _read_header_version(Path(folder), name)) is None:
            raise InputError(f"{variable} names {folder}, which has no {_VERSION_HEADERS[name][0]} under include/.")
        if folder_version == wanted:
            return Wheel(name, str(wanted), major, Path(folder).absolute())
    if (wheel := find_installed(name)) and (Version(wheel.version), wheel.cuda_major) == (wanted, major):
        return wheel
    if (cached := _cache_entry(name, wanted, major)).root.is_dir():
        return cached
    option = "" if major == installed_cuda_major() else f" --cuda {major}"
    raise UnavailableError(
        f"{name.upper()} {wanted} was not found. Run `epsim fetch{option} {name}=={wanted}`, "
        f"or set {variable} to a folder that holds it."
    )


def fetch(name: str, version: str, cuda_major: int | None = None) -> Wheel:
    """Downloads the wheel with pip, and extracts the files that are needed into the cache. It installs nothing."""
    wheel = _cache_entry(name, _parse_version(name, version), cuda_major or installed_cuda_major())
    with lock_cache_folder(wheel.root.parent, lock=f"{wheel.root.name}.lock"):
        if not wheel.root.is_dir():
            with tempfile.TemporaryDirectory(dir=wheel.root.parent) as scratch:
                with zipfile.ZipFile(_download(wheel, Path(scratch))) as archive:
                    extracted = re.compile(f"nvidia/{name}/({_EXTRACTED_FILES[name]})")
                    archive.extractall(
                        scratch, [member for member in archive.namelist() if extracted.fullmatch(member)]
                    )
                Path(scratch, "nvidia", name).rename(wheel.root)
    return wheel


def find_distribution(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def _parse_version(name: str, version: str) -> Version:
    if name not in _EXTRACTED_FILES:
        raise InputError(f"{name!r} is not a library that epsim builds against. {did_you_mean(name, _EXTRACTED_FILES)}")
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        raise InputError(f"{name} version {version!r}: expected a version, as in nccl==2.32.3") from None


def _cache_entry(name: str, version: Version, cuda_major: int) -> Wheel:
    """Returns where that version belongs in the cache, whether or not it is there."""
    if cuda_major not in CUDA_MAJORS:
        raise InputError(f"CUDA {cuda_major} has no wheels; choose {' or '.join(map(str, CUDA_MAJORS))}.")
    return Wheel(name, str(version), cuda_major, cache_dir() / "wheels" / f"{name}-cu{cuda_major}-{version}")


def _read_header_version(root: Path, name: str) -> Version | None:
    header, prefix = _VERSION_HEADERS[name]
    for path in sorted((root / "include").rglob(header)):
        pattern = rf"#define {prefix}(?:MAJOR|MINOR|PATCH)(?:_VERSION)? +(\d+)"
        if len(numbers := re.findall(pattern, path.read_text(errors="replace"))) == 3:
            return Version(".".join(numbers))
    return None


def _download(wheel: Wheel, folder: Path) -> Path:
    requirement = f"nvidia-{wheel.name}-cu{wheel.cuda_major}=={wheel.version}"
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check", "--dest", str(folder)]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, requirement], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise UnavailableError(f"pip could not download {requirement}:\n{done.stderr.strip()[-1500:]}")
    return next(folder.glob("*.whl"))
