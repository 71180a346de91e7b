"""Finds the headers that hold a library's own kernels: in a folder that the user names, its package, or the cache.

The package is never imported, so this needs no torch.
"""

import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from epsim import libraries
from epsim._util.cache_dir import cache_dir
from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.libraries.installed_fetch import HeaderWheel


def known_wheels() -> list[HeaderWheel]:
    return [wheel for library in libraries.find_all() if library.gpu for wheel in library.gpu.header_wheels]


def select_wheel(name: str, version: str) -> HeaderWheel:
    """Returns the wheel that holds that version of a known library, or raises `InputError`."""
    wheels = [wheel for wheel in known_wheels() if wheel.name == name]
    wanted = vendor_wheels.parse_version(name, version, example=f"{name}=={wheels[-1].version}")
    for wheel in wheels:
        if Version(wheel.version) == wanted:
            return wheel
    choices = " or ".join(f"{name}=={wheel.version}" for wheel in wheels)
    raise InputError(f"epsim knows no wheel that holds {wheels[0].title} {wanted}. Choose {choices}.")


def find(wheel: HeaderWheel) -> Path:
    """Returns the folder that holds `include`. If there is none, raises `UnavailableError` with the command to run."""
    variable = f"EPSIM_{wheel.name.upper()}_DIR"
    for folder in (*_named_folders(variable), *_installed_folders(wheel), _cache_folder(wheel)):
        if _read_version(folder) == wheel.version and (folder / "include" / wheel.header).is_file():
            return folder
    raise UnavailableError(
        f"The headers of {wheel.title} {wheel.version} were not found. Run `epsim fetch {wheel.name}=={wheel.version}`"
        f", or set {variable} to the folder of a package that holds them."
    )


def fetch(wheel: HeaderWheel) -> Path:
    """Downloads the wheel with pip, and extracts its headers into the cache. It installs nothing."""
    folder = _cache_folder(wheel)
    vendor_wheels.extract_from_wheel(
        wheel.requirement,
        package=wheel.packages[0],
        files=r"include/.+|__init__\.py",
        target=folder,
        pip_options=["--implementation=cp", f"--python-version={wheel.python_version}", f"--platform={wheel.platform}"],
    )
    return folder


def _named_folders(variable: str) -> Iterator[Path]:
    for folder in map(Path, filter(None, os.environ.get(variable, "").split(os.pathsep))):
        if not (_read_version(folder) and (folder / "include").is_dir()):
            raise InputError(
                f"{variable} names {folder}, but must name a package's folder, with include/ and an __init__.py that "
                "sets __version__."
            )
        yield folder.absolute()


def _installed_folders(wheel: HeaderWheel) -> Iterator[Path]:
    for package in wheel.packages:
        if spec := importlib.util.find_spec(package):
            yield from map(Path, spec.submodule_search_locations or ())


def _cache_folder(wheel: HeaderWheel) -> Path:
    return cache_dir() / "wheels" / f"{wheel.name}-{wheel.version}"


def _read_version(package: Path) -> str | None:
    init = package / "__init__.py"
    text = init.read_text(errors="replace") if init.is_file() else ""
    version = re.search(r"""^__version__ = ['"](\d+\.\d+\.\d+)""", text, re.MULTILINE)
    return version[1] if version else None
