"""NVIDIA's `HybridEPBuffer`, from DeepEP's hybrid-ep branch at 94a9f8f. It is unrelated to V2's hybrid mode."""

from epsim.libraries.hybrid_ep import dispatch_combine
from epsim.libraries.hybrid_ep.buffer_sizes import buffer_bytes
from epsim.libraries.hybrid_ep.defaults import apply_defaults
from epsim.libraries.hybrid_ep.gpu_backend_settings import GPU_BACKEND_SETTINGS
from epsim.libraries.hybrid_ep.log_patterns import LOG_PATTERNS
from epsim.libraries.hybrid_ep.options_and_features import Features, Options
from epsim.libraries.hybrid_ep.rules import RULES
from epsim.libraries.library import Library

LIBRARY = Library(
    name="hybrid-ep",
    title="NVIDIA's HybridEP, a branch of DeepEP",
    versions=("1.2.1",),
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=(
        "unequal-domains",
        "domain-too-large",
        "domain-experts-not-multiple-of-4",
        "too-many-tokens-across-domains",
    ),
    env_variables=(
        "HYBRID_EP_MULTINODE",
        "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",
        "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API",
        "NUM_OF_TOKENS_PER_CHUNK_DISPATCH_API",
        "USE_MNNVL",
    ),
    env_prefixes=("HYBRID_EP_", "NUM_OF_HYBRID_EP_"),
    other_host_variables=("USE_MNNVL",),
    python_package="deep_ep",
    unmodelled_rule_ids=("untested-gpu",),
    buffer_bytes=buffer_bytes,
    modes_share_kernels=True,
    protocols={"normal": dispatch_combine.build_protocol, "low_latency": dispatch_combine.build_protocol},
    log_patterns=LOG_PATTERNS,
    gpu=GPU_BACKEND_SETTINGS,
)
