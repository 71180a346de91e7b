"""Reads which of this host's RDMA devices are bonds, and which rdma-core its verbs libraries come from."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from epsim.backends.gpu.host_inventory import list_folder, read_system_file

_LIBRARY_FOLDERS = ("usr/local/lib", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib")
_MODES_THAT_SHARE_LOAD = ("802.3ad", "balance-xor")


class Bond(NamedTuple):
    num_ports: int
    """The number of ports that carry traffic at once, which is 1 if the others only stand by."""
    gbit: float | None
    """The rate of those ports together."""


def read_bonds(root: Path) -> dict[str, Bond]:
    """Returns the bonds by the name of their RDMA device. A container with its own network sees none."""
    bonds, members_by_device = {}, {}
    for device in list_folder(root / "sys/class/infiniband") or ():
        for interface in list_folder(device / "device/net") or ():
            if not (members := read_system_file(interface / "master/bonding/slaves")):
                continue
            mode = read_system_file(interface / "master/bonding/mode") or ""
            mbit = read_system_file(interface / "master/speed") or ""
            num_ports = len(members.split()) if mode.startswith(_MODES_THAT_SHARE_LOAD) else 1
            bonds[device.name] = Bond(num_ports, int(mbit) / 1000 if mbit.isdecimal() else None)
            members_by_device[device.name] = members
    # If each member still has an RDMA device of its own, only their IP traffic is bonded.
    num_devices = Counter(members_by_device.values())
    return {name: bond for name, bond in bonds.items() if num_devices[members_by_device[name]] == 1}


def read_rdma_core_version(root: Path, library: str) -> str | None:
    """Returns the rdma-core release of the first `library` in `LD_LIBRARY_PATH` or in the system's folders.

    The release ends the name of the file that the library links to, as in libibverbs.so.1.14.60.0.
    """
    listed = [
        folder.lstrip("/") for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder.startswith("/")
    ]
    for folder in (*listed, *_LIBRARY_FOLDERS):
        if os.path.lexists(link := root / folder / f"{library}.so.1"):
            version = re.search(r"\.so\.1\.\d+\.(\d+\.\d+)$", os.path.realpath(link))
            return version[1] if version else None
    return None
