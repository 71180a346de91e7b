"""The defaults that the benchmark scripts of DeepEP V1 and V2 have in common."""

from typing import Any

from epsim.libraries.benchmark_format import ScenarioKeys

DEFAULT_HIDDEN, DEFAULT_TOPK, DEFAULT_EXPERTS, DEFAULT_TOKENS = 7168, 8, 256, 4096


def default_experts(ep: int) -> int:
    """Returns the default number of experts, rounded so that every rank has the same number and at least one."""
    return max(DEFAULT_EXPERTS // ep, 1) * ep


def hard_coded_keys(known: ScenarioKeys) -> dict[str, Any]:
    """Returns the keys for how every script runs: it reuses its handle, and by default selects experts uniformly."""
    return {"workload.routing": known.get("workload.routing", "uniform"), "workload.cached_handle": True}
