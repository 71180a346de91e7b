"""Tests how the toolchain is found and its output is cached, with a fake compiler and fake wheels."""

from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from epsim._util import shipped_paths
from epsim._util.cache_dir import cache_dir
from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu.toolchain import compile_kernels, find_nvcc, vendor_wheels

NVCC = """
    import pathlib, sys
    if sys.argv[1] == "--version":
        print("Cuda compilation tools, release {major}.0, V{major}.0.{patch}")
    elif sys.argv[1] == "--list-gpu-code":
        print("sm_75 sm_80 sm_90")
    else:
        with open({log!r}, "a") as log:
            print(*sys.argv[1:], file=log)
        pathlib.Path(sys.argv[-1]).write_text("library")
        if "#error" in pathlib.Path(sys.argv[1]).read_text():
            sys.exit("kernel.cu(1): catastrophic error")
"""


def build(arch, **settings):
    return compile_kernels.build(arch, vendor_wheels.find("nvshmem", vendor_wheels.default_nvshmem()), **settings)


class FakeHost:
    def __init__(self, folder, script):
        self.folder, self.script, self.wheels = folder, script, {}
        self.log = folder / "nvcc.log"
        self.kernels = folder / "kernels"
        self.kernels.mkdir()
        (self.kernels / "kernel.cu").write_text("")
        (self.kernels / "shared.cuh").write_text("")

    def install_nvcc(self, major=13, patch=1):
        self.script("nvcc", NVCC.format(major=major, patch=patch, log=str(self.log)))

    def install_wheel(self, name, version, files=""):
        info = self.folder / f"{name}.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(files)
        self.wheels[name] = metadata.Distribution.at(info)

    def num_compiles(self):
        return len(self.log.read_text().splitlines())


@pytest.fixture
def host(tmp_path, script, monkeypatch):
    host = FakeHost(tmp_path, script)
    host.install_nvcc()
    host.install_wheel("nvidia-nvshmem-cu13", "3.4.5")
    monkeypatch.setattr(shipped_paths, "KERNELS", host.kernels)
    monkeypatch.setattr(vendor_wheels, "find_distribution", host.wheels.get)
    monkeypatch.setattr(find_nvcc, "_SYSTEM_NVCC", tmp_path / "absent")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    return host


def test_concurrent_builds_compile_once(host):
    with ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(build, ["sm_90"] * 4))
    assert [library.read_text() for library in libraries] == ["library"]
    assert host.num_compiles() == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda host: (host.kernels / "kernel.cu").write_text("// new"),
        lambda host: (host.kernels / "shared.cuh").write_text("// new"),
        lambda host: host.install_nvcc(patch=2),
        lambda host: host.install_wheel("nvidia-nvshmem-cu13", "3.8.0"),
    ],
    ids=["source", "header", "nvcc", "nvshmem"],
)
def test_a_changed_input_is_compiled_again(host, change):
    before = build("sm_90")
    change(host)
    assert build("sm_90") != before
    assert host.num_compiles() == 2


def test_a_moved_cache_is_not_compiled_again(host, monkeypatch):
    def build_against_cached_headers():
        flags = [f"-I{cache_dir() / 'wheels/include'}"]
        return compile_kernels.build_cached("any", "sm_90", False, 13, [host.kernels / "kernel.cu"], flags)

    build_against_cached_headers()
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(cache_dir().rename(host.folder / "moved")))
    assert build_against_cached_headers().exists()
    assert host.num_compiles() == 1


def test_each_architecture_has_its_own_library(host):
    assert build("sm_80") != build("sm_90")


def test_the_portable_build_uses_only_ampere_instructions(host):
    assert build("sm_90", portable=True) != build("sm_90")
    assert "arch=compute_80,code=sm_90" in host.log.read_text().splitlines()[0]


def test_the_build_without_nvshmem_needs_no_wheel(host):
    host.wheels.clear()
    assert compile_kernels.build("sm_80", None).exists()
    assert "nvshmem_" not in host.log.read_text().replace(str(host.folder), "")


def test_a_failed_compile_shows_the_error_and_caches_nothing(host):
    (host.kernels / "kernel.cu").write_text("#error")
    with pytest.raises(UnavailableError, match="catastrophic error"):
        build("sm_90")
    assert list(cache_dir().rglob("*.so")) == []


@pytest.mark.parametrize("arch", ["90", "sm_75", "sm_90 -o x", "../sm_90", "sm_99"])
def test_a_bad_architecture_is_bad_input(host, arch):
    with pytest.raises(InputError, match=f"arch is '{arch}'"):
        build(arch)


def test_a_missing_wheel_says_how_to_get_it(host):
    host.wheels.clear()
    with pytest.raises(UnavailableError, match="pip install nvidia-nvshmem-cu13"):
        build("sm_90")


def test_two_nvshmem_wheels_are_refused(host):
    host.install_wheel("nvidia-nvshmem-cu12", "3.4.5")
    with pytest.raises(UnavailableError, match="both installed"):
        build("sm_90")


def test_the_compiler_must_match_the_wheel(host):
    host.wheels.clear()
    host.install_wheel("nvidia-nvshmem-cu12", "3.4.5")
    with pytest.raises(UnavailableError, match=r"needs nvcc 12.* is 13\.0\.1.*conda-forge"):
        build("sm_90")
    host.install_nvcc(major=12)
    assert build("sm_90").exists()


def test_nvcc_is_found_in_its_wheel(host, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UnavailableError, match="pip install 'cuda-toolkit"):
        build("sm_90")
    host.install_wheel("nvidia-cuda-nvcc", "13.0.1", files="bin/nvcc,,\n")
    assert build("sm_90").exists()


def test_an_unwritable_cache_names_the_variable(host, monkeypatch):
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(host.kernels / "kernel.cu"))
    with pytest.raises(UnavailableError, match="EPSIM_CACHE_DIR"):
        build("sm_90")


def test_the_cache_follows_xdg_unless_overridden(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("EPSIM_CACHE_DIR", raising=False)
    assert cache_dir() == tmp_path / "epsim"
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path / "mine"))
    assert cache_dir() == tmp_path / "mine"
