"""The vendors' NCCL and NVSHMEM, by version: from a folder that the user names, the installed wheel, or the cache."""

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

from epsim._util.cache_dir import cache_dir, writing_to_cache
from epsim._util.errors import InputError, UnavailableError, suggestion

CUDA_MAJORS = (12, 13)

# The header that holds the version, and the prefix of its macros.
_VERSION_HEADERS = {"nccl": ("nccl.h", "NCCL_"), "nvshmem": ("nvshmem_version.h", "NVSHMEM_VENDOR_")}
# NCCL's device code is all in its headers. NVSHMEM's bitcode, which is most of its wheel, is not needed.
_KEPT = {"nccl": r"include/.+", "nvshmem": r"include/.+|lib/[^/]+\.(a|so\.\d+)"}


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    cuda_major: int
    root: Path
    """Holds `include`, and for NVSHMEM `lib`."""


def installed(name: str) -> Wheel | None:
    found = [
        Wheel(name, wheel.version, major, Path(str(wheel.locate_file(f"nvidia/{name}"))))
        for major in CUDA_MAJORS
        if (wheel := distribution(f"nvidia-{name}-cu{major}"))
    ]
    if len(found) > 1:
        raise UnavailableError(
            f"nvidia-{name}-cu12 and nvidia-{name}-cu13 are both installed, and overwrite each other's "
            "files. Uninstall both, then install the one that matches torch."
        )
    return found[0] if found else None


def installed_cuda_major() -> int:
    """That of the installed wheels, which torch chose, or else the newest."""
    wheel = installed("nvshmem") or installed("nccl")
    return wheel.cuda_major if wheel else CUDA_MAJORS[-1]


def default_nvshmem() -> str:
    if wheel := installed("nvshmem"):
        return wheel.version
    raise UnavailableError(
        "NVSHMEM is not installed. Run `pip install nvidia-nvshmem-cu13` (-cu12 for CUDA 12). "
        "Or name a version, or none, with --nvshmem."
    )


def find(name: str, version: str, cuda_major: int | None = None) -> Wheel:
    """Raises `UnavailableError`, with the command that gets it, if that version is not at hand."""
    wanted, major = _checked(name, version), cuda_major or installed_cuda_major()
    variable = f"EPSIM_{name.upper()}_DIR"
    for folder in filter(None, os.environ.get(variable, "").split(os.pathsep)):
        if (held := _version_in(Path(folder), name)) is None:
            raise InputError(f"{variable} names {folder}, which has no {_VERSION_HEADERS[name][0]} under include/.")
        if held == wanted:
            return Wheel(name, str(wanted), major, Path(folder).absolute())
    if (wheel := installed(name)) and (Version(wheel.version), wheel.cuda_major) == (wanted, major):
        return wheel
    if (cached := _cached(name, wanted, major)).root.is_dir():
        return cached
    option = "" if major == installed_cuda_major() else f" --cuda {major}"
    raise UnavailableError(
        f"{name.upper()} {wanted} is not at hand. Run `epsim fetch{option} {name}=={wanted}`, "
        f"or set {variable} to a folder that holds it."
    )


def fetch(name: str, version: str, cuda_major: int | None = None) -> Wheel:
    """Has pip download the wheel, and keeps the part that is needed in the cache. It installs nothing."""
    wheel = _cached(name, _checked(name, version), cuda_major or installed_cuda_major())
    with writing_to_cache(wheel.root.parent, lock=f"{wheel.root.name}.lock"):
        if not wheel.root.is_dir():
            with tempfile.TemporaryDirectory(dir=wheel.root.parent) as scratch:
                with zipfile.ZipFile(_download(wheel, Path(scratch))) as archive:
                    kept = re.compile(f"nvidia/{name}/({_KEPT[name]})")
                    archive.extractall(scratch, [member for member in archive.namelist() if kept.fullmatch(member)])
                Path(scratch, "nvidia", name).rename(wheel.root)
    return wheel


def distribution(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def _checked(name: str, version: str) -> Version:
    if name not in _KEPT:
        raise InputError(f"{name!r} is not a library that epsim builds against. {suggestion(name, _KEPT)}")
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        raise InputError(f"{name} version {version!r}: expected a version, as in nccl==2.32.3") from None


def _cached(name: str, version: Version, cuda_major: int) -> Wheel:
    if cuda_major not in CUDA_MAJORS:
        raise InputError(f"CUDA {cuda_major} has no wheels; choose {' or '.join(map(str, CUDA_MAJORS))}.")
    return Wheel(name, str(version), cuda_major, cache_dir() / "wheels" / f"{name}-cu{cuda_major}-{version}")


def _version_in(root: Path, name: str) -> Version | None:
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
