"""Builds the output of `epsim inspect`: what epsim read from a file, and what that kind of file cannot say."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import networkx as nx

from epsim._util.errors import InputError
from epsim._util.log_files import read_log_blocks
from epsim._util.pasted_output import clean_pasted_output
from epsim._util.toml_and_json import read_table
from epsim.formats.scenario import Cluster, Scenario, load
from epsim.formats.validation import error_context
from epsim.inputs.load_topology import cluster_graph, read_cluster_description
from epsim.inputs.readers.benchmark_log import BenchmarkLog
from epsim.inputs.readers.cluster_inventory import ClusterInventory
from epsim.inputs.readers.compute_tables import MeasuredTable
from epsim.inputs.readers.detect_format import read_any_format
from epsim.inputs.readers.model_config import ModelConfig
from epsim.inputs.readers.nccl_tests_run import CollectiveRun
from epsim.inputs.readers.nic_kinds import CONNECTX, identify_nic, link_layer
from epsim.inputs.topology_from_listings import build_topology_table
from epsim.job.topology.link_table import LinkTable
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap
from epsim.studies.diagnose import Diagnosis, diagnose_error_lines
from epsim.studies.diagnose.failure_summary import UNKNOWN_FAILURE

_KNOWN_FORMATS = (
    "nvidia-smi topo -m, NCCL topology XML, ibstat, ibstatus, ibv_devinfo, ibnetdiscover, Slurm's topology.conf, "
    "a model's config.json, expert counts, routes and placements, the output of nccl-tests, "
    "the launch lines of SGLang, vLLM, TensorRT-LLM and Megatron-LM, "
    "the libraries' failure and benchmark logs, and its own scenario and topology files"
)
# Matches a key of a scenario or topology file, in TOML or JSON: format = 1, [cluster] or "cluster":
_EPSIM_FILE_KEY = re.compile(
    r'^[ \t{]*"?(?:format|base|gpu|device|title)"?\s*(?:=|":)|^[ \t]*\[(?:cluster|workload)\]|"cluster":', re.MULTILINE
)
_MIN_SELECTIONS_PER_EXPERT = 30
"""With fewer selections per expert, chance alone gives the hottest expert 1.5 times the mean load."""


def inspect_files(paths: Sequence[Path], gpu: str | None = None) -> dict[str, Any]:
    """Returns the facts in the files, as the keys that `epsim inspect --json` prints.

    `gpu` names the GPU model for cluster listings. Raises `InputError` for an invalid file or an unknown format.
    """
    match read_any_format(paths):
        case ClusterInventory() as inventory:
            topology = build_topology_table(inventory, gpu)
            with error_context(paths[0]):
                read_cluster_description(Cluster(topology=topology))  # This checks that the topology is valid.
            facts = {"kind": "topology", "read_as": list(inventory.formats)} | inventory_facts(inventory)
            return facts | {
                "notes": [*inventory.notes, *_nic_notes(inventory)],
                "assumed": topology["assumed"],
                "topology": topology,
            }
        case ModelConfig() as config:
            return _model_facts(config)
        case ExpertLoad() as counts:
            return _load_facts(counts)
        case ExpertMap() as placement:
            return _placement_facts(placement)
        case BenchmarkLog() as benchmark:
            return _benchmark_facts(benchmark)
        case list() as runs:
            return _collective_facts(runs)
        case MeasuredTable(rows, unused):
            kernels = sorted({row.kernel for row in rows if hasattr(row, "kernel")})
            notes = [f"these columns are not used: {', '.join(map(repr, unused))}"] if unused else []
            return {"kind": "table of measurements", "rows": len(rows), "kernels": kernels, "notes": notes}
    return _inspect_epsim_file_or_log(paths[0])


def _nic_notes(inventory: ClusterInventory) -> list[str]:
    """Names each kind of NIC other than ConnectX, since most libraries treat those differently."""
    host_ports = [port for nic in inventory.host.nics for port in nic.ports] if inventory.host else []
    names_by_title: dict[str, dict[str, None]] = {}
    for port in (*(inventory.ports or ()), *host_ports):
        if port.is_rdma and (kind := identify_nic(port)) and kind is not CONNECTX:
            title = f"{kind.title}, not {'InfiniBand or ' if link_layer(port) != 'InfiniBand' else ''}mlx5"
            names_by_title.setdefault(title, {})[port.device or "unnamed"] = None
    return [f"{title}, so NVSHMEM's IBGDA does not work: {', '.join(names)}" for title, names in names_by_title.items()]


def _inspect_epsim_file_or_log(path: Path) -> dict[str, Any]:
    """Inspects a file that no reader recognised, which may be a scenario, a topology file or a failure log."""
    if _EPSIM_FILE_KEY.search(clean_pasted_output(next(read_log_blocks(path))[1])):
        if Scenario.respell(read_table(path)).keys() & {"cluster", "stack", "workload", "case"}:
            scenario = load(path)
            return {"kind": "scenario", "title": scenario.title, "cases": list(scenario.cases())}
        return {"kind": "topology file"} | _graph_facts(cluster_graph(path))
    diagnosis = diagnose_error_lines(path, None)
    if diagnosis.verdict == "unknown" and not diagnosis.summary.startswith(UNKNOWN_FAILURE):
        raise InputError(
            f"{path}: not a format that epsim knows. It reads {_KNOWN_FORMATS}. "
            "If the lines of several hosts alternate, keep those of one."
        )
    return failure_log_facts(diagnosis)


def failure_log_facts(diagnosis: Diagnosis) -> dict[str, Any]:
    causes = (*diagnosis.causes, *diagnosis.warnings)
    lines = list(dict.fromkeys(f"{cause.where}: {cause.signature}" for cause in causes))
    return {"kind": "failure log", "lines": lines, "notes": ["run `epsim diagnose` to rank the likely causes"]}


def _graph_facts(graph: nx.DiGraph) -> dict[str, Any]:
    """Returns the facts about the graph's first node."""
    nodes = [node for _, node in graph.nodes(data="node") if node is not None]
    kinds = {name: data["kind"] for name, data in graph.nodes(data=True) if data.get("node") == nodes[0]}
    gpus, nics = ([name for name in kinds if kinds[name] == kind] for kind in ("gpu", "nic"))
    wires = LinkTable(graph).wires

    def count_hops(wire: str) -> list[dict[str, int]]:
        """Returns, for each GPU, the number of hops to every device that it can reach over this kind of link."""
        return [nx.shortest_path_length(wires[wire], gpu) if gpu in wires[wire] else {gpu: 0} for gpu in gpus]

    nvlink_groups = {tuple(index for index, peer in enumerate(gpus) if peer in hops) for hops in count_hops("nvlink")}
    nearest_nics = []
    for hops in count_hops("pcie"):
        min_hops = min((hops[nic] for nic in nics if nic in hops), default=None)
        nearest_nics.append([index for index, nic in enumerate(nics) if nic in hops and hops[nic] == min_hops])
    return {
        "gpus": len(gpus),
        "gpu_name": graph.graph["gpu"].name,
        "nics": len(nics),
        "nvlink_islands": sorted(map(list, nvlink_groups)),
        "nearest_nics": nearest_nics,
        "assumed": list(graph.graph["assumed"]),
    }


def _model_facts(config: ModelConfig) -> dict[str, Any]:
    model = config.model
    facts: dict[str, Any] = {"kind": "model"} | model.routing_sizes | {"hidden": config.hidden_size}
    facts |= {key: None for key in ("moe_layers", "num_layers", "moe_intermediate_size") if not facts[key]}
    if model.hidden != config.hidden_size:
        facts["moe_latent_size"] = model.hidden
        facts["notes"] = [f"tokens are dispatched at moe_latent_size, so a run uses hidden = {model.hidden}"]
    cannot_say = ["the dispatch data type, because quantization_config describes only the checkpoint"]
    if model.why_no_moe_layers:
        cannot_say.append(f"the number of MoE layers, because {model.why_no_moe_layers}")
    if not model.architecture:
        cannot_say.append(f"the compute time, because {model.why_no_architecture}")
    return facts | {"cannot_say": cannot_say}


def _load_facts(load: ExpertLoad) -> dict[str, Any]:
    skews = load.max_over_mean
    worst_layer = max(skews, key=skews.__getitem__)
    selections = sorted({float(load.counts[layer].sum()) for layer in skews})
    has_few_selections = selections[-1] < _MIN_SELECTIONS_PER_EXPERT * load.experts
    cannot_say = ["the model, and the rank that each token came from"]
    if not load.routes:
        cannot_say.append("top-k, and which experts a token selects together")
    return {
        "kind": "expert load",
        "layers": len(load.counts),
        "experts": load.experts,
        "topk": load.topk,
        "tokens": max(map(len, load.routes.values()), default=None),
        "warm_up_tokens": load.warm_up_tokens or None,
        "all_zero_layers": [layer for layer in load.counts if layer not in skews],
        "selections_per_layer": selections,
        "max_over_mean": {
            "mean_over_layers": fmean(skews.values()),
            "worst": skews[worst_layer],
            "worst_layer": worst_layer,
        },
        "default_layer": load.median_layer,
        "notes": ["there are too few selections to tell real skew from chance"] if has_few_selections else [],
        "cannot_say": cannot_say,
    }


def _placement_facts(placement: ExpertMap) -> dict[str, Any]:
    first_layer = placement.slots[min(placement.slots)]
    return {
        "kind": "expert placement",
        "layers": len(placement.slots),
        "experts": placement.experts,
        "physical_experts": len(first_layer),
        "devices": placement.devices,
        "replicated_experts": sorted(expert for expert, replicas in Counter(first_layer).items() if replicas > 1),
        "cannot_say": ["the load, because a placement holds no counts"],
    }


def _benchmark_facts(benchmark: BenchmarkLog) -> dict[str, Any]:
    results = []
    for series in benchmark.series.values():
        figures = {key: series.values(key).values() for printed in series.by_rank.values() for key in printed}
        stats = {key: {"min": min(v), "mean": fmean(v), "max": max(v)} for key, v in figures.items()}
        results.append({"name": series.name} | stats)
    cannot_say = [key for key in ("ep", "tokens", "hidden", "experts", "topk") if key not in benchmark.settings]
    return {
        "kind": "benchmark log",
        "test": benchmark.test,
        "settings": benchmark.settings,
        "ranks": benchmark.ranks,
        "layout_us": benchmark.layout_us,
        "results": results,
        "notes": benchmark.notes,
        "cannot_say": [", ".join(["the GPU", "the NICs", *cannot_say])],
    }


def _collective_facts(runs: list[CollectiveRun]) -> dict[str, Any]:
    keys = ("size_bytes", "dtype", "time_us", "algbw_gbytes_s", "busbw_gbytes_s", "in_place_time_us", "wrong_values")
    return {
        "kind": "nccl-tests log",
        "runs": [
            {
                "where": run.where,
                "collective": " or ".join(run.collectives) or None,
                "ranks": run.ranks,
                "nodes": len(run.ranks_by_host) or None,
                "gpu_name": ", ".join(run.gpu_names) or None,
                "finished": run.is_finished,
                "wrong_values": run.wrong_values,
                "out_of_bounds": run.failed_checks if run.is_finished else None,
                "error": run.failure and run.failure[1],
                "peak_busbw_gbytes_s": max((row.busbw_gbytes_s for row in run.rows), default=None),
                "rows": [{key: getattr(row, key) for key in keys} for row in run.rows],
            }
            for run in runs
        ],
        "notes": [note for run in runs for note in run.all_notes],
        "assumed": [f"{run.where}: {line}" for run in runs for line in run.assumed],
        "cannot_say": ["the NICs and the network; `epsim diagnose FILE --topology T` judges the figures"],
    }


def inventory_facts(inventory: ClusterInventory) -> dict[str, Any]:
    """Returns an inventory's facts as JSON keys. A value is `None` if the listings do not give it."""
    facts: dict[str, Any] = dict.fromkeys(("gpus", "nics", "nvlink_islands", "nearest_nics"))
    if inventory.ports is not None:
        facts["nics"] = len({port.device for port in inventory.ports})
        facts["active_ports"] = sum(bool(port.active) for port in inventory.ports)
        facts["ports"] = [
            {key: value for key, value in asdict(port).items() if key not in ("is_rdma", "card_type")}
            | {"link_layer": link_layer(port), "vendor_id": port.vendor_id and f"{port.vendor_id:#06x}"}
            for port in inventory.ports
        ]
    if host := inventory.host:
        facts |= {
            "gpus": len(host.gpus),
            "gpu_name": host.gpu_name,
            "nics": len(host.nics),
            "nic_names": [" ".join(port.device for port in nic.ports) or nic.label for nic in host.nics],
            "nvlinks": host.nvlinks,
            "nvlink_islands": host.nvlink_islands and [list(group) for group in host.nvlink_islands],
            "nearest_nics": [gpu.nearest_nics for gpu in host.gpus],
            "nearest_nic_level": [min(gpu.nics).level if gpu.nics else None for gpu in host.gpus],
            "gpu_numa": [gpu.numa for gpu in host.gpus],
        }
    if fabric := inventory.fabric:
        facts |= {key: value for key, value in asdict(fabric).items() if value and key != "details"} | fabric.details
    return facts
