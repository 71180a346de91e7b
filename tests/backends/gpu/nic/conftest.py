import shutil
import subprocess
from pathlib import Path

import pytest

from epsim._util import shipped_paths


@pytest.fixture(scope="session")
def compile_library(tmp_path_factory):
    """Returns a function that compiles a shared library with g++. A source without a folder is one of this folder."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    def run(sources, *flags):
        library = tmp_path_factory.mktemp("library") / "library.so"
        paths = [Path(__file__).parent / source for source in sources]
        options = ["-std=c++17", "-shared", "-fPIC", "-pthread", *flags, f"-I{shipped_paths.KERNELS}"]
        subprocess.run(["g++", *options, *paths, "-o", library], check=True)
        return library

    return run


@pytest.fixture(scope="session")
def nic_library(compile_library):
    """Compiles the software NIC with host memory in place of the GPU's."""
    # As one translation unit, it parses the standard headers only once.
    names = ["c_interface.cpp", "nic_thread.cpp", "queue_server.cpp"]
    return compile_library(["host_memory.cpp"], *(f"-includenic/{name}" for name in names))
