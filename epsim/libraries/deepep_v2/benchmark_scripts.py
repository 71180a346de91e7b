"""The lines that DeepEP V2's `test_ep.py` and `test_engram.py` print, and the scenarios that they run."""

from typing import Any

from epsim._util.units_and_rounding import MIB
from epsim.libraries.benchmark_format import (
    FLOAT,
    INT,
    BenchmarkFormat,
    BenchmarkOutput,
    BenchmarkScript,
    InconsistentResultError,
    InferredScenario,
    ParsedResult,
    ScenarioKeys,
)
from epsim.libraries.shared.deepep_benchmarks import (
    DEFAULT_HIDDEN,
    DEFAULT_TOKENS,
    DEFAULT_TOPK,
    default_experts,
    hard_coded_keys,
)

_USUAL_GPUS_PER_NODE = 8
_EP_RESULT = (
    rf"EP:\s*{INT}/{INT} \| ((?:[a-z]+ )?(?:dispatch|combine)): {FLOAT} GB/s \(SO\), {FLOAT} GB/s \(SU\), {FLOAT} us, "
    rf"{FLOAT} bytes \| (?:copy|reduce): {FLOAT} GB/s, {FLOAT} us"
)
_ENGRAM_RESULT = (
    rf"> Rank\s*{INT}/{INT} \| issue: {FLOAT} us, wait: {FLOAT} us, {FLOAT} GB/s, bytes: {FLOAT} MB, {FLOAT} MPPS "
    rf"\({INT} B/msg\)"
)


def _infer_ep_scenario(output: BenchmarkOutput, known: ScenarioKeys) -> InferredScenario:
    ep = output.settings["ep"]
    defaults: dict[str, Any] = {}
    if scaleup_ranks := output.settings.get("scaleup_ranks"):
        if scaleup_ranks > _USUAL_GPUS_PER_NODE:
            defaults["cluster.topology"] = "nvl72"
        elif scaleup_ranks < min(ep, _USUAL_GPUS_PER_NODE) and "cluster.topology" not in known:
            defaults["cluster.gpus_per_node"] = scaleup_ranks
    defaults |= {
        "workload.tokens": DEFAULT_TOKENS,
        "workload.hidden": DEFAULT_HIDDEN,
        "workload.experts": default_experts(ep),
        "workload.topk": DEFAULT_TOPK,
    }
    return InferredScenario(defaults=defaults, hard_coded=hard_coded_keys(known))


def _infer_engram_scenario(output: BenchmarkOutput, known: ScenarioKeys) -> InferredScenario:
    """Treats each fetched entry as one BF16 token, since the log gives only an entry's size and the total size."""
    entry_bytes = output.settings["entry_bytes"]
    size_mib = next(iter(output.series.values())).mean("size_mib") or 0
    implied = {
        "workload.hidden": entry_bytes // 2,
        "workload.tokens": max(round(size_mib * MIB / max(entry_bytes, 1)), 1),
        "workload.entries_per_token": 1,
    }
    return InferredScenario(implied=implied, hard_coded=hard_coded_keys(known))


_TEST_EP = BenchmarkScript("elastic", "normal", _infer_ep_scenario)
_TEST_ENGRAM = BenchmarkScript("engram", "engram", _infer_engram_scenario, can_calibrate=False)


def _parse_ep_result(rank: str, ep: str, phase: str, *groups: str) -> list[ParsedResult]:
    scaleout_gbytes_s, scaleup_gbytes_s, kernel_us, size_bytes, _, epilogue_us = groups
    # The bandwidth is printed in whole GB/s, so the tolerance is 1 GB/s plus a tenth of the size.
    error_bytes = abs(float(scaleup_gbytes_s) * float(kernel_us) * 1000 - float(size_bytes))
    if error_bytes > 1000 * float(kernel_us) + float(size_bytes) / 10:
        raise InconsistentResultError("its bandwidth and time do not give its bytes")
    metrics = {
        "kernel_us": kernel_us,
        "epilogue_us": epilogue_us,
        "so_gbytes_s": scaleout_gbytes_s,
        "su_gbytes_s": scaleup_gbytes_s,
    }
    dtype = None if phase.endswith("dispatch") else ""
    return [ParsedResult(_TEST_EP, " ".join(phase.split()), rank, metrics, dtype=dtype, settings={"ep": int(ep)})]


def _parse_engram_result(rank: str, ep: str, *groups: str) -> list[ParsedResult]:
    issue_us, wait_us, gbytes_s, size_mib, _, entry_bytes = groups
    metrics = {
        "gbytes_s": gbytes_s,
        "size_mib": size_mib,
        "time_us": str(float(issue_us) + float(wait_us)),
        "issue_us": issue_us,
        "wait_us": wait_us,
    }
    settings = {"ep": int(ep), "entry_bytes": int(entry_bytes)}
    return [ParsedResult(_TEST_ENGRAM, "engram", rank, metrics, settings=settings)]


BENCHMARK_FORMAT = BenchmarkFormat(
    keywords=("EP: 0/", "> Rank", "> Experts", "> Tokens", "> #SM", "use_fp8_dispatch="),
    results={_EP_RESULT: _parse_ep_result, _ENGRAM_RESULT: _parse_engram_result},
    result_start=r"[-*#@+]\s+EP:\s*\d|>\s+Rank\s*\d+/",
    settings=(
        r"> Ranks: <scaleout_ranks> x <scaleup_ranks>",
        r"> Experts: <topk>/<experts>",
        r"> Tokens: \d+ \(max: <tokens>\), hidden: <hidden>",
        r"> #SM: <sms>, #QPs: <qps>/",
    ),
    bandwidth_units={"gbytes_s": "GB/s", "so_gbytes_s": "GB/s (SO)", "su_gbytes_s": "GB/s (SU)"},
    fp8_line=r"Testing with .*?use_fp8_dispatch=(\w+)",
)
