"""The charts of one run: which ranks wait on which, each rank's timeline, and the utilisation of the links."""

from collections.abc import Iterator
from statistics import fmean
from textwrap import wrap

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba
from matplotlib.ticker import PercentFormatter

from epsim._util.arrays import Floats
from epsim.engine.finding_text import format_ranks
from epsim.engine.simulation import SimulationRecord
from epsim.job.topology.rank_placement import Topology
from epsim.report.blocks import Block
from epsim.report.console import format_number, heading, printable, table_from_columns
from epsim.report.exports import timeline_end_us
from epsim.report.html.svg_chart import COLOURS, DARK_GREY, LIGHT_GREY, MID_GREY, Chart, styled_figure

# The kinds of device, in the order of their rows from the bottom of the chart.
_TIER_LABELS = {
    "nvswitch": "NVSwitch",
    "gpu": "GPU",
    "pcie_switch": "PCIe switch",
    "socket": "socket",
    "nic": "NIC",
    "leaf": "leaf",
    "spine": "spine",
}
_RED = "#b3121f"
_UTILISATION_COLOURS = LinearSegmentedColormap.from_list("utilisation", ["#dde2e7", "#f0c75e", "#e8833a", _RED])
_NUM_BUSIEST_LINKS = 5
_MAX_SAMPLED_RANKS = 32
_MAX_RANKS_OF_INTEREST = 4
_MAX_WAIT_LEVELS = 4
# The timeline draws its bars in this order, so that a wait covers the kernel in which it happens.
_KERNEL, _FINISHED_WAIT, _ENDLESS_WAIT = range(3)


def run_charts(topology: Topology, record: SimulationRecord) -> Iterator[Block | Chart]:
    """Yields each chart, with its heading, for which the run got far enough to have data."""
    if record.waits_on or record.stuck_on_cause:
        yield from (heading("Which ranks wait on which"), _wait_chain_chart(record))
    if record.timeline:
        yield from (heading("Timeline of each rank"), _timeline_chart(topology, record))
    times_us = {call: phase.time_us for call, phase in record.phases.items() if phase.time_us}
    if times_us:
        slowest_call = max(times_us, key=times_us.__getitem__)
        link_bytes = record.traffic_bytes[slowest_call]
        utilisation = link_bytes / (topology.links.gbytes_s * 1e3 * times_us[slowest_call])
        yield from (heading(f"Link utilisation during {slowest_call}"), _utilisation_chart(topology, utilisation))
        busiest = np.argsort(-utilisation, kind="stable")[:_NUM_BUSIEST_LINKS]
        columns = {
            "busiest links": [topology.links.names[link] for link in busiest],
            "traffic (MB)": [format_number(link_bytes[link] / 1e6) for link in busiest],
            "nominal rate, one way (GB/s)": [format_number(topology.links.gbytes_s[link]) for link in busiest],
            "utilisation": [f"{utilisation[link]:.0%}" for link in busiest],
        }
        yield table_from_columns(columns, left=("busiest links",))


def _utilisation_chart(topology: Topology, utilisation: Floats) -> Chart:
    """Draws the topology, and colours its links by `utilisation`, which has one fraction for each link."""
    graph = nx.compose_all(list(topology.links.wires.values()))
    positions, tiers = _lay_out_devices(topology, graph)
    edge_utilisation: dict[frozenset[str], float] = {}
    for one, other, link in graph.edges(data="link"):
        if {one, other} <= positions.keys():
            ends = frozenset((one, other))
            edge_utilisation[ends] = max(edge_utilisation.get(ends, 0.0), utilisation[link])
    # The busiest links are drawn last, so that they lie on top.
    edges = sorted(edge_utilisation, key=edge_utilisation.__getitem__)
    line_width = float(np.clip(8 / np.sqrt(topology.num_ranks), 0.4, 2.5))
    with styled_figure(1.2 + 0.45 * len(tiers)) as figure:
        axes = figure.subplots()
        segments = [[positions[end] for end in sorted(ends)] for ends in edges]
        lines = LineCollection(segments, cmap=_UTILISATION_COLOURS, norm=Normalize(0, 1), linewidths=line_width)
        lines.set_array([edge_utilisation[ends] for ends in edges])
        axes.add_collection(lines)
        for row, names in enumerate(tiers.values()):
            xs, size = [positions[name][0] for name in names], float(np.clip(300 / len(names), 1.5, 7))
            axes.plot(xs, [row] * len(names), "s", color=DARK_GREY, markersize=size, mew=0)
        axes.set_yticks(range(len(tiers)), [f"{_TIER_LABELS[kind]} ({len(names)})" for kind, names in tiers.items()])
        axes.set(xticks=[], xlim=(-0.01, 1.01), ylim=(-0.3, len(tiers) - 0.7))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.colorbar(lines, label="share of the nominal rate", format=PercentFormatter(1), aspect=30, pad=0.02)
        caption = (
            "A link's colour shows its busier direction, averaged over the call. "
            "Switches that share their traffic evenly are drawn as one."
        )
        return Chart.from_figure(figure, caption)


def _lay_out_devices(
    topology: Topology, graph: nx.DiGraph
) -> tuple[dict[str, tuple[float, int]], dict[str, list[str]]]:
    """Returns each device's position as (x, row), and the devices of each kind from left to right.

    GPUs are in rank order. The other devices are in the order of the devices that they connect to.
    """
    kinds = dict(topology.graph.nodes(data="kind"))
    # Switches that are merged into one for routing do not appear in the topology's own graph.
    for link_kind, kind in ("nvlink", "nvswitch"), ("network", "spine"):
        kinds |= {merged: kind for merged in topology.links.wires[link_kind] if merged not in kinds}
    used_nodes = {None, *topology.node.tolist()}
    unused = {name for name, node in topology.graph.nodes(data="node") if node not in used_nodes}
    tiers = {"gpu": list(dict.fromkeys(topology.gpus))}
    xs = {gpu: (index + 0.5) / len(tiers["gpu"]) for index, gpu in enumerate(tiers["gpu"])}
    for kind in (kind for kind in _TIER_LABELS if kind != "gpu"):
        mean_neighbour_x = {
            name: fmean(neighbour_xs)
            for name in graph
            if kinds[name] == kind and name not in unused
            if (neighbour_xs := [xs[other] for other in graph[name] if other in xs])
        }
        if names := sorted(mean_neighbour_x, key=mean_neighbour_x.__getitem__):
            tiers[kind] = names
            # A socket directly above its only PCIe switch would appear to lie on the path to the NIC.
            offset = 0.7 if kind == "socket" and len(names) == len(tiers.get("pcie_switch", ())) else 0.5
            xs |= {name: (index + offset) / len(names) for index, name in enumerate(names)}
    tiers = {kind: tiers[kind] for kind in _TIER_LABELS if kind in tiers}
    return {name: (xs[name], row) for row, names in enumerate(tiers.values()) for name in names}, tiers


def _timeline_chart(topology: Topology, record: SimulationRecord) -> Chart:
    end_us, num_ranks = timeline_end_us(record), topology.num_ranks
    sampled = range(0, num_ranks, -(-num_ranks // _MAX_SAMPLED_RANKS))
    ranks = sorted({*_ranks_of_interest(record, num_ranks), *sampled})
    rows = {rank: row for row, rank in enumerate(ranks)}
    bars: dict[tuple[int, str], list[tuple[int, float, float]]] = {}
    for span in record.timeline:
        if span.rank in rows and span.end_us != span.start_us:
            if not span.waiting:
                key = _KERNEL, span.name
            else:
                key = (_FINISHED_WAIT, "") if span.end_us else (_ENDLESS_WAIT, "waits forever")
            bars.setdefault(key, []).append((rows[span.rank], span.start_us, (span.end_us or end_us) - span.start_us))
    with styled_figure(1.3 + 0.16 * max(len(ranks), 6)) as figure:
        axes = figure.subplots()
        for index, ((kind, label), spans) in enumerate(sorted(bars.items(), key=lambda entry: entry[0][0])):
            row, start_us, time_us = zip(*spans, strict=True)
            colour = (COLOURS[index % len(COLOURS)], to_rgba(LIGHT_GREY, 0.72), _RED)[kind]
            axes.barh(row, time_us, 0.75, left=start_us, color=colour, label=label, linewidth=0)
        axes.set_yticks(range(len(ranks)), list(map(str, ranks)), fontsize=8)
        axes.set(xlabel="time (us)", ylabel="rank", xlim=(0, end_us), ylim=(len(ranks) - 0.4, -0.6))
        if any(label for _, label in bars):
            figure.legend(loc="outside upper center", ncols=min(len(bars), 6))
        caption = (
            "Each bar is a kernel, and it is pale while the kernel waits for data or for a peer. "
            "The gaps are time on the host, such as kernel launches."
        )
        if len(ranks) < num_ranks:
            caption += f" Only {len(ranks)} of the {num_ranks} ranks are drawn; --trace writes all of them."
        return Chart.from_figure(figure, caption)


def _ranks_of_interest(record: SimulationRecord, num_ranks: int) -> list[int]:
    """Returns the ranks that the timeline must show. Without a hang, that is the rank that finishes last.

    In a hang, they are some ranks that the cause blocks directly, and some that do not wait and so may be at fault.
    """
    if stuck := {span.rank for span in record.timeline if span.end_us is None}:
        not_waiting = sorted(set(range(num_ranks)) - stuck)
        return [*record.stuck_on_cause[:_MAX_RANKS_OF_INTEREST], *not_waiting[:_MAX_RANKS_OF_INTEREST]]
    return [max(record.timeline, key=lambda span: span.end_us or 0).rank]


def _wait_levels(record: SimulationRecord) -> list[tuple[list[int], str]]:
    """Groups the stuck ranks by their distance from the cause, and labels each group.

    Each group waits on the one before it. The last group also holds all ranks that are farther away.
    """
    waits = nx.DiGraph(record.waits_on)
    first, first_label = sorted(record.stuck_on_cause), "blocked by the cause"
    if not first:
        first, first_label = sorted(set().union(*nx.attracting_components(waits))), "all waits lead to"
    waits.add_nodes_from(first)
    levels = [sorted(level) for level in nx.bfs_layers(waits.reverse(), first)]
    if len(levels) > _MAX_WAIT_LEVELS:
        levels[_MAX_WAIT_LEVELS - 1 :] = [sorted(rank for level in levels[_MAX_WAIT_LEVELS - 1 :] for rank in level)]
    return [(level, "blocked in turn" if index else first_label) for index, level in enumerate(levels)]


def _wait_chain_chart(record: SimulationRecord) -> Chart:
    cause = record.findings[0]
    lines = wrap(printable(cause.message.partition("\n")[0]), 26, max_lines=3, placeholder=" ...")
    texts = ["\n".join([f"the cause: {printable(cause.id)}", *lines])]
    texts += [f"{label}\n{format_ranks(ranks)}" for ranks, label in _wait_levels(record)]
    with styled_figure(1.0) as figure:
        axes = figure.subplots()
        axes.set(xlim=(-0.5, max(len(texts), 3) - 0.5), ylim=(-1, 1))
        axes.axis("off")
        previous = None
        for index, text in enumerate(texts):
            box = {"boxstyle": "round,pad=0.7", "facecolor": "white", "edgecolor": MID_GREY if index else _RED}
            arrow = {"arrowstyle": "-|>", "color": DARK_GREY, "shrinkB": 10}
            previous = axes.annotate(
                text,
                (1, 0.5) if previous else (0, 0),
                (index, 0),
                xycoords=previous or "data",
                textcoords="data",
                arrowprops=arrow if previous else None,
                bbox=box,
                ha="center",
                va="center",
                color=DARK_GREY if index else _RED,
                annotation_clip=False,
            )
        return Chart.from_figure(figure, "Each arrow points from waiting ranks to what they wait on.")
