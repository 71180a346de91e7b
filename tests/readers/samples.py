"""Listings written for these tests, in the forms that the tools print."""

from itertools import product


def matrix(cells, num_gpus, *, names=(), separator="\t", numa=lambda gpu: 0):
    """`cells` is square, with the GPUs first."""
    labels = [f"GPU{i}" if i < num_gpus else f"NIC{i - num_gpus}" for i in range(len(cells))]
    rows = [["", *labels, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]]
    for index, (label, row) in enumerate(zip(labels, cells, strict=True)):
        tail = ["0-31,64-95", str(numa(index)), "", "N/A"] if index < num_gpus else []
        rows.append([label, *(" X " if cell == "X" else cell for cell in row), *tail])
    legend = [
        "",
        "Legend:",
        "",
        "  X    = Self",
        "",
        "NIC Legend:",
        "",
        *(f"  NIC{i}: {n}" for i, n in enumerate(names)),
    ]
    return "\n".join([*map(separator.join, rows), *legend, ""])


def hgx(num_nics=8, *, nvlink="NV18", names=None):
    """Eight GPUs on two sockets, each on a PCIe switch of its own. The NICs are spread over those switches."""
    switches = [*range(8), *(nic * 8 // num_nics for nic in range(num_nics))]
    cells = [[""] * len(switches) for _ in switches]
    for (i, one), (j, other) in product(enumerate(switches), repeat=2):
        level = "PIX" if one == other else "NODE" if one // 4 == other // 4 else "SYS"
        cells[i][j] = "X" if i == j else nvlink if nvlink and max(i, j) < 8 else level
    return matrix(cells, 8, names=names or [f"mlx5_{i}" for i in range(num_nics)], numa=lambda gpu: gpu // 4)


def ibstat(ports):
    """Each port is a name, whether it is up, a rate and a link layer."""
    return "".join(
        f"CA '{name}'\n\tCA type: MT4129\n\tNumber of ports: 1\n\tPort 1:\n\t\tState: {'Active' if up else 'Down'}\n"
        f"\t\tPhysical state: LinkUp\n\t\tRate: {gbit}\n\t\tBase lid: 4\n\t\tLink layer: {layer}\n"
        for name, up, gbit, layer in ports
    )


def ibstatus(ports):
    return "".join(
        f"Infiniband device '{name}' port 1 status:\n\tstate:\t\t {'4: ACTIVE' if up else '1: DOWN'}\n"
        f"\tphys state:\t 5: LinkUp\n\trate:\t\t {gbit} Gb/sec (4X NDR)\n\tlink_layer:\t {layer}\n\n"
        for name, up, gbit, layer in ports
    )


def ibv_devinfo(ports):
    return "".join(
        f"hca_id:\t{name}\n\ttransport:\t\tInfiniBand (0)\n\tphys_port_cnt:\t\t1\n\t\tport:\t1\n"
        f"\t\t\tstate:\t\t{'PORT_ACTIVE (4)' if up else 'PORT_DOWN (1)'}\n\t\t\tlink_layer:\t{layer}\n"
        f"\t\t\tactive_width:\t4X (2)\n\t\t\tactive_speed:\t{gbit / 4} Gbps (128)\n\n"
        for name, up, gbit, layer in ports
    )


def nccl_xml(switches, *, nvlinks=18):
    """Each switch is its numbers of GPUs and of NICs. They alternate between two CPUs."""
    cpus, gpu, nic = [[], []], 0, 0
    for index, (num_gpus, num_nics) in enumerate(switches):
        lines = cpus[index % 2]
        lines.append(f'<pci busid="ffff:{index:02x}:00.0" class="0x060400">')
        for dev in range(gpu, gpu := gpu + num_gpus):
            link = f'<nvlink target="0000:ff:00.0" count="{nvlinks}" tclass="0x068000"/>' * bool(nvlinks)
            pci = f'busid="0001:{dev:02x}:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16"'
            lines.append(f'<pci {pci}><gpu dev="{dev}" sm="90">{link}</gpu></pci>')
        for dev in range(nic, nic := nic + num_nics):
            net = f'<net name="mlx5_{dev}" speed="200000" port="1" gdr="1"/>'
            lines.append(f'<pci busid="0002:{dev:02x}:00.0" class="0x020700"><nic>{net}</nic></pci>')
        lines.append("</pci>")
    body = [line for numa, lines in enumerate(cpus) for line in (f'<cpu numaid="{numa}">', *lines, "</cpu>")]
    return "\n".join(['<system version="1">', *body, "</system>", ""])


def ibnetdiscover(*, leaves, hosts, uplinks):
    """Each host has an adapter on every leaf, and each leaf has `uplinks` cables to one spine."""
    cables = [(f"S-leaf{leaf}", f"H-{host}-{leaf}") for leaf in range(leaves) for host in range(hosts)]
    cables += [(f"S-leaf{leaf}", "S-spine") for leaf in range(leaves) for _ in range(uplinks)]
    ports = {}
    for one, other in cables:
        near, far = ports.setdefault(one, []), ports.setdefault(other, [])
        near.append(f'[{len(near) + 1}]\t"{other}"[{len(far) + 1}]\t\t# lid 1 4xHDR')
        far.append(f'[{len(far) + 1}]\t"{one}"[{len(near)}]\t\t# lid 2 4xHDR')

    def heading(name):
        kind, *numbers = name.split("-")
        return f'Switch\t64 "{name}"\t# "sw"' if kind == "S" else 'Ca\t1 "{}"\t# "gpu{} HCA-{}"'.format(name, *numbers)

    return "\n\n".join("\n".join([heading(name), *lines]) for name, lines in ports.items()) + "\n"
