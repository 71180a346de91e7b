import sys
import textwrap
import time
from pathlib import Path

import pytest

from epsim._util.errors import UnavailableError
from epsim.backends.gpu import Machine, detect


@pytest.fixture
def machine():
    """Returns this host, or skips the test if it cannot run the kernels."""
    try:
        return detect()
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def h100():
    """Describes an H100. Nothing runs on it."""
    return Machine("H100", 1, (9, 0), 132, 80 * 2**30, nvlink=False, num_nics=0, nvshmem="3.4.5")


@pytest.fixture
def script(tmp_path):
    """Returns a function that writes an executable Python program into `tmp_path / "bin"`."""

    def write(name, body):
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!{sys.executable}\n{textwrap.dedent(body)}")
        path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def eventually():
    """Returns a function that waits until a condition holds."""

    def wait(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)

    return wait


@pytest.fixture
def descendants(tmp_path, monkeypatch):
    """Returns a function that lists the live processes that this test started, by a variable that they inherit."""
    if not Path("/proc/self/environ").exists():
        pytest.skip("needs /proc")
    monkeypatch.setenv("EPSIM_TEST_MARK", str(tmp_path))

    def is_marked(process):
        try:
            return f"EPSIM_TEST_MARK={tmp_path}\0".encode() in (process / "environ").read_bytes()
        except OSError:
            return False

    return lambda: [int(path.name) for path in Path("/proc").glob("[0-9]*") if is_marked(path)]
