"""NCCL EP, NVIDIA's dispatch and combine on NCCL's device API.

Version 0.1.0 is `contrib/nccl_ep/` in NVIDIA/nccl at 5067397. Version 0.2.0 is taken to be that with the fixes that
NVIDIA/nccl-extensions had at 44d2de0. Mode `normal` is its high-throughput algorithm.
"""

from epsim.libraries.library import Library
from epsim.libraries.nccl_ep import low_latency_dispatch_combine, normal_dispatch_combine
from epsim.libraries.nccl_ep.buffer_sizes import buffer_bytes
from epsim.libraries.nccl_ep.defaults import apply_defaults
from epsim.libraries.nccl_ep.log_patterns import LOG_PATTERNS
from epsim.libraries.nccl_ep.options_and_features import Features, Options
from epsim.libraries.nccl_ep.rules import RULES
from epsim.libraries.nccl_ep.unmeasured_settings import why_extrapolated
from epsim.libraries.shared import nccl_gin

_PROXY = {"NCCL_GIN_TYPE": str(nccl_gin.GIN_TYPES["proxy"])}

LIBRARY = Library(
    name="nccl-ep",
    title="NVIDIA's NCCL EP, over NCCL's device API",
    versions=("0.1.0", "0.2.0"),
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=("too-many-domains", "domain-experts-not-multiple-of-4", "dispatch-exceeds-shared-memory"),
    mode_limit_rule_ids=("unsupported-hidden", "topk-too-large"),
    mode_only_options={
        "low_latency": ("layout", "rdma_buffer_size", "send_only", "enable_mask"),
        "normal": ("max_recv_tokens_per_rank", "num_qp_per_rank", "uses_windows"),
    },
    env_variables=(
        *nccl_gin.ENV_VARIABLES,
        "NCCL_CUMEM_ENABLE",
        "NCCL_EP_TIMEOUT_MS",
        "NCCL_MNNVL_ENABLE",
        "NCCL_MULTI_RANK_GPU_ENABLE",
        "NCCL_WIN_ENABLE",
    ),
    env_prefixes=("NCCL_EP_",),
    has_receive_hook=True,
    sorts_by_expert=("low_latency",),
    variants={
        "gin-proxy": {"env": _PROXY},
        "gin-proxy-2-threads": {"env": _PROXY | {"NCCL_GIN_PROXY_NTHREADS": "2"}},
        "rank-major": {"options": {"layout": "rank_major"}},
    },
    casts_tokens=lambda job: job.workload.mode == "low_latency",
    unmodelled_rule_ids=("untested-gpu",),
    buffer_bytes=buffer_bytes,
    protocols={
        "normal": normal_dispatch_combine.build_protocol,
        "low_latency": low_latency_dispatch_combine.build_protocol,
    },
    why_extrapolated=why_extrapolated,
    log_patterns=LOG_PATTERNS,
)
