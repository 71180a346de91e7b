"""Slurm's `topology.conf`, for the tree and block plugins."""

import math
import re
from collections import Counter
from itertools import product
from statistics import median_high

import networkx as nx

from epsim._util.errors import InputError
from epsim.formats.validation import error_context
from epsim.inputs.readers.cluster_inventory import ClusterInventory, Fabric

START = re.compile(r"^[ \t]*(?:Switch|Block)Name[ \t]*=", re.MULTILINE | re.IGNORECASE)
MAX_NAMES = 2**18

_ENTRY = re.compile(r"(?:[^,\[\]]++|\[[^\[\]]*+\])++")


def read_slurm_topology(text: str) -> ClusterInventory:
    """Raises `InputError`."""
    entries, block_sizes = _entries(text)
    nodes = {name: listed["nodes"] for name, (_, listed) in entries.items() if "nodes" in listed}
    children = {name: listed["switches"] for name, (_, listed) in entries.items() if "switches" in listed}
    tree = nx.DiGraph()
    tree.add_nodes_from(entries)
    for name, below in children.items():
        if missing := [child for child in below if child not in entries]:
            raise InputError(f"line {entries[name][0]}: the switch {missing[0]:.40} is not defined")
        tree.add_edges_from((name, child) for child in below)
    if not nx.is_directed_acyclic_graph(tree):
        looped = nx.find_cycle(tree)[-1][0]
        raise InputError(f"line {entries[looped][0]}: the switch {looped:.40} is below itself")
    listings = Counter(node for listed in nodes.values() for node in listed)
    line, listed = entries[next(reversed(entries))]
    last = listed.get("nodes", [""])[-1]
    # A cut within the last name leaves a valid file, whose last node is the stem of the others.
    if text.endswith(last) and last[-1:].isalpha() and any(node.startswith(last) for node in listings.keys() - {last}):
        raise InputError(f"line {line}: it is cut short, at {last!r:.40}")
    twice = sorted(node for node, count in listings.items() if count > 1)
    sizes = {name: len(set(listed)) for name, listed in nodes.items()}
    details: dict[str, object] = {"nodes": len(listings), "nodes_per_leaf_or_block": sizes, "nodes_listed_twice": twice}
    notes = [f"{', '.join(twice[:8])}: listed more than once"] * bool(twice)
    if re.search(r"^[ \t]*BlockName", text, re.MULTILINE | re.IGNORECASE):
        details["block_sizes"] = block_sizes
        fabric = Fabric(nodes=len(listings), nodes_per_block=median_high(sizes.values()), details=details)
    else:
        roots = [name for name in entries if not tree.in_degree(name)]
        joined = [{n for name in part for n in nodes.get(name, ())} for part in nx.weakly_connected_components(tree)]
        details |= {"switches": len(entries), "children": children, "roots": roots}
        fabric = Fabric(nodes=max(map(len, joined)), nodes_per_leaf=median_high(sizes.values()), details=details)
        notes += [f"no switch joins its {len(joined)} parts, so only the largest is taken"] * (len(joined) > 1)
    return ClusterInventory(formats=("Slurm topology.conf",), fabric=fabric, notes=tuple(notes))


def _entries(text: str) -> tuple[dict[str, tuple[int, dict[str, list[str]]]], list[int]]:
    """By switch or block: its line, and its nodes or switches."""
    entries: dict[str, tuple[int, dict[str, list[str]]]] = {}
    block_sizes: list[int] = []
    room, carried = MAX_NAMES, ""
    for number, line in enumerate(text.split("\n"), start=1):
        line = carried + line.partition("#")[0].strip()
        if carried := line[:-1] if line.endswith("\\") else "":
            continue
        keys = {key.lower(): value.strip('"') for key, value in re.findall(r"\b(\w+) *= *(\S*)", line)}
        block_sizes += map(int, re.findall(r"\d{1,9}", keys.get("blocksizes", "")))
        if (name := keys.get("switchname", keys.get("blockname"))) is None:
            if keys.keys() & {"nodes", "switches"} or re.match(r"Switch|Block(?!Sizes=)", line):
                raise InputError(f"line {number}: expected SwitchName= or BlockName=")
            continue
        with error_context(f"line {number}"):
            listed = {key: expand(keys[key], room) for key in ("nodes", "switches") if key in keys}
            if not name or "=" in name:
                raise InputError("the switch or block has no name")
            if name in entries or len(listed) != 1:
                raise InputError(f"{name:.40} should be defined once, with either Nodes= or Switches=")
        room -= sum(map(len, listed.values()))
        entries[name] = number, listed
    if not entries:
        raise InputError("it defines no switch or block")
    return entries, block_sizes


def expand(hostlist: str, limit: int = MAX_NAMES) -> list[str]:
    """The names of a list such as `n[08-10,12],login`."""
    entries = _ENTRY.findall(hostlist)
    if not entries or ",".join(entries) != hostlist:
        raise InputError(f"{hostlist!r:.80} is not a whole list of hosts")
    names: list[str] = []
    for entry in entries:
        parts = [
            _numbers(part, limit) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", entry))
        ]
        if len(names) + math.prod(map(len, parts)) > limit:
            raise InputError(f"the limit is {MAX_NAMES} names in a file")
        names += map("".join, product(*parts))
    return names


def _numbers(ranges: str, limit: int) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        if not (ends := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", span)) or int(ends[1]) > int(ends[2] or ends[1]):
            raise InputError(f"[{ranges:.40}] should hold numbers and rising ranges")
        values = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        if len(numbers) + len(values) > limit:
            raise InputError(f"the limit is {MAX_NAMES} names in a file")
        numbers += (str(value).zfill(len(ends[1])) for value in values)
    return numbers
