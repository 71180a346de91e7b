"""Charts of one run: the topology with its hot links, each rank's timeline, and who waits on whom."""

from collections.abc import Iterator
from statistics import fmean
from textwrap import wrap

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba
from matplotlib.ticker import PercentFormatter

from epsim._util.arrays import Floats
from epsim.engine.checkers.deadlock import name_ranks
from epsim.engine.simulation import SimulationRecord
from epsim.job.topology.rank_placement import Topology
from epsim.report.console import Block, figure, filled, heading, printable
from epsim.report.exports import end_of
from epsim.report.html_page import COLOURS, FAINT, INK, MUTED, Chart, drawing

_TIERS = {
    "nvswitch": "NVSwitch",
    "gpu": "GPU",
    "pcie_switch": "PCIe switch",
    "socket": "socket",
    "nic": "NIC",
    "leaf": "leaf",
    "spine": "spine",
}
_HEAT = LinearSegmentedColormap.from_list("heat", ["#dde2e7", "#f0c75e", "#e8833a", "#b3121f"])
_ALARM = "#b3121f"
_HOTTEST_LISTED, _MOST_RANKS, _NOTABLE, _LONGEST_CHAIN = 5, 32, 4, 4


def run_charts(topology: Topology, verdict: SimulationRecord) -> Iterator[Block | Chart]:
    """Whichever parts the run got far enough to have."""
    if verdict.waits_on or verdict.stuck_on_cause:
        yield from (heading("Who waits on whom"), _wait_chain(verdict))
    if verdict.timeline:
        yield from (heading("What each rank does"), _timeline(topology, verdict))
    timed = {call: phase.time_us for call, phase in verdict.phases.items() if phase.time_us}
    if timed:
        call = max(timed, key=timed.__getitem__)
        carried = verdict.traffic_bytes[call]
        busy = carried / (topology.links.gbytes_s * 1e3 * timed[call])
        yield from (heading(f"Where the bytes go in {call}"), _hot_links(topology, busy))
        names, hottest = topology.links.names, np.argsort(-busy, kind="stable")[:_HOTTEST_LISTED]
        columns = {
            "busiest links": [names[link] for link in hottest],
            "MB": [figure(carried[link] / 1e6) for link in hottest],
            "nominal GB/s, one way": [figure(topology.links.gbytes_s[link]) for link in hottest],
            "used": [f"{busy[link]:.0%}" for link in hottest],
        }
        yield filled(columns, left=("busiest links",))


def _hot_links(topology: Topology, busy: Floats) -> Chart:
    wires = nx.compose_all(list(topology.links.wires.values()))
    places, tiers = _places(topology, wires)
    heat: dict[frozenset[str], float] = {}
    for one, other, link in wires.edges(data="link"):
        if {one, other} <= places.keys():
            ends = frozenset((one, other))
            heat[ends] = max(heat.get(ends, 0.0), busy[link])
    drawn = sorted(heat, key=heat.__getitem__)
    width = float(np.clip(8 / np.sqrt(topology.num_ranks), 0.4, 2.5))
    with drawing(1.2 + 0.45 * len(tiers)) as canvas:
        axes = canvas.subplots()
        segments = [[places[end] for end in sorted(ends)] for ends in drawn]
        lines = LineCollection(segments, cmap=_HEAT, norm=Normalize(0, 1), linewidths=width)
        lines.set_array([heat[ends] for ends in drawn])
        axes.add_collection(lines)
        for row, names in enumerate(tiers.values()):
            size = float(np.clip(300 / len(names), 1.5, 7))
            axes.plot([places[name][0] for name in names], [row] * len(names), "s", color=INK, markersize=size, mew=0)
        axes.set_yticks(range(len(tiers)), [f"{_TIERS[kind]} ({len(names)})" for kind, names in tiers.items()])
        axes.set(xticks=[], xlim=(-0.01, 1.01), ylim=(-0.3, len(tiers) - 0.7))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        canvas.colorbar(
            lines, label="of the nominal rate, over the call", format=PercentFormatter(1), aspect=30, pad=0.02
        )
        caption = "Each link by its busier direction. Switches that share their traffic evenly are drawn as one."
        return Chart.of(canvas, caption)


def _places(topology: Topology, wires: nx.DiGraph) -> tuple[dict[str, tuple[float, int]], dict[str, list[str]]]:
    """A row for each kind of device. GPUs go in rank order, and the others in the order of those they hang from."""
    kinds = dict(topology.graph.nodes(data="kind"))
    for wire, kind in ("nvlink", "nvswitch"), ("network", "spine"):
        kinds |= {pool: kind for pool in topology.links.wires[wire] if pool not in kinds}
    used_nodes = {None, *topology.node.tolist()}
    idle = {name for name, node in topology.graph.nodes(data="node") if node not in used_nodes}
    tiers = {"gpu": list(dict.fromkeys(topology.gpus))}
    across = {gpu: (index + 0.5) / len(tiers["gpu"]) for index, gpu in enumerate(tiers["gpu"])}
    for kind in (kind for kind in _TIERS if kind != "gpu"):
        pulls = {
            name: fmean(pull)
            for name in wires
            if kinds[name] == kind and name not in idle
            if (pull := [across[other] for other in wires[name] if other in across])
        }
        if names := sorted(pulls, key=pulls.__getitem__):
            tiers[kind] = names
            # A socket straight above its only PCIe switch would seem to lie on the way to the NIC.
            offset = 0.7 if kind == "socket" and len(names) == len(tiers.get("pcie_switch", ())) else 0.5
            across |= {name: (index + offset) / len(names) for index, name in enumerate(names)}
    tiers = {kind: tiers[kind] for kind in _TIERS if kind in tiers}
    return {name: (across[name], row) for row, names in enumerate(tiers.values()) for name in names}, tiers


def _timeline(topology: Topology, verdict: SimulationRecord) -> Chart:
    end_us, num_ranks = end_of(verdict), topology.num_ranks
    ranks = sorted({*_notable(verdict, num_ranks), *range(0, num_ranks, -(-num_ranks // _MOST_RANKS))})
    rows = {rank: row for row, rank in enumerate(ranks)}
    bars: dict[tuple[int, str], list[tuple[int, float, float]]] = {}
    for span in verdict.timeline:
        if span.rank in rows and span.end_us != span.start_us:
            kind = (0, span.name) if not span.waiting else (1, "") if span.end_us else (2, "waits forever")
            bars.setdefault(kind, []).append((rows[span.rank], span.start_us, (span.end_us or end_us) - span.start_us))
    with drawing(1.3 + 0.16 * max(len(ranks), 6)) as canvas:
        axes = canvas.subplots()
        for index, ((layer, label), spans) in enumerate(sorted(bars.items(), key=lambda entry: entry[0][0])):
            row, start_us, time_us = zip(*spans, strict=True)
            colour = (COLOURS[index % len(COLOURS)], to_rgba(FAINT, 0.72), _ALARM)[layer]
            axes.barh(row, time_us, 0.75, left=start_us, color=colour, label=label, linewidth=0)
        axes.set_yticks(range(len(ranks)), list(map(str, ranks)), fontsize=8)
        axes.set(xlabel="us", ylabel="rank", xlim=(0, end_us), ylim=(len(ranks) - 0.4, -0.6))
        if any(label for _, label in bars):
            canvas.legend(loc="outside upper center", ncols=min(len(bars), 6))
        some = f" {len(ranks)} of the {num_ranks} ranks are drawn; --trace has them all." * (len(ranks) < num_ranks)
        caption = "Kernels, pale where they wait for data or for a peer. Gaps are time on the host, such as launches."
        return Chart.of(canvas, f"{caption}{some}")


def _notable(verdict: SimulationRecord, num_ranks: int) -> list[int]:
    """The last to finish; or in a hang, some that the cause holds up and some that do not wait, as a culprit."""
    if stuck := {span.rank for span in verdict.timeline if span.end_us is None}:
        return [*verdict.stuck_on_cause[:_NOTABLE], *sorted(set(range(num_ranks)) - stuck)[:_NOTABLE]]
    return [max(verdict.timeline, key=lambda span: span.end_us or 0).rank]


def _rings(verdict: SimulationRecord) -> list[tuple[list[int], str]]:
    """The stuck ranks in rings around the cause, each ring waiting on the one before."""
    waits = nx.DiGraph(verdict.waits_on)
    first, how = sorted(verdict.stuck_on_cause), "held up by the cause"
    if not first:
        first, how = sorted(set().union(*nx.attracting_components(waits))), "where every wait leads"
    waits.add_nodes_from(first)
    rings = [sorted(ring) for ring in nx.bfs_layers(waits.reverse(), first)]
    rings[_LONGEST_CHAIN - 1 :] = filter(None, [sorted(rank for ring in rings[_LONGEST_CHAIN - 1 :] for rank in ring)])
    return [(ring, "victims" if index else how) for index, ring in enumerate(rings)]


def _wait_chain(verdict: SimulationRecord) -> Chart:
    cause = verdict.findings[0]
    lines = wrap(printable(cause.message.partition("\n")[0]), 26, max_lines=3, placeholder=" ...")
    boxes = ["\n".join([f"the cause: {printable(cause.id)}", *lines])]
    boxes += [f"{how}\n{name_ranks(ranks)}" for ranks, how in _rings(verdict)]
    with drawing(1.0) as canvas:
        axes = canvas.subplots()
        axes.set(xlim=(-0.5, max(len(boxes), 3) - 0.5), ylim=(-1, 1))
        axes.axis("off")
        before = None
        for index, text in enumerate(boxes):
            box = {"boxstyle": "round,pad=0.7", "facecolor": "white", "edgecolor": MUTED if index else _ALARM}
            arrow = {"arrowstyle": "-|>", "color": INK, "shrinkB": 10}
            before = axes.annotate(
                text,
                (1, 0.5) if before else (0, 0),
                (index, 0),
                xycoords=before or "data",
                textcoords="data",
                arrowprops=arrow if before else None,
                bbox=box,
                ha="center",
                va="center",
                color=INK if index else _ALARM,
                annotation_clip=False,
            )
        return Chart.of(canvas, "An arrow points at what is waited on.")
