"""The scenario that a benchmark ran: what its log states or implies, then the user's scenario, then its defaults."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import Benchmark, Series
from epsim.inputs.resolve import resolve
from epsim.inputs.resolve.workload import choose_model
from epsim.libraries.deepep_v1.buffers import low_latency_rdma_bytes
from epsim.libraries.deepep_v1.config import NODE_RANKS

DEFAULT_TOPOLOGY = "h100-ib"
_PROGRAMS = {
    "low_latency": ("deepep-v1", "low_latency"),
    "intranode": ("deepep-v1", "normal"),
    "internode": ("deepep-v1", "normal"),
    "elastic": ("deepep-v2", "normal"),
    "engram": ("deepep-v2", "engram"),
}
_SIZES = ("ep", "tokens", "hidden", "experts", "topk")
_MASKED_SELECTIONS = 10
_NODE_COUNTS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Setting:
    scenario: Scenario
    assumed: dict[str, Any]
    notes: tuple[str, ...]
    fits_the_log: bool
    """The log's bandwidths and times give the bytes that the scenario moves."""


def setting_of(benchmark: Benchmark, stated: Scenario) -> Setting:
    """Raises `InputError`."""
    library, mode = _PROGRAMS[benchmark.test]
    logged: dict[str, Any] = _logged(benchmark) | {"stack.library": library, "workload.mode": mode}
    given = _given(stated)
    notes = [
        f"the log has {key} = {value}, which is taken over the scenario's {given[key]}"
        for key, value in logged.items()
        if given.get(key, value) != value
    ]
    known = given | logged
    assumed = {key: value for key, value in _defaults(benchmark, known).items() if key not in known}
    # The benchmarks select experts uniformly, reuse their handle, and limit groups only as their log says.
    keys = {"workload.routing": given.get("workload.routing", "uniform"), "workload.cached_handle": True}
    keys |= assumed | logged
    ep, groups = (known | assumed)["workload.ep"], benchmark.settings.get("topk_groups")
    if (last := max(benchmark.ranks, default=0)) >= ep:
        raise InputError(f"workload.ep = {ep}: the log has a result of rank {last}")
    doubts = list(_other_bytes(benchmark, known | assumed))
    if benchmark.test == "internode" and ep <= NODE_RANKS:
        notes.append(f"test_internode.py runs on several nodes, so ep = {ep} is likely wrong")
    if benchmark.test == "internode" and (groups or 4) < ep // NODE_RANKS and "workload.groups" not in given:
        keys |= {"workload.groups": ep // NODE_RANKS, "workload.topk_groups": groups or 4}
    return Setting(stated.model_copy(update={"expect": None}).override(keys), assumed, (*notes, *doubts), not doubts)


def _other_bytes(benchmark: Benchmark, keys: dict[str, Any]) -> Iterator[str]:
    if benchmark.test == "low_latency" and any(series.values("gbytes_s") for series in benchmark.series.values()):
        ep, tokens, hidden, experts, topk = (keys[f"workload.{key}"] for key in _SIZES)
        implied = _tokens(benchmark, ep, hidden, experts, topk)
        if abs(implied - tokens) > 2 + tokens / 4:
            yield f"bandwidth times time gives {implied} tokens of hidden {hidden} and top-{topk}, and not {tokens}"


def _given(stated: Scenario) -> dict[str, Any]:
    """By dotted key. A model states its sizes."""
    tables = {"cluster": stated.cluster, "stack": stated.stack, "workload": stated.workload}
    given = {f"{name}.{key}": value for name, table in tables.items() for key, value in table if value is not None}
    given |= {f"stack.options.{key}": value for key, value in stated.stack.options.items()}
    if stated.workload.model:
        model = choose_model(stated.workload, "normal")
        given |= {f"workload.{key}": getattr(model, key) for key in ("hidden", "experts", "topk")}
    return given


def _logged(benchmark: Benchmark) -> dict[str, Any]:
    settings = benchmark.settings
    logged = {f"workload.{key}": settings[key] for key in _SIZES if key in settings}
    if benchmark.test == "engram":
        entry_bytes, size_mib = settings["entry_bytes"], next(iter(benchmark.series.values())).mean("size_mib") or 0
        entries = max(round(size_mib * 2**20 / max(entry_bytes, 1)), 1)
        logged |= {"workload.hidden": entry_bytes // 2, "workload.tokens": entries, "workload.entries_per_token": 1}
    return logged


def _defaults(benchmark: Benchmark, known: dict[str, Any]) -> dict[str, Any]:
    """Those of the test scripts, where the figures do not show otherwise."""
    defaults: dict[str, Any] = {"cluster.topology": DEFAULT_TOPOLOGY}
    if benchmark.test == "engram":
        return defaults
    hidden, topk = known.get("workload.hidden", 7168), known.get("workload.topk", 8)
    ep = known.get("workload.ep") or _ranks(benchmark, topk)
    experts = known.get("workload.experts") or max(256 // ep, 1) * ep
    tokens = known.get("workload.tokens") or _tokens(benchmark, ep, hidden, experts, topk)
    if benchmark.test == "low_latency":
        size_bytes = 1e6 * benchmark.settings.get("buffer_mb", 0)
        hinted = 288 * size_bytes / low_latency_rdma_bytes(tokens, hidden, 288)
        experts = max(round((hinted if topk <= hinted <= 1024 else 288) / ep), math.ceil(topk / ep)) * ep
    sizes = {"ep": ep, "tokens": tokens, "hidden": hidden, "experts": experts, "topk": topk}
    if width := benchmark.settings.get("scaleup_ranks"):
        on_a_rack = width > NODE_RANKS
        defaults |= {"cluster.topology": "nvl72"} if on_a_rack else {}
        defaults |= (
            {"cluster.gpus_per_node": width} if width < min(ep, NODE_RANKS) and "cluster.topology" not in known else {}
        )
    return defaults | {f"workload.{key}": value for key, value in sizes.items()}


def _ranks(benchmark: Benchmark, topk: int) -> int:
    if benchmark.test == "intranode":
        return NODE_RANKS
    if benchmark.test != "internode":
        seen = max(benchmark.ranks) + 1
        return seen if seen == len(benchmark.ranks) else -(-seen // NODE_RANKS) * NODE_RANKS
    if (groups := benchmark.settings.get("topk_groups", 4)) < 4:
        return max(groups, 2) * NODE_RANKS
    # The two bandwidths are in the ratio of the ranks and the nodes that a token goes to.
    series = next(iter(benchmark.series.values()))
    ratio = (series.mean("nvl_gbytes_s") or 1) / (series.mean("rdma_gbytes_s") or 1)
    counts = [nodes for nodes in _NODE_COUNTS if nodes >= benchmark.settings.get("topk_groups", 0)] or [groups]

    def miss(nodes: int) -> float:
        reached = min(nodes, groups)
        return abs(
            _hit(reached * NODE_RANKS, 256 * reached // nodes, topk) / _hit(reached, 256 * reached // nodes, topk)
            - ratio
        )

    return NODE_RANKS * min(counts, key=miss)


def _hit(parts: int, experts: int, topk: int) -> float:
    """The mean number of equal parts in which `topk` random experts lie."""
    topk = min(topk, experts)
    return parts * (1 - math.comb(experts - max(experts // parts, 1), topk) / math.comb(experts, topk))


def _tokens(benchmark: Benchmark, ep: int, hidden: int, experts: int, topk: int) -> int:
    """Bandwidth times time is bytes, and so tokens."""
    for series in benchmark.series.values():
        time_us = series.mean("kernel_us") or series.mean("time_us")
        if time_us and (rate := series.mean("gbytes_s")):
            size = {"dispatch": hidden * 33 / 32 + 16, "combine": 2 * hidden}
            selections = 1000 * rate * time_us / size.get(series.phase, sum(size.values()))
            return max(round((selections + min(_MASKED_SELECTIONS, selections)) / topk), 1)
        if time_us and (rate := series.mean("nvl_gbytes_s")):
            reached = min(ep, 4 * NODE_RANKS)
            tokens = (
                1000 * rate * time_us / (_token_bytes(series, hidden) * _hit(reached, experts * reached // ep, topk))
            )
            power = 2 ** max(round(math.log2(tokens)), 0)
            return power if abs(tokens / power - 1) < 0.1 else max(round(tokens), 1)
    return 128 if benchmark.test == "low_latency" else 4096


def _token_bytes(series: Series, hidden: int) -> float:
    return hidden * 33 / 32 if series.dtype == "fp8" else 2 * hidden


def implied_time_us(series: Series, scenario: Scenario) -> float:
    """For the oldest logs, which print a bandwidth and no time."""
    job = resolve(scenario)
    if not (rate := series.mean("nvl_gbytes_s")) or job.workload.experts % job.workload.ep:
        raise InputError(f"{series.first.where}: there is no time, and none follows from the scenario")
    received = len(job.routing.per_rank.source) / job.workload.ep
    return received * _token_bytes(series, job.workload.hidden) / (1000 * rate)
