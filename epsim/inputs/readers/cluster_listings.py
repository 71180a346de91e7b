"""Finds the cluster listings in a text, such as `nvidia-smi topo -m` and `ibstat` output, and reads them all."""

import re
from collections.abc import Iterable

from epsim._util.errors import InputError
from epsim.inputs.readers import ibnetdiscover, ibstat, nccl_xml, nvidia_smi_topo, slurm_topology
from epsim.inputs.readers.cluster_inventory import ClusterInventory

# Each reader runs if the text has a match for the pattern beside it.
_READERS = (
    (nvidia_smi_topo.HEADER_ROW, nvidia_smi_topo.read_topo_matrix),
    (nccl_xml.SYSTEM_TAG, nccl_xml.read_nccl_xml),
    (ibstat.DEVICE_HEADING, ibstat.read_port_listing),
    (ibnetdiscover.DEVICE_HEADING, ibnetdiscover.read_ibnetdiscover),
    (slurm_topology.DEFINITION_START, slurm_topology.read_slurm_topology),
)
_HEADING_STARTS = ("CA '", "Infiniband device '", "hca_id:", "SwitchName", "BlockName")
_HEADING_PREFIXES = [start[:end] for start in _HEADING_STARTS for end in range(1, len(start) + 1)]
# Matches: Infiniband dev
_TRUNCATED_HEADING = re.compile("|".join([*_HEADING_PREFIXES, r"(?:CA|Infiniband device) '.*"]))


def read_listings(text: str) -> ClusterInventory | None:
    """Returns the merged inventory of all listings in `text`, or None if it has none.

    Raises `InputError` if a listing is cut short or contradicts itself.
    """
    inventories = [read(text) for pattern, read in _READERS if pattern.search(text)]
    if not inventories:
        return None
    # A reader skips a line that it does not recognise, so it would miss a cut inside a heading.
    *earlier_lines, last_line = text.rstrip().split("\n")
    if _TRUNCATED_HEADING.fullmatch(last_line.strip()):
        raise InputError(f"line {len(earlier_lines) + 1}: the listing is cut short at {last_line.strip()!r:.60}")
    return merge_inventories(inventories)


def merge_inventories(inventories: Iterable[ClusterInventory]) -> ClusterInventory:
    """Joins a host, its ports and the fabric. Raises `InputError` if two inventories describe the same part."""
    merged = ClusterInventory()
    for inventory in inventories:
        for part in ("host", "ports", "fabric"):
            if getattr(merged, part) and getattr(inventory, part):
                raise InputError(
                    f"two listings describe the {part}, and the second is from {inventory.formats[0]}; keep only one"
                )
        merged = ClusterInventory(
            formats=merged.formats + inventory.formats,
            host=merged.host or inventory.host,
            ports=merged.ports or inventory.ports,
            fabric=merged.fabric or inventory.fabric,
            notes=merged.notes + inventory.notes,
        )
    return merged
