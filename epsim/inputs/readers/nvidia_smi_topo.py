"""The matrix of `nvidia-smi topo -m`, alone or inside an environment dump."""

import re
from collections.abc import Iterator
from itertools import combinations

import networkx as nx

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import (
    MAX_DEVICES,
    ClusterInventory,
    GpuSlot,
    Host,
    NicSlot,
    Place,
    Port,
    Reach,
)

LEVELS = ("PIX", "PXB", "PHB", "NODE", "SYS")
HEADER = re.compile(
    r"^(?:[^\n]{0,40}?[:|>])?[ \t|]*(GPU\d+)(?:[ \t|]+(?:GPU\d+|NIC\d+|mlx\w+|CPU Affinity)\b.*)$", re.MULTILINE
)

_CELL = re.compile(r"\s*(NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|X)")
_AFFINITY = re.compile(r"N/A|\d{1,5}(?:[-,]\d{1,5})*")
_GPU_NAME = re.compile(r"^[ \t]*GPU \d[\d,]*: +(\S[^\n(]*)", re.MULTILINE)
_LEGEND_ENTRY = re.compile(r"^[ \t>]*(NIC\d+): +(\S+)[ \t]*$", re.MULTILINE)
_CAPABILITY = re.compile(r"Compute Capability: (\d{1,2})\.(\d)")

Cells = dict[str, dict[str, str]]


def read_matrix(text: str) -> ClusterInventory:
    """Raises `InputError` for a matrix that is cut or contradicts itself."""
    lines = text.split("\n")
    first, *others = (text.count("\n", 0, header.start(1)) for header in HEADER.finditer(text))
    labels = _labels(lines[first], first + 1)
    cells, tails = _rows(lines, first + 1, labels)
    for other in others:
        if _labels(lines[other], other + 1) != labels or _rows(lines, other + 1, labels)[0] != cells:
            raise InputError(f"line {other + 1}: a second matrix, unlike the one at line {first + 1}; keep one")
    gpus = [label for label in labels if re.fullmatch(r"GPU\d+", label)]
    nics = [label for label in labels if label not in gpus]
    names, notes = _legend(text, nics)
    affinities = {gpu: _affinity(tails[gpu], "CPU Affinity" in lines[first]) for gpu in gpus}
    places = _places(cells, {gpu: numa for gpu, (_, numa) in affinities.items()})
    nvlinks = {pair: int(cell[2:]) for pair in combinations(gpus, 2) if (cell := cells[pair[0]][pair[1]])[:2] == "NV"}
    gpu_names, capability = {name.strip() for name in _GPU_NAME.findall(text)}, _CAPABILITY.search(text)
    host = Host(
        gpus=tuple(
            GpuSlot(
                label=gpu,
                place=places[gpu],
                cpus=affinities[gpu][0],
                numa=affinities[gpu][1],
                nics=tuple(Reach(LEVELS.index(cells[gpu][nic]), cells[gpu][nic]) for nic in nics),
            )
            for gpu in gpus
        ),
        nics=tuple(
            NicSlot(label=names.get(nic, nic), place=places[nic], ports=(Port(device=names.get(nic, nic)),))
            for nic in nics
        ),
        nvlink_islands=tuple(tuple(map(gpus.index, island)) for island in _groups(gpus, list(nvlinks))),
        nvlinks=min(nvlinks.values(), default=0),
        gpu_name=min(gpu_names) if len(gpu_names) == 1 else None,
        sm_version=int("".join(capability.groups())) if capability else None,
    )
    notes += [f"the dump names several kinds of GPU: {', '.join(sorted(gpu_names))}"] * (len(gpu_names) > 1)
    notes += ["pairs of GPUs differ in their number of NVLinks, and the least is taken"] * (
        len(set(nvlinks.values())) > 1
    )
    notes += ["no two GPUs have NVLink; `topo -mp` hides it, so use `topo -m`"] * (len(gpus) > 1 and not nvlinks)
    return ClusterInventory(formats=("nvidia-smi topo -m",), host=host, notes=tuple(notes))


def _legend(text: str, nics: list[str]) -> tuple[dict[str, str], list[str]]:
    """The NICs' names, and a note. The matrix is whole without them, so a cut legend is only left out."""
    entries = list(_LEGEND_ENTRY.finditer(text))
    names = {entry[1]: entry[2] for entry in entries if entry[1] in nics}
    if names and len(set(names.values())) < len(nics):
        line = text.count("\n", 0, entries[-1].start()) + 1
        return {}, [f"line {line}: the NIC legend is cut short or repeats a name, and is left out"]
    return names, []


def _labels(header: str, line: int) -> list[str]:
    columns = re.split(r"CPU\s+Affinity|NUMA\s+Affinity|GPU\s+NUMA", header[re.search(r"GPU\d", header).start() :])[0]  # type: ignore[union-attr]
    labels = re.findall(r"(?:GPU|NIC)\d+|[^\s|]+", columns)
    if len(set(labels)) < len(labels):
        raise InputError(f"line {line}: the column {max(labels, key=labels.count)} is there twice")
    num_gpus = sum(label.startswith("GPU") for label in labels)
    if max(num_gpus, len(labels) - num_gpus) > MAX_DEVICES:
        raise InputError(f"line {line}: the limit is {MAX_DEVICES} GPUs in a host, and as many NICs")
    return labels


def _rows(lines: list[str], start: int, labels: list[str]) -> tuple[Cells, dict[str, str]]:
    """Each row's cells by column, and what follows them."""
    cells: Cells = {}
    tails: dict[str, str] = {}
    rest, number = _filled(lines, start), start
    for label in labels:
        number, row = next(rest, (number, ""))
        if not (named := re.match(rf"[\s>]*{re.escape(label)}(?![\da-z_])", row)):
            raise InputError(f"line {number}: the row of {label} should come next; the matrix is cut short or edited")
        found, end = [], named.end()
        while cell := _CELL.match(row, end):
            found.append("SYS" if cell[1] == "SOC" else cell[1])
            end = cell.end()
        if len(found) != len(labels):
            raise InputError(
                f"line {number}: {label} has {len(found)} cells before {row[end:].strip()[:20] or 'the end'!r}, "
                f"and the header has {len(labels)} devices"
            )
        cells[label], tails[label] = dict(zip(labels, found, strict=True)), row[end:]
        _check_row(cells, label, number)
    number, row = next(rest, (0, ""))
    if extra := re.match(r"\s*((?:GPU|NIC)\d+)\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS)\b", row):
        raise InputError(f"line {number}: there is a row for {extra[1]}, and no column")
    return cells, tails


def _filled(lines: list[str], start: int) -> Iterator[tuple[int, str]]:
    """Numbered lines, without blank ones or the rules of a Markdown table."""
    for number in range(start, len(lines)):
        if lines[number].strip(" \t|:->"):
            yield number + 1, lines[number].replace("|", " ")


def _check_row(cells: Cells, label: str, number: int) -> None:
    for other, cell in cells[label].items():
        if (cell == "X") != (other == label):
            raise InputError(f"line {number}: {label} has {cell} under {other}, and X belongs on the diagonal alone")
        if cell.startswith("NV") and not (label.startswith("GPU") and other.startswith("GPU")):
            raise InputError(f"line {number}: {label} has {cell} under {other}, and only GPUs have NVLink")
        if other in cells and cells[other][label] != cell:
            raise InputError(
                f"line {number}: {label} to {other} is {cell}, but {other} to {label} is {cells[other][label]}"
            )


def _affinity(tail: str, has_cpu_column: bool) -> tuple[str | None, int | None]:
    """The CPUs and the first NUMA node. An empty cell shows only as a wider gap."""
    values = [value if _AFFINITY.fullmatch(value) else "N/A" for value in tail.split()]
    gap = re.match(r"\s*", tail)[0]  # type: ignore[index]
    lacks_cpus = gap.count("\t") > 1 or (len(values) == 2 and values[0].isdecimal() and values[1] == "N/A")
    if lacks_cpus and has_cpu_column and len(values) < 3:
        values.insert(0, "N/A")
    cpus, numa, *_ = [*values, "N/A", "N/A"]
    return None if cpus == "N/A" else cpus, None if numa == "N/A" else int(re.split("[-,]", numa)[0])


def _groups(members: list[str], pairs: list[tuple[str, str]]) -> list[list[str]]:
    graph = nx.Graph()
    graph.add_nodes_from(members)
    graph.add_edges_from(pairs)
    return [sorted(group, key=members.index) for group in nx.connected_components(graph)]


def _places(cells: Cells, numa: dict[str, int | None]) -> dict[str, Place]:
    """The PCIe tree that the levels imply. NVLink hides the level between two GPUs, so their NUMA node stands in."""

    def within(level: str) -> list[tuple[str, str]]:
        near = LEVELS[: LEVELS.index(level) + 1]
        return [(one, other) for one, other in combinations(cells, 2) if cells[one][other] in near]

    same_numa = [(a, b) for a, b in combinations(numa, 2) if numa[a] == numa[b] and cells[a][b].startswith("NV")]
    known = [pair for pair in same_numa if numa[pair[0]] is not None]
    places: dict[str, Place] = {}
    for socket, group in enumerate(_groups(list(cells), within("NODE") + known)):
        places |= dict.fromkeys(group, (f"socket{socket}",))
    switches: list[list[str]] = []
    for group in _groups(list(cells), within("PXB")) + _groups(list(cells), within("PIX")):
        if len(group) > 1 and group not in switches:
            places |= {label: (*places[label], f"pcie{len(switches)}") for label in group}
            switches.append(group)
    return places
