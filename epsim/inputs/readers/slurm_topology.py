"""Reads the size and shape of a fabric from Slurm's `topology.conf`, for the tree and block plugins."""

import math
import re
from collections import Counter
from itertools import product
from statistics import median_high
from typing import NamedTuple

import networkx as nx

from epsim._util.errors import InputError
from epsim.formats.validation import error_context
from epsim.inputs.readers.cluster_inventory import ClusterInventory, FabricSummary

MAX_NAMES = 2**18
"""The most node and switch names that the hostlists of one file may expand to."""

# Matches the start of: SwitchName=s0 Nodes=n[01-04]
DEFINITION_START = re.compile(r"^[ \t]*(?:Switch|Block)Name[ \t]*=", re.MULTILINE | re.IGNORECASE)
_BLOCK_DEFINITION_START = re.compile(r"^[ \t]*BlockName", re.MULTILINE | re.IGNORECASE)
# Matches the start of a definition that may be damaged, such as SwitchNam, but not of: BlockSizes=18
_PARTIAL_DEFINITION = re.compile(r"Switch|Block(?!Sizes=)")
# Matches: Nodes=n[01-04]
_KEY_VALUE = re.compile(r"\b(\w+) *= *(\S*)")
# Finds n[08-10,12] and login in "n[08-10,12],login". A comma inside brackets does not end an item.
_HOSTLIST_ITEM = re.compile(r"(?:[^,\[\]]++|\[[^\[\]]*+\])++")
# Matches 08-10 and 12.
_NUMBER_RANGE = re.compile(r"(?P<first>\d{1,9})(?:-(?P<last>\d{1,9}))?")


class _Definition(NamedTuple):
    """A switch or a block. Exactly one of `nodes` and `switches` is not empty."""

    line_number: int
    nodes: list[str]
    switches: list[str]


def read_slurm_topology(text: str) -> ClusterInventory:
    """Summarises the fabric by its median leaf or block. Raises `InputError` if the file is cut short or invalid."""
    definitions, block_sizes = _parse_definitions(text)
    tree = _build_switch_tree(definitions)
    nodes = {name: definition.nodes for name, definition in definitions.items() if definition.nodes}
    node_counts = Counter(node for listed in nodes.values() for node in listed)
    _check_last_node(text, next(reversed(definitions.values())), set(node_counts))
    repeated = sorted(node for node, count in node_counts.items() if count > 1)
    sizes = {name: len(set(listed)) for name, listed in nodes.items()}
    details: dict[str, object] = {
        "nodes": len(node_counts),
        "nodes_per_leaf_or_block": sizes,
        "nodes_listed_twice": repeated,
    }
    notes = [f"these nodes are listed more than once: {', '.join(repeated[:8])}"] if repeated else []
    if _BLOCK_DEFINITION_START.search(text):
        details["block_sizes"] = block_sizes
        fabric = FabricSummary(nodes=len(node_counts), nodes_per_block=median_high(sizes.values()), details=details)
    else:
        details |= {
            "switches": len(definitions),
            "children": {name: definition.switches for name, definition in definitions.items() if definition.switches},
            "roots": [name for name in definitions if not tree.in_degree(name)],
        }
        part_sizes = [
            len({node for name in part for node in definitions[name].nodes})
            for part in nx.weakly_connected_components(tree)
        ]
        fabric = FabricSummary(nodes=max(part_sizes), nodes_per_leaf=median_high(sizes.values()), details=details)
        if len(part_sizes) > 1:
            notes.append(f"no switch joins the fabric's {len(part_sizes)} parts, so epsim uses only the largest")
    return ClusterInventory(formats=("Slurm topology.conf",), fabric=fabric, notes=tuple(notes))


def _parse_definitions(text: str) -> tuple[dict[str, _Definition], list[int]]:
    """Returns the switches or blocks by name, and the values of BlockSizes."""
    definitions: dict[str, _Definition] = {}
    block_sizes: list[int] = []
    names_left, continued_line = MAX_NAMES, ""
    for line_number, line in enumerate(text.split("\n"), start=1):
        line = continued_line + line.partition("#")[0].strip()
        continued_line = line[:-1] if line.endswith("\\") else ""
        if continued_line:
            continue
        keys = {key.lower(): value.strip('"') for key, value in _KEY_VALUE.findall(line)}
        block_sizes += map(int, re.findall(r"\d{1,9}", keys.get("blocksizes", "")))
        if (name := keys.get("switchname", keys.get("blockname"))) is None:
            if keys.keys() & {"nodes", "switches"} or _PARTIAL_DEFINITION.match(line):
                raise InputError(f"line {line_number}: expected SwitchName= or BlockName=")
            continue
        with error_context(f"line {line_number}"):
            nodes, switches = (
                expand_hostlist(keys[key], names_left) if key in keys else [] for key in ("nodes", "switches")
            )
            if not name or "=" in name:
                raise InputError("the switch or block has no name")
            if name in definitions or bool(nodes) == bool(switches):
                raise InputError(f"{name:.40} should be defined once, with either Nodes= or Switches=")
        names_left -= len(nodes) + len(switches)
        definitions[name] = _Definition(line_number, nodes, switches)
    if not definitions:
        raise InputError("the file defines no switch or block")
    return definitions, block_sizes


def _build_switch_tree(definitions: dict[str, _Definition]) -> nx.DiGraph:
    """Returns a graph with an edge from each switch to its children. Refuses an undefined child and a cycle."""
    tree = nx.DiGraph()
    tree.add_nodes_from(definitions)
    for name, definition in definitions.items():
        if missing := [child for child in definition.switches if child not in definitions]:
            raise InputError(f"line {definition.line_number}: the switch {missing[0]:.40} is not defined")
        tree.add_edges_from((name, child) for child in definition.switches)
    if not nx.is_directed_acyclic_graph(tree):
        name = nx.find_cycle(tree)[-1][0]
        raise InputError(f"line {definitions[name].line_number}: the switch {name:.40} is below itself")
    return tree


def _check_last_node(text: str, last_definition: _Definition, all_nodes: set[str]) -> None:
    """Detects a cut inside the last node's name, which leaves a valid file that ends in a prefix of the other names."""
    last = last_definition.nodes[-1] if last_definition.nodes else ""
    if text.endswith(last) and last[-1:].isalpha() and any(node.startswith(last) for node in all_nodes - {last}):
        raise InputError(f"line {last_definition.line_number}: the listing is cut short at {last!r:.40}")


def expand_hostlist(hostlist: str, limit: int = MAX_NAMES) -> list[str]:
    """Returns the names in a Slurm hostlist such as `n[08-10,12],login`.

    Raises `InputError` if the hostlist is malformed or has more than `limit` names.
    """
    items = _HOSTLIST_ITEM.findall(hostlist)
    if not items or ",".join(items) != hostlist:
        raise InputError(f"{hostlist!r:.80} is not a complete hostlist")
    names: list[str] = []
    for item in items:
        # Splitting at the brackets leaves literal text at the even indices and ranges at the odd ones.
        parts = re.split(r"[\[\]]", item)
        choices = [_expand_ranges(part, limit) if index % 2 else [part] for index, part in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > limit:
            raise InputError(f"the limit is {MAX_NAMES} names per file")
        names += map("".join, product(*choices))
    return names


def _expand_ranges(ranges: str, limit: int) -> list[str]:
    """Returns the numbers in text such as `08-10,12`, with their leading zeros."""
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _NUMBER_RANGE.fullmatch(part)
        if not match or not (values := range(int(match["first"]), int(match["last"] or match["first"]) + 1)):
            raise InputError(f"[{ranges:.40}] should hold numbers and ascending ranges")
        if len(numbers) + len(values) > limit:
            raise InputError(f"the limit is {MAX_NAMES} names per file")
        numbers += (str(value).zfill(len(match["first"])) for value in values)
    return numbers
