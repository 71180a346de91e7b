import ctypes

import pytest

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.nic.loaded_symbols import symbol_addresses

pytest.importorskip("elftools")


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "library.cpp"
    path.write_text('static int hidden asm("hidden") = 42; int* use() { return &hidden; }')
    return path


def test_a_local_symbol_is_found_once_the_library_is_loaded(compile_library, source):
    library = compile_library([source])
    with pytest.raises(UnavailableError, match="is not loaded"):
        symbol_addresses(library, ["hidden"])
    ctypes.CDLL(library)
    assert ctypes.c_int.from_address(*symbol_addresses(library, ["hidden"])).value == 42
    with pytest.raises(UnavailableError, match="does not define absent"):
        symbol_addresses(library, ["hidden", "absent"])


def test_a_stripped_library_is_refused(compile_library, source):
    with pytest.raises(UnavailableError, match="is stripped"):
        symbol_addresses(compile_library([source], "-s"), ["hidden"])


def test_a_file_that_is_no_library_is_refused(source):
    with pytest.raises(UnavailableError, match="cannot be read as a shared library"):
        symbol_addresses(source, ["hidden"])
