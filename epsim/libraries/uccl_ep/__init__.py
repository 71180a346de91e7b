"""UCCL-EP: DeepEP V1's interface and kernels, with CPU threads in place of IBGDA.

The model follows `ep/` of uccl-project/uccl at da914a2, which calls itself 0.1.1.
"""

from epsim.libraries.library import Library
from epsim.libraries.uccl_ep import dispatch_combine
from epsim.libraries.uccl_ep.benchmark_sweeps import BENCHMARK_FORMAT
from epsim.libraries.uccl_ep.buffer_sizes import buffer_bytes
from epsim.libraries.uccl_ep.defaults import apply_defaults
from epsim.libraries.uccl_ep.log_patterns import LOG_PATTERNS
from epsim.libraries.uccl_ep.options_and_features import OPTIONS_OF_MODE, Features, Options
from epsim.libraries.uccl_ep.rules import RULES
from epsim.libraries.uccl_ep.unmeasured_settings import why_extrapolated

LIBRARY = Library(
    name="uccl-ep",
    title="UCCL-EP: DeepEP V1's kernels over a CPU proxy",
    versions=("0.1.1",),
    vendors=("nvidia", "amd"),
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=(
        "no-default-config",
        "pcie-gpu-limit",
        "too-many-ranks",
        "ranks-not-multiple-of-8",
        "unsupported-ranks",
        "unsupported-node-count",
        "token-reaches-too-many-nodes",
        "combine-ring-not-divisible",
        "rank-overflows-immediate",
        "rank-overflows-command",
    ),
    mode_limit_rule_ids=("unsupported-hidden", "topk-too-large", "too-few-warps"),
    mode_only_options=OPTIONS_OF_MODE,
    env_variables=(
        "UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC",
        "UCCL_IB_MAX_INFLIGHT_BYTES",
        "UCCL_IB_MAX_INFLIGHT_LOW_LATENCY",
        "UCCL_IB_MAX_INFLIGHT_NORMAL",
    ),
    env_prefixes=("UCCL_",),
    python_package="uccl",
    gpu_rings_doorbell=False,
    has_receive_hook=True,
    sorts_by_expert=("low_latency",),
    casts_tokens=lambda job: job.workload.mode == "low_latency",
    unmodelled_rule_ids=("nvlink-check-skipped",),
    buffer_bytes=buffer_bytes,
    protocols=dict.fromkeys(("normal", "low_latency"), dispatch_combine.build_protocol),
    why_extrapolated=why_extrapolated,
    log_patterns=LOG_PATTERNS,
    benchmarks=BENCHMARK_FORMAT,
)
