"""The baseline: a count exchange, a permute, NCCL's all-to-all and an unpermute."""

from epsim.libraries.library import Library
from epsim.libraries.nccl import program
from epsim.libraries.nccl.buffers import buffer_bytes
from epsim.libraries.nccl.rules import rules
from epsim.libraries.nccl.settings import Features, Options

LIBRARY = Library(
    name="nccl",
    title="A plain NCCL all-to-all",
    versions=("2.27.3", "2.30.7"),
    options=Options,
    features=Features,
    apply_defaults=lambda job: job.fill_dtype("bf16"),
    rules=rules,
    variables=("NCCL_IB_DISABLE", "NCCL_MNNVL_ENABLE"),
    buffer_bytes=buffer_bytes,
    protocols={"normal": program.protocol, "low_latency": program.protocol},
)
