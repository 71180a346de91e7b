"""TensorRT-LLM's one-sided all-to-all over NVLink. The model follows measurements of version 1.3.0rc10."""

from epsim.libraries.library import Library
from epsim.libraries.trtllm import dispatch_combine
from epsim.libraries.trtllm.buffer_sizes import buffer_bytes
from epsim.libraries.trtllm.log_patterns import LOG_PATTERNS
from epsim.libraries.trtllm.options_and_features import Features, Options, apply_defaults
from epsim.libraries.trtllm.rules import ONE_BLOCK_PER_TOKEN, bugs, rules

LIBRARY = Library(
    name="trtllm",
    title="TensorRT-LLM's one-sided all-to-all over NVLink",
    versions=("1.3.0rc10",),
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=[*rules, *bugs],
    ep_limit_rule_ids=("needs-one-nvlink-domain", "too-many-ranks"),
    env_variables=(ONE_BLOCK_PER_TOKEN,),
    variants={"nvlink-one-sided": {}},
    buffer_bytes=buffer_bytes,
    modes_share_kernels=True,
    log_patterns=LOG_PATTERNS,
    protocols={"normal": dispatch_combine.build_protocol, "low_latency": dispatch_combine.build_protocol},
)
