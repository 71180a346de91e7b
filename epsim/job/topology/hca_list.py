"""Reads the variables in which a user lists the NICs that NVSHMEM may use."""

import re
from collections.abc import Mapping


def passes_hca_list(nic_name: str, env: Mapping[str, str]) -> bool:
    """Returns whether NVSHMEM's list of NICs allows this one. A list that starts with `^` names those to leave out."""
    hca_list = env.get("NVSHMEM_HCA_LIST") or env.get("NVSHMEM_HCA_PE_MAPPING", "")
    names = re.findall(r"([^\s,:^]+)[^,]*", hca_list)
    return not names or (nic_name in names) != hca_list.startswith("^")
