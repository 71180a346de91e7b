"""Tests how a version of NCCL or NVSHMEM is found and fetched, with fake wheels and pip kept offline."""

import os
import zipfile

import pytest

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu.toolchain import vendor_wheels


@pytest.fixture(autouse=True)
def host_without_wheels(tmp_path, monkeypatch):
    monkeypatch.setattr(vendor_wheels, "find_distribution", lambda name: None)
    monkeypatch.delenv("EPSIM_NCCL_DIR", raising=False)
    for name, value in {"EPSIM_CACHE_DIR": tmp_path / "cache", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))


def nccl_header(minor):
    return f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {minor}\n#define NCCL_PATCH 3\n"


def test_a_missing_version_gives_the_command_that_gets_it(tmp_path):
    with pytest.raises(UnavailableError, match=r"`epsim fetch --cuda 12 nccl==2\.99\.3`"):
        vendor_wheels.find("nccl", "2.99.3", 12)

    with zipfile.ZipFile(tmp_path / "nvidia_nccl_cu12-2.99.3-py3-none-any.whl", "w") as wheel:
        info = "nvidia_nccl_cu12-2.99.3.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: nvidia-nccl-cu12\nVersion: 2.99.3\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr("nvidia/nccl/include/nccl.h", nccl_header(99))
        wheel.writestr("nvidia/nccl/lib/libnccl.so.2", "large, and not needed")
    fetched = vendor_wheels.fetch("nccl", "2.99.3", 12)
    assert vendor_wheels.find("nccl", "2.99.3", 12) == fetched
    assert [path.name for path in fetched.root.rglob("*.*")] == ["nccl.h"]
    with pytest.raises(UnavailableError, match=r"`epsim fetch nccl==2\.99\.3`"):
        vendor_wheels.find("nccl", "2.99.3")


def test_a_failed_download_leaves_nothing():
    with pytest.raises(UnavailableError, match=r"could not download nvidia-nvshmem-cu13==9\.9"):
        vendor_wheels.fetch("nvshmem", "9.9")
    with pytest.raises(UnavailableError, match="was not found"):
        vendor_wheels.find("nvshmem", "9.9")


def test_a_named_folder_is_used_for_the_version_in_its_header(tmp_path, monkeypatch):
    for minor in (31, 32):
        (tmp_path / f"{minor}/include").mkdir(parents=True)
        (tmp_path / f"{minor}/include/nccl.h").write_text(nccl_header(minor))
    monkeypatch.setenv("EPSIM_NCCL_DIR", f"{tmp_path / '31'}{os.pathsep}{tmp_path / '32'}")
    assert vendor_wheels.find("nccl", "2.32.3").root == tmp_path / "32"
    with pytest.raises(UnavailableError, match="was not found"):
        vendor_wheels.find("nccl", "2.30.7")
    monkeypatch.setenv("EPSIM_NCCL_DIR", str(tmp_path))
    with pytest.raises(InputError, match=r"has no nccl\.h"):
        vendor_wheels.find("nccl", "2.32.3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ncl", "2.32.3"), "Did you mean 'nccl'"),
        (("nccl", "../1"), "expected a version"),
        (("nccl", "2", 11), "12 or 13"),
    ],
)
def test_a_bad_request_is_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        vendor_wheels.fetch(*arguments)
