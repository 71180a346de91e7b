"""Builds sample listings, configs and logs for tests, in the formats that the real tools print."""

from itertools import product

MODEL_CONFIG = '{"hidden_size": 4096, "num_experts": 128, "num_experts_per_tok": 8, "num_hidden_layers": 94}'
MEASUREMENTS = """\
library,mode,phase,gpu,ep,tokens,hidden,experts,topk,measured_us
deepep-v1,low_latency,dispatch,H100,8,128,7168,256,8,45
deepep-v1,low_latency,combine,H100,8,128,7168,256,8,70
"""
FAILURE_LOG = "DeepEP timeout for dispatch receive, rank 0, local_expert_idx 0, src_rank 1\n"


def matrix(cells, num_gpus, *, names=(), separator="\t", numa=lambda gpu: 0):
    """Returns `nvidia-smi topo -m` output. `cells` is square with the GPUs first, and `names` names the NICs."""
    labels = [f"GPU{i}" if i < num_gpus else f"NIC{i - num_gpus}" for i in range(len(cells))]
    rows = [["", *labels, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]]
    for index, (label, row) in enumerate(zip(labels, cells, strict=True)):
        affinities = ["0-31,64-95", str(numa(index)), "", "N/A"] if index < num_gpus else []
        rows.append([label, *(" X " if cell == "X" else cell for cell in row), *affinities])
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
    """Returns the matrix of eight GPUs on two sockets, with one PCIe switch per GPU and the NICs spread evenly."""
    switches = [*range(8), *(nic * 8 // num_nics for nic in range(num_nics))]
    cells = [[""] * len(switches) for _ in switches]
    for (i, one), (j, other) in product(enumerate(switches), repeat=2):
        level = "PIX" if one == other else "NODE" if one // 4 == other // 4 else "SYS"
        cells[i][j] = "X" if i == j else nvlink if nvlink and max(i, j) < 8 else level
    return matrix(cells, 8, names=names or [f"mlx5_{i}" for i in range(num_nics)], numa=lambda gpu: gpu // 4)


def ibstat(ports):
    """Returns `ibstat` output. Here and in the next two functions, a port is (name, is up, Gb/s, link layer)."""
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
    """Returns an NCCL topology dump. Each PCIe switch is (GPUs, NICs), and the switches alternate between two CPUs."""
    cpus, gpu, nic = [[], []], 0, 0
    for index, (num_gpus, num_nics) in enumerate(switches):
        lines = cpus[index % 2]
        lines.append(f'<pci busid="ffff:{index:02x}:00.0" class="0x060400">')
        for dev in range(gpu, gpu := gpu + num_gpus):
            link = f'<nvlink target="0000:ff:00.0" count="{nvlinks}" tclass="0x068000"/>' if nvlinks else ""
            pci = f'busid="0001:{dev:02x}:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16"'
            lines.append(f'<pci {pci}><gpu dev="{dev}" sm="90">{link}</gpu></pci>')
        for dev in range(nic, nic := nic + num_nics):
            net = f'<net name="mlx5_{dev}" speed="200000" port="1" gdr="1"/>'
            lines.append(f'<pci busid="0002:{dev:02x}:00.0" class="0x020700"><nic>{net}</nic></pci>')
        lines.append("</pci>")
    body = [line for numa, lines in enumerate(cpus) for line in (f'<cpu numaid="{numa}">', *lines, "</cpu>")]
    return "\n".join(['<system version="1">', *body, "</system>", ""])


def ibnetdiscover(*, leaves, hosts, uplinks):
    """Returns a fabric in which each host has an HCA on every leaf, and each leaf has `uplinks` cables to one spine."""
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


def low_latency_log(dispatch_us, combine_us, *, ep, tokens=128, hidden=7168, topk=8, joint_us=None):
    """Returns the output of DeepEP's `test_low_latency.py`. The bandwidths follow that benchmark's own formula."""
    selections = max(tokens * topk - 10, tokens * topk / 2)
    dispatch_kb, combine_kb = selections * (hidden * 33 / 32 + 16) / 1000, selections * 2 * hidden / 1000
    total_us = joint_us or dispatch_us + combine_us
    return "".join(
        f"[rank {rank}] Dispatch + combine bandwidth: {(dispatch_kb + combine_kb) / total_us:.2f} GB/s, "
        f"avg_t={total_us:.2f} us, min_t={total_us - 1:.2f} us, max_t={total_us + 1:.2f} us\n"
        f"[rank {rank}] Dispatch bandwidth: {dispatch_kb / dispatch_us:.2f} GB/s, avg_t={dispatch_us:.2f} us | "
        f"Combine bandwidth: {combine_kb / combine_us:.2f} GB/s, avg_t={combine_us:.2f} us\n"
        for rank in range(ep)
    )


def internode_log(dispatch, combine, *, tokens, sms=24):
    """Returns the output of DeepEP's `test_internode.py` on two nodes.

    `dispatch` and `combine` are each (notify time, kernel time) in us. On average a token goes to 1.99 nodes and
    6.52 ranks.
    """
    text = f"[config] num_tokens={tokens}, hidden=7168, num_topk_groups=2, num_topk=8\n"
    for name, token_bytes, (notify_us, kernel_us) in (("dispatch (FP8)", 7392, dispatch), ("combine", 14336, combine)):
        rdma, nvl = (tokens * copies * token_bytes / kernel_us / 1000 for copies in (1.99, 6.52))
        text += f"[tuning] Best {name}: SMs {sms}, NVL chunk 8, RDMA chunk 16: {notify_us:.0f} + {kernel_us:.0f} us, "
        text += f"{rdma:.2f} GB/s (RDMA), {nvl:.2f} GB/s (NVL)\n"
    return text


def nccl_tests_log(collective, ranks, times_us, *, layout="new", header=True, per_host=8, gpu="NVIDIA H100", wrong=0):
    """Returns the output of nccl-tests for `times_us`, which is by size. `layout` is "old" for before NCCL 2.13.

    The counts and the bandwidths follow `GetCollByteCount` and `GetBw` of each program.
    """
    blocks = 1 if collective in ("all_reduce", "sendrecv", "broadcast", "reduce") else ranks
    share = 2 * (ranks - 1) / ranks if collective == "all_reduce" else (blocks - 1) / blocks or 1
    has_root, reduces = collective in ("broadcast", "reduce", "gather"), "reduce" in collective
    labels = {"redop": "sum" if reduces or collective == "sendrecv" else "none", "root": "0" if has_root else "-1"}
    checks = [str(wrong), "N/A" if collective in ("alltoall", "sendrecv") else "0"]
    if layout == "old":
        labels = {"redop": "sum"} if reduces else {"redop": ""} if collective == "alltoall" else {}
        labels, checks = labels | ({"root": "0"} if has_root else {}), ["2e-07", "2e-07"]
    halves = f"  time  algbw  busbw  {'error' if layout == 'old' else '#wrong'}" * 2
    lines = [
        f"# nThread 1 nGpus 1 minBytes 8 maxBytes {max(times_us)} step: 2(factor) warmup iters: 5",
        "# Using devices",
    ]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {4000 + rank} on gpu{rank // per_host} device {rank % per_host:2} [0x1b] {gpu}"
        for rank in range(ranks)
    ]
    lines = [*(lines if header else ()), f"#  size  count  type  {'  '.join(labels)}{halves}"]
    for size, time_us in times_us.items():
        count, algbw = size // 4 // blocks, size / time_us / 1000
        figures = "".join(f"  {time_us:7.1f}  {algbw:6.2f}  {algbw * share:6.2f}  {check:>6}" for check in checks)
        lines.append(f"{4 * count * blocks:12}  {count:12}     float  {'  '.join(labels.values())}{figures}")
    return "\n".join([*lines, f"# Out of bounds values : {int(wrong > 0)} {'FAILED' if wrong else 'OK'}", ""])


def _add_colour_codes(text):
    return "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in text.splitlines())


WRAPPINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "nul": lambda text: f"{text}\0\n".encode(),
    "colour": lambda text: _add_colour_codes(text).encode(),
    "prompt": lambda text: f"(base) [me@node0 ~]$ cat saved\n{text}\nroot@node0:/work# ".encode(),
    "fence": lambda text: f"Here is mine:\n\n```text\n{text}\n```\n".encode(),
}
"""Functions that encode or surround a text as saving or pasting it can. None of them should change what is read."""

PORTS = [(f"mlx5_{nic}", True, 200, "Ethernet") for nic in range(8)]
SLURM_TREE = "SwitchName=a Nodes=n[01-04]\nSwitchName=b Nodes=n[05-08]\nSwitchName=top Switches=a,b\n"
LISTINGS = {
    "matrix": hgx(4),
    "xml": nccl_xml([(2, 1)] * 4),
    "ibstat": ibstat(PORTS),
    "ibstatus": ibstatus(PORTS),
    "ibv_devinfo": ibv_devinfo(PORTS),
    "ibnetdiscover": ibnetdiscover(leaves=4, hosts=4, uplinks=2),
    "slurm": SLURM_TREE,
}
"""One valid listing in each format."""
