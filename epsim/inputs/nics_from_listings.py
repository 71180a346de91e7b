"""Chooses the ports that carry a host's traffic between GPUs, and gives the keys of a topology file for them.

Each assumption is added to `assumed`, as a line that starts with the topology key that overrides it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from epsim.inputs.readers.cluster_inventory import HostInventory, NicDistance, NicPort, NicSlot
from epsim.inputs.readers.nic_kinds import CONNECTX, EFA, NicKind, identify_nic, likely_kind, link_layer
from epsim.job.topology.cluster_layout import STAND_IN_NETWORK

_USUAL_GBIT_BY_GPU = {"a100": 200.0, "a800": 200.0, "l20": 200.0, "l40s": 200.0, "b300": 800.0, "gb300": 800.0}
_DEFAULT_GBIT = 400.0
# These are the rates of AWS's p4d, p5, p5en and p6 instances. A host with 32 NICs, such as p5e, has the oldest.
_EFA_GBIT_BY_GPU = {"h200": 200.0, "b200": 400.0, "b300": 400.0, "gb200": 400.0, "gb300": 400.0}
_OLDEST_EFA_GBIT, _MOST_EFA_NICS = 100.0, 32
_LEVELS_UNDER_ONE_SWITCH = ("PIX", "PXB", "switch")

_HostPorts = list[tuple[int, NicPort]]
"""Pairs of a NIC's index in its host and one of its ports."""


def select_scale_out_ports(ports: Sequence[NicPort], *, any_rate: bool = False) -> list[NicPort]:
    """Returns the RDMA ports that are up and have the kind, link layer and rate with the most total bandwidth.

    The other ports are taken to serve storage or management. With `any_rate`, their rates may differ.
    """

    def port_type(port: NicPort) -> tuple[object, ...]:
        return (likely_kind(port) or CONNECTX).title, link_layer(port), None if any_rate else port.gbit

    up = [port for port in ports if port.is_rdma and port.active is not False]
    total_gbit = Counter[tuple[object, ...]]()
    for port in up:
        total_gbit[port_type(port)] += round(port.gbit or 1)
    selected = [port for port in up if port_type(port) == total_gbit.most_common(1)[0][0]]
    # Padding the numbers sorts mlx5_2 before mlx5_10.
    return sorted(selected, key=lambda port: re.sub(r"\d+", lambda number: number[0].zfill(4), port.device))


def select_nics(host: HostInventory, listed_ports: tuple[NicPort, ...] | None, assumed: list[str]) -> list[NicSlot]:
    """Returns a one-port NIC for each port that a GPU uses, in the GPUs' order, which is the order of the rails.

    `listed_ports` come from a tool such as `ibstat`, and replace the host's own ports of the same name.
    """
    # Active ports sort last, so that a device with several ports is represented by an active one.
    listed_by_name = {port.device: port for port in sorted(listed_ports or (), key=lambda port: bool(port.active))}
    ports = [
        (nic, _with_vendor(listed_by_name.get(port.device, port), port))
        for nic, slot in enumerate(host.nics)
        for port in slot.ports
    ]
    unlisted = [port.device or host.nics[nic].label for nic, port in ports if port.device not in listed_by_name]
    if listed_ports and unlisted:
        assumed.append(f"host: {', '.join(unlisted)} up, since the list of adapters does not have them")
    usable = select_scale_out_ports([port for _, port in ports if port.link_layer], any_rate=True)
    usable += select_scale_out_ports([port for _, port in ports if not port.link_layer], any_rate=True)
    candidates = [(nic, port) for nic, port in ports if port in usable]
    if others := {kind.title for _, port in ports if port.is_rdma and (kind := likely_kind(port))} - {
        (likely_kind(port) or CONNECTX).title for port in usable
    }:
        assumed.append(f"host: the ports of {' and '.join(sorted(others))} carry no traffic between GPUs")
    used = _assign_ports_to_gpus(host, candidates)
    if len(used) < len(candidates):
        assumed.append(f"nics_per_node: {len(used)} of {len(candidates)} ports, since each GPU uses only its nearest")
    if any(port.active is None for _, port in used) and not listed_ports:
        assumed.append("host: the NICs are up, which only ibstat, ibstatus or ibv_devinfo can tell")
    return [replace(host.nics[nic], ports=(port,)) for nic, port in used]


def _with_vendor(listed: NicPort, own: NicPort) -> NicPort:
    """NCCL's XML gives a vendor, which `ibstatus` does not."""
    return replace(listed, vendor_id=listed.vendor_id or own.vendor_id)


def _assign_ports_to_gpus(host: HostInventory, ports: _HostPorts) -> _HostPorts:
    """Gives each GPU one port, and then more for as long as every GPU can have another that is as near and as fast."""
    if not ports:
        return []

    def qualities(indices: list[int]) -> list[tuple[NicDistance, float | None]]:
        return [(gpu.nics[ports[i][0]], ports[i][1].gbit) for gpu, i in zip(host.gpus, indices, strict=True)]

    rounds = [_choose_ports(host, ports, list(range(len(ports))))]
    # A further port of unknown rate, or one that is far from the GPU, is more likely to serve storage. EFA never does.
    may_have_more = likely_kind(ports[rounds[0][0]][1]) is EFA or all(
        gbit and distance.level in _LEVELS_UNDER_ONE_SWITCH for distance, gbit in qualities(rounds[0])
    )
    while may_have_more and (free := sorted(set(range(len(ports))).difference(*rounds))):
        more = _choose_ports(host, ports, free)
        if may_have_more := len(set(more)) == len(more) and qualities(more) == qualities(rounds[0]):
            rounds.append(more)
    return [ports[index] for index in dict.fromkeys(index for of_gpu in zip(*rounds, strict=True) for index in of_gpu)]


def _choose_ports(host: HostInventory, ports: _HostPorts, free: list[int]) -> list[int]:
    """Returns the index of each GPU's port among those that are `free`: the nearest, fastest and least used."""
    distances = [{index: slot.nics[ports[index][0]] for index in free} for slot in host.gpus]
    chosen, num_users = [0] * len(host.gpus), Counter[int]()
    # The GPUs that are nearest to a NIC choose first, so that a distant GPU does not take their port.
    for gpu in sorted(range(len(host.gpus)), key=lambda gpu: min(distances[gpu].values())):
        chosen[gpu] = min((distances[gpu][i], -(ports[i][1].gbit or 0), num_users[i], i) for i in free)[-1]
        num_users[chosen[gpu]] += 1
    return chosen


def nic_keys(ports: list[NicPort], gpu: str, assumed: list[str]) -> dict[str, Any]:
    """Returns the number, rate, network and names of the ports in use. `gpu` suggests a rate that is not listed."""
    if not ports:
        return {"nics_per_node": 0}
    names, kind = [port.device for port in ports], next(filter(None, map(likely_kind, ports)), None)
    listed_gbit = max((port.gbit for port in ports if port.gbit), default=None)
    gbit = listed_gbit or _usual_gbit(kind, gpu, len(ports))
    if not listed_gbit:
        assumed.append(f"nic_gbit: {gbit:g}, since no listing gives the rate")
    keys = {"nics_per_node": len(ports), "nic_gbit": gbit} | _network_keys(ports, kind, assumed)
    if kind is EFA:
        # NCCL lists the four NICs of a p5's GPU as one of 400 Gb/s.
        is_oldest = gbit <= _OLDEST_EFA_GBIT or gpu.startswith(("a100", "h100"))
        keys["nic"] = "efa-v2" if is_oldest else "efa-v3" if gbit <= _EFA_GBIT_BY_GPU["h200"] else "efa-v4"
    if bond := next((name for name in names if "bond" in name), None):
        assumed.append(
            f"ports_per_nic: 1, but {bond} is named like a bond, for which the tools may show one member's rate; "
            f"if it has two, set ports_per_nic to 2 and nic_gbit to {2 * gbit:g} (`ethtool` on the bond shows the sum)"
        )
    # NIC0 is a column label of `nvidia-smi topo -m`, not a device name.
    return keys | ({"nic_names": names} if all(names) and not names[0].startswith("NIC") else {})


def _usual_gbit(kind: NicKind | None, gpu: str, num_nics: int) -> float:
    if kind is not EFA:
        return _USUAL_GBIT_BY_GPU.get(gpu, _DEFAULT_GBIT)
    return _EFA_GBIT_BY_GPU.get(gpu, _OLDEST_EFA_GBIT) if num_nics < _MOST_EFA_NICS else _OLDEST_EFA_GBIT


def _network_keys(ports: list[NicPort], kind: NicKind | None, assumed: list[str]) -> dict[str, Any]:
    name, layer = ports[0].device or "the NIC", next((port.link_layer for port in ports if port.link_layer), None)
    is_ethernet = layer == "Ethernet" if layer else any(re.search("roce|bond", port.device) for port in ports)
    keys = {"network": "roce" if is_ethernet else "infiniband", **(kind.keys if kind else {})}
    if kind and kind.not_modelled:
        assumed.append(
            f"network: {keys['network']}, {STAND_IN_NETWORK} {kind.title}, since epsim does not model "
            f"{kind.not_modelled}; the real times may differ widely"
        )
    elif kind is EFA and not any(map(identify_nic, ports)):
        assumed.append(
            f"network: efa, since {name} is neither InfiniBand nor RoCE, and such a NIC is usually AWS EFA; "
            "`ibv_devinfo` shows EFA's vendor id, 0x1d0f"
        )
    elif not layer and not (kind and "network" in kind.keys):
        assumed.append(f"network: {keys['network']}, since no listing gives the link layer")
    if not kind and is_ethernet:
        assumed.append(
            f"mlx5_queues: true, as on ConnectX, though no listing gives the vendor of {name}; `ibv_devinfo` shows it"
        )
    return keys
