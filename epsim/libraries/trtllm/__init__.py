"""TensorRT-LLM's one-sided all-to-all over NVLink. The model follows measurements of version 1.3.0rc10."""

from epsim.libraries.library import Library
from epsim.libraries.trtllm import program
from epsim.libraries.trtllm.buffers import buffer_bytes
from epsim.libraries.trtllm.rules import rules
from epsim.libraries.trtllm.settings import Features, Options

LIBRARY = Library(
    name="trtllm",
    title="TensorRT-LLM's one-sided all-to-all over NVLink",
    versions=("1.3.0rc10",),
    options=Options,
    features=Features,
    apply_defaults=lambda job: job.fill_dtype("fp8" if job.topology.gpu.sm_version >= 89 else "bf16"),
    rules=rules,
    limits_ep=("needs-one-nvlink-domain",),
    buffer_bytes=buffer_bytes,
    protocols={"normal": program.protocol, "low_latency": program.protocol},
)
