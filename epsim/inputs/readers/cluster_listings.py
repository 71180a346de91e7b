"""Tells which listings of a cluster a text holds, and reads them all."""

import re
from collections.abc import Iterable

from epsim._util.errors import InputError
from epsim.inputs.readers import ibnetdiscover, ibstat, nccl_xml, nvidia_smi_topo, slurm_topology
from epsim.inputs.readers.cluster_inventory import ClusterInventory

_READERS = (
    (nvidia_smi_topo.HEADER, nvidia_smi_topo.read_matrix),
    (nccl_xml.START, nccl_xml.read_nccl_xml),
    (ibstat.START, ibstat.read_adapters),
    (ibnetdiscover.START, ibnetdiscover.read_ibnetdiscover),
    (slurm_topology.START, slurm_topology.read_slurm_topology),
)
_HEADINGS = ("CA '", "Infiniband device '", "hca_id:", "SwitchName", "BlockName")
_CUT_HEADING = "|".join(
    [*(word[:end] for word in _HEADINGS for end in range(1, len(word) + 1)), r"(?:CA|Infiniband device) '.*"]
)


def read_listings(text: str) -> ClusterInventory | None:
    """None if the text holds none. Raises `InputError`."""
    surveys = [read(text) for start, read in _READERS if start.search(text)]
    if not surveys:
        return None
    *earlier, last = text.rstrip().split("\n")
    if re.fullmatch(_CUT_HEADING, last.strip()):
        raise InputError(f"line {len(earlier) + 1}: it is cut short, at {last.strip()!r:.60}")
    return combined(surveys)


def combined(surveys: Iterable[ClusterInventory]) -> ClusterInventory:
    """A host, its ports and the fabric may each come from a listing of their own."""
    whole = ClusterInventory()
    for inventory in surveys:
        for part in ("host", "ports", "fabric"):
            if getattr(whole, part) and getattr(inventory, part):
                raise InputError(f"two listings describe the {part}, the second by {inventory.formats[0]}; keep one")
        whole = ClusterInventory(
            formats=whole.formats + inventory.formats,
            host=whole.host or inventory.host,
            ports=whole.ports or inventory.ports,
            fabric=whole.fabric or inventory.fabric,
            notes=whole.notes + inventory.notes,
        )
    return whole
