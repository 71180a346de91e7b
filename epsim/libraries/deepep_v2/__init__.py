"""DeepEP V2: the `ElasticBuffer` class, which communicates over NCCL's windows and GIN.

The model follows 2.1.0 (dd758ca) and 2.5.0 (SGLang's wheel sgl-deep-ep-v25 0.1.0rc0), which calls it `EPBuffer`.
"""

from epsim.libraries.deepep_v2 import dispatch_combine, engram_fetch, scale_out
from epsim.libraries.deepep_v2.benchmark_scripts import BENCHMARK_FORMAT
from epsim.libraries.deepep_v2.buffer_sizes import buffer_bytes
from epsim.libraries.deepep_v2.defaults import apply_defaults
from epsim.libraries.deepep_v2.gpu_backend_settings import GPU_BACKEND_SETTINGS
from epsim.libraries.deepep_v2.log_patterns import LOG_PATTERNS
from epsim.libraries.deepep_v2.options_and_features import Features, Options
from epsim.libraries.deepep_v2.rules import RULES
from epsim.libraries.library import Library
from epsim.libraries.shared import nccl_gin

_UNORDERED = {"features": {"unordered_kernels": True}}

LIBRARY = Library(
    name="deepep-v2",
    title="DeepEP V2, over NCCL",
    versions=("2.1.0", "2.5.0"),
    default_version=lambda gpu: "2.1.0",
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=(
        "pcie-gpu-limit",
        "unequal-domains",
        "too-many-ranks",
        "too-few-threads",
        "too-many-domains",
        "domain-too-large",
    ),
    env_variables=(
        *nccl_gin.ENV_VARIABLES,
        "EP_DISABLE_GIN",
        "NCCL_CUMEM_ENABLE",
        "NCCL_GDAKI_FORCE_MCST",
        "NCCL_GIN_GDAKI_NIC_HANDLER",
        "NCCL_IB_DATA_DIRECT",
        "NCCL_MNNVL_ENABLE",
        "NCCL_MULTI_RANK_GPU_ENABLE",
        "NCCL_SYM_GIN_KERNELS_ENABLE",
        "NCCL_WIN_ENABLE",
    ),
    env_prefixes=("EP_",),
    python_package="deep_ep",
    variants={
        "amazon-fork": _UNORDERED,
        "amazon-fork-gin-proxy": {**_UNORDERED, "env": {"NCCL_GIN_TYPE": "2"}},
        "v2.5-port": {**_UNORDERED, "version": "2.5.0"},
    },
    unmodelled_rule_ids=("untested-gpu",),
    buffer_bytes=buffer_bytes,
    modes_share_kernels=True,
    protocols={
        "normal": dispatch_combine.build_protocol,
        "low_latency": dispatch_combine.build_protocol,
        "engram": engram_fetch.build_protocol,
    },
    why_extrapolated=scale_out.why_extrapolated,
    log_patterns=LOG_PATTERNS,
    benchmarks=BENCHMARK_FORMAT,
    gpu=GPU_BACKEND_SETTINGS,
)
