"""Which of a node's NICs pass NVSHMEM's filters: `NVSHMEM_HCA_PREFIX`, and `NVSHMEM_HCA_LIST` or `HCA_PE_MAPPING`.

This follows the enumeration of devices in `ibgda.cpp` of NVSHMEM v3.4.5-0.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

DEFAULT_PREFIX = "mlx5"
_PLACEHOLDER_NAME = re.compile(r"mlx5_(99|\d{3,})")
"""Users list such a name in order to hide every NIC."""


class NicSelection(NamedTuple):
    indices: list[int]
    """The NICs that NVSHMEM may use."""
    doubt: str | None = None
    """Says which names match no NIC, and what was assumed about them."""


def nvshmem_accepts(nic_name: str, env: Mapping[str, str]) -> bool:
    """Returns whether a device passes the filters. Despite its name, the prefix may be anywhere in the device's."""
    _, listed, excludes = _read_list(env)
    return _prefix(env) in nic_name and (not listed or (nic_name in listed) != excludes)


def select_nics(known_names: Sequence[str], num_nics: int, env: Mapping[str, str]) -> NicSelection:
    """Applies the filters to a node's NICs. A NIC without a known name is taken to be `mlx5_i`.

    If no name is known and the filters have other names, they were written for a real host, and are taken to fit it.
    """
    names = [*known_names, *(f"mlx5_{index}" for index in range(len(known_names), num_nics))][:num_nics]
    variable, listed, excludes = _read_list(env)
    accepted = [index for index, name in enumerate(names) if nvshmem_accepts(name, env)]
    if not names:
        return NicSelection(accepted)
    prefix_fits = any(_prefix(env) in name for name in names)
    if unmatched := [name for name in listed if name not in names]:
        problem = f"{variable} has {', '.join(unmatched)}"
    elif not prefix_fits:
        problem = f"NVSHMEM_HCA_PREFIX is {_prefix(env)!r}" + ("" if "NVSHMEM_HCA_PREFIX" in env else " by default")
    else:
        return NicSelection(accepted)
    if known_names:
        return NicSelection(accepted, f"{problem}, which matches none of the NICs ({', '.join(names)})")
    real_names = [name for name in listed if nvshmem_accepts(name, env) and not _PLACEHOLDER_NAME.fullmatch(name)]
    count = num_nics if excludes or not listed else min(len(real_names), num_nics)
    assumption = f"NVSHMEM is taken to use {count} of the {num_nics} NICs per node"
    if listed and not excludes and not any(_prefix(env) in name for name in listed):
        assumption += f", since it skips a name without {_prefix(env)!r} (NVSHMEM_HCA_PREFIX)"
    evenly_spread = [index * num_nics // count for index in range(count)]
    return NicSelection(evenly_spread, f"{problem}, and the topology does not name its NICs. {assumption}")


def _prefix(env: Mapping[str, str]) -> str:
    return env.get("NVSHMEM_HCA_PREFIX", DEFAULT_PREFIX)


def _read_list(env: Mapping[str, str]) -> tuple[str, list[str], bool]:
    """Returns the variable that lists NICs, its distinct names, and whether they are the ones to leave out."""
    variable = "NVSHMEM_HCA_LIST" if env.get("NVSHMEM_HCA_LIST") else "NVSHMEM_HCA_PE_MAPPING"
    text = env.get(variable, "")
    names = list(dict.fromkeys(re.findall(r"([^\s,:^]+)[^,]*", text)))
    return variable, names, variable == "NVSHMEM_HCA_LIST" and text.startswith("^")
