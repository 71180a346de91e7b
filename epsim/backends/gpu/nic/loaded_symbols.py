"""Finds the addresses of a loaded library's symbols, including the local ones that `dlsym` does not see."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from epsim._util.errors import UnavailableError

_RTLD_DI_LINKMAP = 2


def symbol_offsets(library: Path, names: Sequence[str]) -> list[int]:
    """Returns where each symbol lies, relative to the address at which the library is loaded."""
    try:
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile
        from elftools.elf.sections import SymbolTableSection
    except ImportError:
        raise UnavailableError(f"Reading the symbols of {library} needs `pip install pyelftools`.") from None

    try:
        with library.open("rb") as file:
            table = ELFFile(file).get_section_by_name(".symtab")
            if not isinstance(table, SymbolTableSection):
                raise UnavailableError(
                    f"{library} is stripped, and the software NIC needs its symbol table. Install a build that has one."
                )
            offsets = {
                symbol.name: symbol["st_value"] for symbol in table.iter_symbols() if symbol["st_shndx"] != "SHN_UNDEF"
            }
    except (OSError, ELFError) as error:
        raise UnavailableError(f"{library} cannot be read as a shared library: {error}") from None
    if missing := [name for name in names if name not in offsets]:
        raise UnavailableError(
            f"{library} does not define {' or '.join(missing)}. Install a build that uses NVSHMEM and is not stripped."
        )
    return [offsets[name] for name in names]


def symbol_addresses(library: Path, names: Sequence[str]) -> list[int]:
    """Returns the address of each symbol in this process, which must have loaded the library."""
    offsets = symbol_offsets(library, names)
    try:
        loaded = ctypes.CDLL(str(library.absolute()), mode=os.RTLD_NOLOAD)
    except OSError:
        raise UnavailableError(f"{library} is not loaded in this process. Import it first.") from None
    link_map = ctypes.POINTER(ctypes.c_size_t)()  # Its first member is the load address.
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(loaded._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return [link_map[0] + offset for offset in offsets]
