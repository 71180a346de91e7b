"""Finds a version of NCCL or NVSHMEM in a folder that the user names, the installed wheel, or the cache."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from epsim._util.cache_dir import cache_dir, lock_cache_folder
from epsim._util.errors import InputError, UnavailableError, did_you_mean

NAMES = ("nccl", "nvshmem")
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
    requirement = f"nvidia-{name}-cu{wheel.cuda_major}=={wheel.version}"
    extract_from_wheel(requirement, package=f"nvidia/{name}", files=_EXTRACTED_FILES[name], target=wheel.root)
    return wheel


def extract_from_wheel(
    requirement: str, *, package: str, files: str, target: Path, pip_options: Sequence[str] = ()
) -> None:
    """Fills the cache folder `target` with the files of a wheel's `package` that match the pattern `files`.

    It does nothing if `target` exists, and leaves nothing if it fails.
    """
    with lock_cache_folder(target.parent, lock=f"{target.name}.lock"):
        if target.is_dir():
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            with zipfile.ZipFile(_download(requirement, Path(scratch), pip_options)) as archive:
                members = [member for member in archive.namelist() if re.fullmatch(f"{package}/({files})", member)]
                archive.extractall(scratch, members)
            if not members:
                raise UnavailableError(f"The wheel of {requirement} has no headers under {package}/.")
            Path(scratch, package).rename(target)


def parse_version(name: str, version: str, *, example: str) -> Version:
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        raise InputError(f"{name} version {version!r}: expected a version, as in {example}") from None


def find_distribution(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def check_name(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InputError(f"{name!r} is not a library that epsim builds against. {did_you_mean(name, known)}")


def _parse_version(name: str, version: str) -> Version:
    check_name(name, NAMES)
    return parse_version(name, version, example="nccl==2.32.3")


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


def _download(requirement: str, folder: Path, pip_options: Sequence[str]) -> Path:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check", "--dest", str(folder)]
    command = [sys.executable, "-m", "pip", "download", *options, *pip_options, requirement]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise UnavailableError(f"pip could not download {requirement}:\n{done.stderr.strip()[-1500:]}")
    return next(folder.glob("*.whl"))
