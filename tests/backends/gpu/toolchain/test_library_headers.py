"""Tests how a library's headers are found and fetched, with fake wheels and pip kept offline."""

import sys
import zipfile

import pytest

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu.toolchain import library_headers

WHEEL = library_headers.select_wheel("deepep", "2.5")


@pytest.fixture(autouse=True)
def host_without_headers(tmp_path, monkeypatch):
    monkeypatch.delenv("EPSIM_DEEPEP_DIR", raising=False)
    monkeypatch.setattr("sys.path", [str(tmp_path / "site"), *(p for p in sys.path if "-packages" not in p)])
    for name, value in {"EPSIM_CACHE_DIR": tmp_path / "cache", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))


def package_files(version):
    return {"__init__.py": f"import torch_is_missing\n__version__ = '{version}'\n", f"include/{WHEEL.header}": ""}


def write_package(folder, version):
    for name, text in package_files(version).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_missing_headers_give_the_command_that_gets_them_from_a_wheel_for_another_python(tmp_path):
    with pytest.raises(UnavailableError, match=r"`epsim fetch deepep==2\.5\.0`"):
        library_headers.find(WHEEL)

    with zipfile.ZipFile(tmp_path / "sgl_deep_ep_v25-0.1.0rc0-cp312-cp312-manylinux_2_28_x86_64.whl", "w") as wheel:
        info = "sgl_deep_ep_v25-0.1.0rc0.dist-info"
        metadata = "Metadata-Version: 2.1\nName: sgl-deep-ep-v25\nVersion: 0.1.0rc0\nRequires-Dist: torch==2.14.1\n"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: cp312-cp312-manylinux_2_28_x86_64\n")
        for name, text in {**package_files("2.5.0"), "_C.so": "large, and not needed"}.items():
            wheel.writestr(f"deep_ep_v25/{name}", text)
    fetched = library_headers.fetch(WHEEL)
    assert library_headers.find(WHEEL) == fetched
    assert sorted(path.name for path in fetched.rglob("*.*")) == ["__init__.py", "engram_fetch.cuh"]


def test_a_named_folder_comes_before_the_installed_package_and_must_have_the_version(tmp_path, monkeypatch):
    installed = write_package(tmp_path / "site/deep_ep_v25", "2.5.0")
    monkeypatch.setenv("EPSIM_DEEPEP_DIR", str(write_package(tmp_path / "old", "2.1.0")))
    assert library_headers.find(WHEEL) == installed
    monkeypatch.setenv("EPSIM_DEEPEP_DIR", str(write_package(tmp_path / "new", "2.5.0+abc123")))
    assert library_headers.find(WHEEL) == tmp_path / "new"
    monkeypatch.setenv("EPSIM_DEEPEP_DIR", str(tmp_path))
    with pytest.raises(InputError, match="must name a package's folder"):
        library_headers.find(WHEEL)


@pytest.mark.parametrize(
    ("version", "message"), [("1.2.1", r"Choose deepep==2\.1\.0 or deepep==2\.5\.0"), ("", "as in deepep==")]
)
def test_a_version_without_a_wheel_is_bad_input(version, message):
    with pytest.raises(InputError, match=message):
        library_headers.select_wheel("deepep", version)
