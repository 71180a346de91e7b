"""DeepEP V1: the `Buffer` class, which communicates over NVSHMEM.

The model follows tag v1.2.1 (9af0e0d) and the legacy code in 2.1.0 (dd758ca).
"""

from epsim.libraries.deepep_v1 import low_latency_dispatch_combine, normal_dispatch_combine
from epsim.libraries.deepep_v1.benchmark_lines import BENCHMARK_FORMAT
from epsim.libraries.deepep_v1.buffer_sizes import buffer_bytes
from epsim.libraries.deepep_v1.defaults import apply_defaults
from epsim.libraries.deepep_v1.gpu_backend_settings import GPU_BACKEND_SETTINGS
from epsim.libraries.deepep_v1.installed import INSTALLED
from epsim.libraries.deepep_v1.log_patterns import LOG_PATTERNS
from epsim.libraries.deepep_v1.options_and_features import OPTIONS_OF_MODE, Features, Options
from epsim.libraries.deepep_v1.rules import RULES
from epsim.libraries.deepep_v1.unmeasured_settings import why_extrapolated
from epsim.libraries.library import Library

LIBRARY = Library(
    name="deepep-v1",
    title="DeepEP V1, over NVSHMEM",
    versions=("1.2.1", "2.1.0"),
    default_version=lambda gpu: "2.1.0" if gpu.sm_version >= 90 else "1.2.1",
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=(
        "no-default-config",
        "caller-refuses-internode",
        "pcie-gpu-limit",
        "too-many-ranks",
        "ranks-not-multiple-of-8",
        "needs-nvshmem",
        "unsupported-ranks",
        "unsupported-node-count",
        "token-reaches-too-many-nodes",
        "combine-ring-not-divisible",
        "hidden-not-multiple-of-256",
    ),
    mode_limit_rule_ids=("needs-nvshmem", "unsupported-hidden", "topk-too-large", "too-many-experts-per-sm"),
    mode_only_options=OPTIONS_OF_MODE,
    env_variables=(
        "CUDA_VISIBLE_DEVICES",
        "DISABLE_AGGRESSIVE_PTX_INSTRS",
        "DISABLE_SM90_FEATURES",
        "EP_NUM_TOPK_IDX_BITS",
        "NVSHMEM_DISABLE_MNNVL",
        "NVSHMEM_ENABLE_NIC_PE_MAPPING",
        "NVSHMEM_HCA_LIST",
        "NVSHMEM_HCA_PE_MAPPING",
        "NVSHMEM_HCA_PREFIX",
        "NVSHMEM_IBGDA_NIC_HANDLER",
        "NVSHMEM_QP_DEPTH",
        "NVSHMEM_REMOTE_TRANSPORT",
        "TOPK_IDX_BITS",
        "TORCH_CUDA_ARCH_LIST",
    ),
    env_prefixes=("EP_",),
    other_host_variables=("DISABLE_SM90_FEATURES",),
    python_package="deep_ep",
    has_receive_hook=True,
    has_single_batch_overlap=True,
    sorts_by_expert=("low_latency",),
    variants={
        "nvshmem": {},
        "pcie-all-via-nic": {"options": {"allow_nvlink_for_normal_mode": False}},
        # `test_internode.py` uses 24 SMs, and its sweep avoids the small default chunks, which overload the proxy.
        "nvshmem-libfabric": {
            "features": {"efa_patch": True},
            "options": {"num_sms": 24, "num_max_rdma_chunked_send_tokens": 16},
        },
    },
    casts_tokens=lambda job: job.workload.mode == "low_latency",
    buffer_bytes=buffer_bytes,
    protocols={
        "normal": normal_dispatch_combine.build_protocol,
        "low_latency": low_latency_dispatch_combine.build_protocol,
    },
    why_extrapolated=why_extrapolated,
    log_patterns=LOG_PATTERNS,
    benchmarks=BENCHMARK_FORMAT,
    gpu=GPU_BACKEND_SETTINGS,
    installed=INSTALLED,
)
