"""Reads one host from the matrix that `nvidia-smi topo -m` prints, alone or inside an environment dump."""

import re
from collections.abc import Iterator
from itertools import combinations

import networkx as nx

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import (
    MAX_DEVICES,
    ClusterInventory,
    GpuSlot,
    HostInventory,
    NicDistance,
    NicPort,
    NicSlot,
    PciePath,
)

PCIE_LEVELS = ("PIX", "PXB", "PHB", "NODE", "SYS")
"""The matrix's names for the PCIe distance between two devices, nearest first."""

# Matches "GPU0  GPU1  NIC0  CPU Affinity", also in a Markdown table or after a label such as "GPU Topology:".
HEADER_ROW = re.compile(
    r"^(?:[^\n]{0,40}?[:|>])?[ \t|]*(GPU\d+)(?:[ \t|]+(?:GPU\d+|NIC\d+|mlx\w+|CPU Affinity)\b.*)$", re.MULTILINE
)
# Matches the headings that follow the devices' columns, such as: CPU Affinity
_AFFINITY_HEADING = re.compile(r"CPU\s+Affinity|NUMA\s+Affinity|GPU\s+NUMA")
# Matches GPU0 or NIC0, even with no space before the next label, or another name such as mlx5_0.
_DEVICE_LABEL = re.compile(r"(?:GPU|NIC)\d+|[^\s|]+")
_GPU_LABEL = re.compile(r"GPU\d+")
# Matches one cell, such as NV18 or PIX. It needs no space before it, because pastes can join cells, as in SYSNODE.
_CELL = re.compile(r"\s*(NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|X)")
# Matches the start of a device's row: NIC3  SYS
_ROW_START = re.compile(r"\s*((?:GPU|NIC)\d+)\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS)\b")
# Matches: 0-31,64-95
_AFFINITY = re.compile(r"N/A|\d{1,5}(?:[-,]\d{1,5})*")
# Matches "NIC0: mlx5_0", and a remark after it.
_LEGEND_ENTRY = re.compile(r"^[ \t>]*(?P<label>NIC\d+): +(?P<name>[\w.-]+)(?:[ \t].*)?$", re.MULTILINE)
# Matches a line of an environment dump: GPU 0,1,2,3: NVIDIA H800
_GPU_NAME = re.compile(r"^[ \t]*GPU \d[\d,]*: +(\S[^\n(]*)", re.MULTILINE)
# Matches: Compute Capability: 9.0
_COMPUTE_CAPABILITY = re.compile(r"Compute Capability: (\d{1,2})\.(\d)")

_Matrix = dict[str, dict[str, str]]
"""The cells, by the label of their row and then of their column."""


def read_topo_matrix(text: str) -> ClusterInventory:
    """Returns the host that the matrix describes. Raises `InputError` if it is cut short or contradicts itself."""
    lines = text.split("\n")
    header_index, *other_headers = (text.count("\n", 0, header.start(1)) for header in HEADER_ROW.finditer(text))
    labels = _parse_header(lines, header_index)
    matrix, row_ends = _parse_rows(lines, header_index, labels)
    for other in other_headers:
        if _parse_header(lines, other) != labels or _parse_rows(lines, other, labels)[0] != matrix:
            raise InputError(
                f"line {other + 1}: a second matrix differs from the one at line {header_index + 1}; keep only one"
            )
    gpus = [label for label in labels if _GPU_LABEL.fullmatch(label)]
    nics = [label for label in labels if label not in gpus]
    nic_names, notes = _parse_legend(text, nics)
    affinities = {gpu: _parse_affinity(row_ends[gpu], "CPU Affinity" in lines[header_index]) for gpu in gpus}
    places = _infer_pcie_paths(matrix, {gpu: numa for gpu, (_, numa) in affinities.items()})
    nvlinks = {(a, b): int(matrix[a][b][2:]) for a, b in combinations(gpus, 2) if matrix[a][b].startswith("NV")}
    gpu_names, capability = {name.strip() for name in _GPU_NAME.findall(text)}, _COMPUTE_CAPABILITY.search(text)
    host = HostInventory(
        gpus=tuple(
            GpuSlot(
                label=gpu,
                place=places[gpu],
                cpus=affinities[gpu][0],
                numa=affinities[gpu][1],
                nics=tuple(NicDistance(PCIE_LEVELS.index(matrix[gpu][nic]), matrix[gpu][nic]) for nic in nics),
            )
            for gpu in gpus
        ),
        nics=tuple(
            NicSlot(label=nic_names.get(nic, nic), place=places[nic], ports=(NicPort(device=nic_names.get(nic, nic)),))
            for nic in nics
        ),
        nvlink_islands=tuple(tuple(map(gpus.index, group)) for group in _connected_groups(gpus, list(nvlinks))),
        nvlinks=min(nvlinks.values(), default=0),
        gpu_name=min(gpu_names) if len(gpu_names) == 1 else None,
        sm_version=int("".join(capability.groups())) if capability else None,
    )
    if len(row_ends) < len(labels):
        notes.append("the matrix has no rows for the NICs, so their places are taken from the GPUs' rows")
    if len(gpu_names) > 1:
        notes.append(f"the environment dump names several GPU models: {', '.join(sorted(gpu_names))}")
    if len(set(nvlinks.values())) > 1:
        notes.append("pairs of GPUs differ in their number of NVLinks, and epsim uses the smallest number")
    if len(gpus) > 1 and not nvlinks:
        notes.append("no two GPUs have NVLink; `topo -mp` hides it, so use `topo -m`")
    return ClusterInventory(formats=("nvidia-smi topo -m",), host=host, notes=tuple(notes))


def _parse_legend(text: str, nics: list[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the NICs' names by label, and any note. A bad legend is ignored, because the matrix works without it."""
    entries = list(_LEGEND_ENTRY.finditer(text))
    names = {entry["label"]: entry["name"] for entry in entries if entry["label"] in nics}
    if names and len(set(names.values())) < len(nics):
        line_number = text.count("\n", 0, entries[-1].start()) + 1
        return {}, [f"line {line_number}: the NIC legend is cut short or repeats a name, so it is ignored"]
    return names, []


def _parse_header(lines: list[str], header_index: int) -> list[str]:
    """Returns the labels of the devices' columns."""
    header = lines[header_index]
    first_gpu = next(_GPU_LABEL.finditer(header))
    labels = _DEVICE_LABEL.findall(_AFFINITY_HEADING.split(header[first_gpu.start() :])[0])
    if len(set(labels)) < len(labels):
        raise InputError(f"line {header_index + 1}: the column {max(labels, key=labels.count)} appears twice")
    num_gpus = sum(label.startswith("GPU") for label in labels)
    if max(num_gpus, len(labels) - num_gpus) > MAX_DEVICES:
        raise InputError(f"line {header_index + 1}: the limit is {MAX_DEVICES} GPUs and {MAX_DEVICES} NICs per host")
    return labels


def _parse_rows(lines: list[str], header_index: int, labels: list[str]) -> tuple[_Matrix, dict[str, str]]:
    """Returns the matrix below the header, and the rest of each row, which holds a GPU's affinities."""
    matrix: _Matrix = {}
    row_ends: dict[str, str] = {}
    rows, line_number = _non_blank_lines(lines, header_index + 1), header_index + 1
    for label in labels:
        line_number, row = next(rows, (line_number, ""))
        if _ends_after_gpu_rows(matrix, labels, row):
            return matrix | _infer_nic_rows(matrix, labels), row_ends
        # The lookahead stops the label GPU1 from matching the row of GPU10.
        if not (row_label := re.match(rf"[\s>]*{re.escape(label)}(?![\da-z_])", row)):
            raise InputError(
                f"line {line_number}: the row of {label} should come next; the matrix is cut short or edited"
            )
        cells, end = [], row_label.end()
        while cell := _CELL.match(row, end):
            cells.append("SYS" if cell[1] == "SOC" else cell[1])  # Old drivers print SOC for SYS.
            end = cell.end()
        if len(cells) != len(labels):
            raise InputError(
                f"line {line_number}: {label} has {len(cells)} cells before {row[end:].strip()[:20] or 'the end'!r}, "
                f"but the header has {len(labels)} devices"
            )
        matrix[label], row_ends[label] = dict(zip(labels, cells, strict=True)), row[end:]
        _check_row(matrix, label, line_number)
    line_number, row = next(rows, (0, ""))
    if extra_row := _ROW_START.match(row):
        raise InputError(f"line {line_number}: {extra_row[1]} has a row but no column")
    return matrix, row_ends


def _ends_after_gpu_rows(matrix: _Matrix, labels: list[str], next_row: str) -> bool:
    """People often leave the NICs' rows out, since the GPUs' rows have the same cells."""
    is_row = any(word in labels for word in next_row.split()[:1]) or _ROW_START.match(next_row)
    return list(matrix) == [label for label in labels if _GPU_LABEL.fullmatch(label)] and not is_row


def _infer_nic_rows(gpu_rows: _Matrix, labels: list[str]) -> _Matrix:
    """Two NICs are given SYS, so they share a socket or a switch only if a GPU is near to both."""
    return {
        nic: {other: gpu_rows[other][nic] if other in gpu_rows else "X" if other == nic else "SYS" for other in labels}
        for nic in labels
        if nic not in gpu_rows
    }


def _non_blank_lines(lines: list[str], start: int) -> Iterator[tuple[int, str]]:
    """Yields (line number, line) from the index `start` on, without the borders of a Markdown table."""
    for index in range(start, len(lines)):
        if lines[index].strip(" \t|:->"):
            yield index + 1, lines[index].replace("|", " ")


def _check_row(matrix: _Matrix, label: str, line_number: int) -> None:
    """Checks that X is on the diagonal, that only GPUs have NVLink, and that the rows so far are symmetric."""
    for other, cell in matrix[label].items():
        if (cell == "X") != (other == label):
            raise InputError(
                f"line {line_number}: {label} has {cell} under {other}, but X must be on the diagonal and nowhere else"
            )
        if cell.startswith("NV") and not (label.startswith("GPU") and other.startswith("GPU")):
            raise InputError(f"line {line_number}: {label} has {cell} under {other}, but only GPUs have NVLink")
        if other in matrix and matrix[other][label] != cell:
            raise InputError(
                f"line {line_number}: {label} to {other} is {cell}, but {other} to {label} is {matrix[other][label]}"
            )


def _parse_affinity(row_end: str, has_cpu_column: bool) -> tuple[str | None, int | None]:
    """Returns a GPU's CPU affinity and its first NUMA node, from the text after the row's cells."""
    values = [value if _AFFINITY.fullmatch(value) else "N/A" for value in row_end.split()]
    # An empty CPU Affinity cell shows only as an extra tab, or as a row that ends in one number and N/A.
    leading_space = row_end.removesuffix(row_end.lstrip())
    lacks_cpus = leading_space.count("\t") > 1 or (len(values) == 2 and values[0].isdecimal() and values[1] == "N/A")
    if lacks_cpus and has_cpu_column and len(values) < 3:
        values.insert(0, "N/A")
    cpus, numa, *_ = [*values, "N/A", "N/A"]
    return None if cpus == "N/A" else cpus, None if numa == "N/A" else int(re.split("[-,]", numa)[0])


def _connected_groups(labels: list[str], pairs: list[tuple[str, str]]) -> list[list[str]]:
    """Returns the connected components of the graph whose edges are `pairs`, each in the order of `labels`."""
    graph = nx.Graph()
    graph.add_nodes_from(labels)
    graph.add_edges_from(pairs)
    return [sorted(group, key=labels.index) for group in nx.connected_components(graph)]


def _infer_pcie_paths(matrix: _Matrix, numa_by_gpu: dict[str, int | None]) -> dict[str, PciePath]:
    """Returns each device's position in the PCIe tree that the matrix implies."""

    def pairs_within(level: str) -> list[tuple[str, str]]:
        near_levels = PCIE_LEVELS[: PCIE_LEVELS.index(level) + 1]
        return [(a, b) for a, b in combinations(matrix, 2) if matrix[a][b] in near_levels]

    # An NVn cell hides the PCIe level between two GPUs, so a shared NUMA node is what puts them on one socket.
    same_numa_pairs = [
        (a, b)
        for a, b in combinations(numa_by_gpu, 2)
        if numa_by_gpu[a] is not None and numa_by_gpu[a] == numa_by_gpu[b] and matrix[a][b].startswith("NV")
    ]
    labels = list(matrix)
    paths: dict[str, PciePath] = {}
    for socket, group in enumerate(_connected_groups(labels, pairs_within("NODE") + same_numa_pairs)):
        paths |= dict.fromkeys(group, (f"socket{socket}",))
    switches: list[list[str]] = []
    # The PXB groups come first, because their switches are above those of the PIX groups.
    for group in _connected_groups(labels, pairs_within("PXB")) + _connected_groups(labels, pairs_within("PIX")):
        if len(group) > 1 and group not in switches:
            paths |= {label: (*paths[label], f"pcie{len(switches)}") for label in group}
            switches.append(group)
    return paths
