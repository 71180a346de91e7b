"""The scenarios that DeepEP V1's benchmark scripts run.

The scripts print few of their sizes. The rest are derived from the printed figures, or are the scripts' defaults.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from epsim._util.units_and_rounding import round_up
from epsim.job.job import AnyJob
from epsim.libraries.benchmark_format import (
    BenchmarkOutput,
    BenchmarkScript,
    InferredScenario,
    ResultSeries,
    ScenarioKeys,
)
from epsim.libraries.deepep_v1.buffer_sizes import low_latency_rdma_bytes
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.shared.deepep_benchmarks import (
    DEFAULT_EXPERTS,
    DEFAULT_HIDDEN,
    DEFAULT_TOKENS,
    DEFAULT_TOPK,
    default_experts,
    hard_coded_keys,
)

_LOW_LATENCY_TOKENS, _LOW_LATENCY_EXPERTS = 128, 288
_MAX_PLAUSIBLE_EXPERTS = 1024
_MASKED_SELECTIONS = 10
"""`test_low_latency.py` sets this many entries of `topk_idx` to -1, and does not count their bytes."""
_DEFAULT_TOPK_GROUPS = 4
"""`test_internode.py` sends a token to at most this many nodes."""
_USUAL_NODE_COUNTS = (2, 3, 4, 8)
_RATIO_TOLERANCE = 0.12
"""The ratio of NVLink to RDMA bandwidth is 3.3 on two nodes, 2.4 on three and 2.0 on four or more."""


class _ScriptSizes(NamedTuple):
    ep: int
    tokens: int
    hidden: int
    experts: int
    topk: int

    def as_keys(self) -> ScenarioKeys:
        return {f"workload.{name}": value for name, value in self._asdict().items()}


def _infer_low_latency(output: BenchmarkOutput, known: ScenarioKeys) -> InferredScenario:
    hidden, topk = known.get("workload.hidden", DEFAULT_HIDDEN), known.get("workload.topk", DEFAULT_TOPK)
    # If some ranks are missing, the log is of only some nodes, so the highest rank's node is taken to be full.
    num_ranks = max(output.ranks) + 1
    ep = known.get("workload.ep") or (
        num_ranks if num_ranks == len(output.ranks) else round_up(num_ranks, RANKS_PER_NODE)
    )
    implied_tokens = _low_latency_tokens(output, hidden, topk)
    tokens = known.get("workload.tokens") or implied_tokens or _LOW_LATENCY_TOKENS

    # The buffer's size is proportional to the number of experts.
    buffer_bytes = 1e6 * output.settings.get("buffer_mb", 0)
    implied_experts = _LOW_LATENCY_EXPERTS * buffer_bytes / low_latency_rdma_bytes(tokens, hidden, _LOW_LATENCY_EXPERTS)
    if not topk <= implied_experts <= _MAX_PLAUSIBLE_EXPERTS:
        implied_experts = _LOW_LATENCY_EXPERTS
    experts = max(round(implied_experts / ep), math.ceil(topk / ep)) * ep

    contradictions = []
    if implied_tokens and abs(implied_tokens - tokens) > 2 + tokens / 4:
        contradictions.append(
            f"bandwidth times time gives {implied_tokens} tokens of hidden {hidden} and top-{topk}, and not {tokens}"
        )
    return InferredScenario(
        defaults=_ScriptSizes(ep, tokens, hidden, experts, topk).as_keys(),
        hard_coded=hard_coded_keys(known),
        contradictions=contradictions,
    )


def _low_latency_tokens(output: BenchmarkOutput, hidden: int, topk: int) -> int | None:
    """Returns the tokens per rank that bandwidth times time gives, or None if the log has no bandwidth."""
    message_bytes = {"dispatch": _token_bytes("fp8", hidden) + 16, "combine": _token_bytes("bf16", hidden)}
    for series in output.series.values():
        if num_bytes := _bytes_moved(series, "gbytes_s"):
            selections = num_bytes / message_bytes.get(series.phase, sum(message_bytes.values()))
            return max(round((selections + min(_MASKED_SELECTIONS, selections)) / topk), 1)
    return None


def _infer_intranode(output: BenchmarkOutput, known: ScenarioKeys) -> InferredScenario:
    sizes = _normal_sizes(output, known, default_ep=lambda topk: RANKS_PER_NODE)
    # The script reports its best chunk size, and the time depends on it.
    best_chunks = {
        f"stack.options.{series.phase}.num_max_nvl_chunked_send_tokens": int(max(chunks.values()))
        for series in output.series.values()
        if (chunks := series.values("nvl_chunk"))
    }
    return InferredScenario(defaults=sizes.as_keys(), hard_coded=hard_coded_keys(known) | best_chunks)


def _infer_internode(output: BenchmarkOutput, known: ScenarioKeys) -> InferredScenario:
    sizes = _normal_sizes(output, known, default_ep=lambda topk: RANKS_PER_NODE * _internode_nodes(output, topk))
    hard_coded, notes = hard_coded_keys(known), []
    if sizes.ep <= RANKS_PER_NODE:
        notes.append(f"test_internode.py runs on several nodes, so ep = {sizes.ep} is likely wrong")
    # The script makes each node one group of experts.
    num_nodes, topk_groups = sizes.ep // RANKS_PER_NODE, output.settings.get("topk_groups") or _DEFAULT_TOPK_GROUPS
    if topk_groups < num_nodes and "workload.groups" not in known:
        hard_coded |= {"workload.groups": num_nodes, "workload.topk_groups": topk_groups}
    printed, contradictions = _printed_nvlink_over_rdma(output), []
    expected = _nvlink_over_rdma(max(num_nodes, 1), known.get("workload.topk_groups", topk_groups), sizes.topk)
    likely_ep = RANKS_PER_NODE * _internode_nodes(output, sizes.topk)
    if likely_ep != sizes.ep and abs(printed / expected - 1) > _RATIO_TOLERANCE:
        contradictions.append(
            f"the NVLink bandwidth is {printed:.2f} times the RDMA bandwidth, which with top-{sizes.topk} fits "
            f"ep = {likely_ep}, and not ep = {sizes.ep}, where it would be {expected:.2f} times"
        )
    return InferredScenario(defaults=sizes.as_keys(), hard_coded=hard_coded, notes=notes, contradictions=contradictions)


def _normal_sizes(output: BenchmarkOutput, known: ScenarioKeys, default_ep: Callable[[int], int]) -> _ScriptSizes:
    """Returns the sizes of a normal-mode run. `default_ep` gives the EP size for a top-k, if that is not known."""
    hidden, topk = known.get("workload.hidden", DEFAULT_HIDDEN), known.get("workload.topk", DEFAULT_TOPK)
    ep = known.get("workload.ep") or default_ep(topk)
    experts = known.get("workload.experts") or default_experts(ep)
    tokens = known.get("workload.tokens") or _normal_tokens(output, ep, hidden, experts, topk)
    return _ScriptSizes(ep, tokens, hidden, experts, topk)


def _internode_nodes(output: BenchmarkOutput, topk: int) -> int:
    """Returns the likeliest number of nodes of a run of `test_internode.py`, which does not print it."""
    # The script lowers its number of groups to the number of nodes.
    topk_groups = output.settings.get("topk_groups", _DEFAULT_TOPK_GROUPS)
    if topk_groups < _DEFAULT_TOPK_GROUPS:
        return max(topk_groups, 2)
    printed_ratio = _printed_nvlink_over_rdma(output)
    candidates = [count for count in _USUAL_NODE_COUNTS if count >= output.settings.get("topk_groups", 0)]
    errors = {count: abs(_nvlink_over_rdma(count, topk_groups, topk) - printed_ratio) for count in candidates}
    return min(errors, key=errors.__getitem__, default=topk_groups)


def _printed_nvlink_over_rdma(output: BenchmarkOutput) -> float:
    series = next(iter(output.series.values()))
    return (series.mean("nvl_gbytes_s") or 1) / (series.mean("rdma_gbytes_s") or 1)


def _nvlink_over_rdma(num_nodes: int, topk_groups: int, topk: int) -> float:
    """The two bandwidths are in the same ratio as the numbers of ranks and of nodes that a token goes to."""
    nodes = min(num_nodes, topk_groups)
    experts = max(DEFAULT_EXPERTS * nodes // num_nodes, nodes * RANKS_PER_NODE)
    return _mean_destinations(nodes * RANKS_PER_NODE, experts, topk) / _mean_destinations(nodes, experts, topk)


def _normal_tokens(output: BenchmarkOutput, ep: int, hidden: int, experts: int, topk: int) -> int:
    """Returns the tokens per rank that bandwidth times time gives, taken as a power of two if within 10% of one."""
    for series in output.series.values():
        if num_bytes := _bytes_moved(series, "nvl_gbytes_s"):
            ranks = min(ep, _DEFAULT_TOPK_GROUPS * RANKS_PER_NODE)
            copies = _mean_destinations(ranks, experts * ranks // ep, topk)
            tokens = num_bytes / (_token_bytes(series.dtype, hidden) * copies)
            power_of_two = 2 ** max(round(math.log2(tokens)), 0)
            return power_of_two if abs(tokens / power_of_two - 1) < 0.1 else max(round(tokens), 1)
    return DEFAULT_TOKENS


def _mean_destinations(destinations: int, experts: int, topk: int) -> float:
    """Returns how many ranks or nodes a token goes to on average, if `destinations` of them share the experts."""
    topk = min(topk, experts)
    experts_elsewhere = experts - max(experts // destinations, 1)
    return destinations * (1 - math.comb(experts_elsewhere, topk) / math.comb(experts, topk))


def _bytes_moved(series: ResultSeries, bandwidth_metric: str) -> float:
    """Returns bandwidth times time, or zero if the series lacks either."""
    time_us = series.mean("kernel_us") or series.mean("time_us") or 0
    return 1000 * (series.mean(bandwidth_metric) or 0) * time_us


def _token_bytes(dtype: str, hidden: int) -> float:
    """Returns a token's size as the scripts count it. FP8 has a 4-byte scale per 128 values."""
    return hidden * 33 / 32 if dtype == "fp8" else 2 * hidden


def _implied_time_us(series: ResultSeries, job: AnyJob) -> float | None:
    """Returns the time of a result from the oldest releases, which print only a bandwidth."""
    gbytes_s = series.mean("nvl_gbytes_s")
    if not gbytes_s or job.workload.experts % job.workload.ep:
        return None
    received_tokens = len(job.routing.per_rank.source) / job.workload.ep
    return received_tokens * _token_bytes(series.dtype, job.workload.hidden) / (1000 * gbytes_s)


LOW_LATENCY = BenchmarkScript("low_latency", "low_latency", _infer_low_latency, prints_once=True)
INTRANODE = BenchmarkScript(
    "intranode", "normal", _infer_intranode, prints_rank=False, implied_time_us=_implied_time_us
)
INTERNODE = BenchmarkScript(
    "internode", "normal", _infer_internode, prints_rank=False, implied_time_us=_implied_time_us
)
