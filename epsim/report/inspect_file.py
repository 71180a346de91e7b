"""What epsim understands of a file, and what the file cannot say."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import networkx as nx

from epsim._util.errors import InputError
from epsim._util.files import read_blocks, read_table
from epsim.formats.scenario import Cluster, load
from epsim.formats.validation import error_context
from epsim.inputs.cluster_graph import cluster_graph, describe
from epsim.inputs.readers.benchmark_log import Benchmark
from epsim.inputs.readers.cluster_inventory import ClusterInventory
from epsim.inputs.readers.detect_format import read_any
from epsim.inputs.readers.model_config import ModelConfig
from epsim.inputs.topology_from_listings import topology_table
from epsim.job.topology.links import Links
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap
from epsim.studies.diagnose import diagnose

_KNOWN = (
    "nvidia-smi topo -m, NCCL topology XML, ibstat, ibstatus, ibv_devinfo, ibnetdiscover, Slurm's topology.conf, "
    "a model's config.json, expert counts, routes and maps, DeepEP's logs, and its own files"
)
_OWN_KEYS = re.compile(
    r'^[ \t{]*"?(?:format|base|gpu|device|title)"?\s*(?:=|":)|^[ \t]*\[(?:cluster|workload)\]|"cluster":', re.MULTILINE
)
_FEW_SELECTIONS = 30
"""For each expert. With fewer, chance alone makes the hottest half as hot again as the mean."""


def inspection(paths: Sequence[Path], gpu: str | None = None) -> dict[str, Any]:
    """Raises `InputError`, also for a format that is not known."""
    match read_any(paths):
        case ClusterInventory() as inventory:
            topology = topology_table(inventory, gpu)
            with error_context(paths[0]):
                describe(Cluster(topology=topology))
            head = {"kind": "topology", "read_as": list(inventory.formats)} | survey_facts(inventory)
            return head | {"notes": list(inventory.notes), "assumed": topology["assumed"], "topology": topology}
        case ModelConfig() as config:
            return _model_facts(config)
        case ExpertLoad() as counts:
            return _load_facts(counts)
        case ExpertMap() as placement:
            return _placement_facts(placement)
        case Benchmark() as benchmark:
            return _benchmark_facts(benchmark)
        case list() as rows:
            return {"kind": "table of measurements", "rows": len(rows), "kernels": sorted({row.kernel for row in rows})}
    return _own_file(paths[0])


def _own_file(path: Path) -> dict[str, Any]:
    """A failure log, or one of epsim's own files."""
    if _OWN_KEYS.search(next(read_blocks(path))[1]):
        if read_table(path).keys() & {"cluster", "stack", "workload", "case"}:
            scenario = load(path)
            return {"kind": "scenario", "title": scenario.title, "cases": list(scenario.cases())}
        return {"kind": "topology file"} | _graph_facts(cluster_graph(path))
    diagnosis = diagnose([path])
    if diagnosis.verdict == "unknown" and not diagnosis.summary.startswith("it failed"):
        raise InputError(f"{path}: not a format that epsim knows. It reads {_KNOWN}.")
    lines = list(dict.fromkeys(f"{c.where}: {c.signature}" for c in (*diagnosis.causes, *diagnosis.warnings)))
    return {"kind": "failure log", "lines": lines, "notes": ["`epsim diagnose` ranks its causes"]}


def _graph_facts(graph: nx.DiGraph) -> dict[str, Any]:
    """Of its first node."""
    nodes = [node for _, node in graph.nodes(data="node") if node is not None]
    here = {name: data["kind"] for name, data in graph.nodes(data=True) if data.get("node") == nodes[0]}
    gpus, nics = ([name for name in here if here[name] == kind] for kind in ("gpu", "nic"))
    wires = Links(graph).wires

    def hops(wire: str) -> list[dict[str, int]]:
        return [nx.shortest_path_length(wires[wire], gpu) if gpu in wires[wire] else {gpu: 0} for gpu in gpus]

    p2p_groups = {tuple(n for n, peer in enumerate(gpus) if peer in far) for far in hops("nvlink")}
    return {
        "gpus": len(gpus),
        "gpu_name": graph.graph["gpu"].name,
        "nics": len(nics),
        "nvlink_islands": sorted(map(list, p2p_groups)),
        "nearest_nics": [
            [n for n, nic in enumerate(nics) if nic in far and far[nic] == min(far.get(other, inf) for other in nics)]
            for far in hops("pcie")
        ],
        "assumed": list(graph.graph["assumed"]),
    }


def _model_facts(config: ModelConfig) -> dict[str, Any]:
    model = config.model
    facts: dict[str, Any] = {"kind": "model"} | asdict(model) | {"hidden": config.hidden_size}
    if model.hidden != config.hidden_size:
        facts["moe_latent_size"] = model.hidden
        facts["notes"] = [f"tokens are dispatched at moe_latent_size, so a run takes hidden = {model.hidden}"]
    return facts | {"cannot_say": ["the dispatch format: quantization_config describes the checkpoint"]}


def _load_facts(load: ExpertLoad) -> dict[str, Any]:
    skews = load.max_over_mean
    worst, selections = max(skews, key=skews.__getitem__), sorted({float(load.counts[layer].sum()) for layer in skews})
    unsaid = ["the model, and the rank that each token came from"]
    unsaid += ["top-k, and which experts a token selects together"] * (not load.routes)
    return {
        "kind": "expert load",
        "layers": len(load.counts),
        "experts": load.experts,
        "topk": load.topk,
        "tokens": max(map(len, load.routes.values()), default=None),
        "warm_up_tokens": load.warm_up_tokens or None,
        "all_zero_layers": [layer for layer in load.counts if layer not in skews],
        "selections_per_layer": selections,
        "max_over_mean": {"mean_over_layers": fmean(skews.values()), "worst": skews[worst], "worst_layer": worst},
        "default_layer": load.median_layer,
        "notes": ["these are too few selections to tell load from chance"]
        * (selections[-1] < _FEW_SELECTIONS * load.experts),
        "cannot_say": unsaid,
    }


def _placement_facts(placement: ExpertMap) -> dict[str, Any]:
    first = placement.slots[min(placement.slots)]
    return {
        "kind": "expert placement",
        "layers": len(placement.slots),
        "experts": placement.experts,
        "physical_experts": len(first),
        "devices": placement.devices,
        "replicated_experts": sorted(expert for expert, copies in Counter(first).items() if copies > 1),
        "cannot_say": ["the load: a placement holds no counts"],
    }


def _benchmark_facts(benchmark: Benchmark) -> dict[str, Any]:
    results = []
    for series in benchmark.series.values():
        figures = {key: series.values(key).values() for of_rank in series.by_rank.values() for key in of_rank}
        spreads = {key: {"min": min(v), "mean": fmean(v), "max": max(v)} for key, v in figures.items()}
        results.append({"name": series.name} | spreads)
    unsaid = [key for key in ("ep", "tokens", "hidden", "experts", "topk") if key not in benchmark.settings]
    return {
        "kind": "benchmark log",
        "test": benchmark.test,
        "settings": benchmark.settings,
        "ranks": benchmark.ranks,
        "layout_us": benchmark.layout_us,
        "results": results,
        "notes": benchmark.notes,
        "cannot_say": [", ".join(["the GPU", "the NICs", *unsaid])],
    }


def survey_facts(inventory: ClusterInventory) -> dict[str, Any]:
    """A key is `None` where the listings do not say."""
    facts: dict[str, Any] = dict.fromkeys(("gpus", "nics", "nvlink_islands", "nearest_nics"))
    if inventory.ports is not None:
        facts["nics"] = len({port.device for port in inventory.ports})
        facts["active_ports"] = sum(bool(port.active) for port in inventory.ports)
        facts["ports"] = [
            {key: value for key, value in asdict(port).items() if key != "is_rdma"} for port in inventory.ports
        ]
    if host := inventory.host:
        facts |= {
            "gpus": len(host.gpus),
            "gpu_name": host.gpu_name,
            "nics": len(host.nics),
            "nic_names": [" ".join(port.device for port in nic.ports) or nic.label for nic in host.nics],
            "nvlinks": host.nvlinks,
            "nvlink_islands": host.nvlink_islands and [list(island) for island in host.nvlink_islands],
            "nearest_nics": [gpu.nearest_nics for gpu in host.gpus],
            "nearest_nic_level": [min(gpu.nics).level if gpu.nics else None for gpu in host.gpus],
            "gpu_numa": [gpu.numa for gpu in host.gpus],
        }
    if fabric := inventory.fabric:
        facts |= {key: value for key, value in asdict(fabric).items() if value and key != "details"} | fabric.details
    return facts
