"""The baseline with no EP library: it exchanges counts, permutes the tokens, calls NCCL's all-to-all and unpermutes."""

from epsim.libraries.library import Library
from epsim.libraries.log_patterns import LogPatterns
from epsim.libraries.nccl import dispatch_combine
from epsim.libraries.nccl.buffer_sizes import buffer_bytes
from epsim.libraries.nccl.installed import INSTALLED
from epsim.libraries.nccl.options_and_features import Features, Options
from epsim.libraries.nccl.rules import rules
from epsim.libraries.shared.torch_log_patterns import WATCHDOG_TIMEOUT

LIBRARY = Library(
    name="nccl",
    title="A plain NCCL all-to-all",
    versions=("2.27.3", "2.30.7"),
    options=Options,
    features=Features,
    apply_defaults=lambda job: job.fill_dtype("bf16"),
    rules=rules,
    env_variables=("NCCL_IB_DISABLE", "NCCL_MNNVL_ENABLE"),
    gpu_rings_doorbell=False,
    buffer_bytes=buffer_bytes,
    protocols={"normal": dispatch_combine.build_protocol, "low_latency": dispatch_combine.build_protocol},
    log_patterns=LogPatterns(messages=(WATCHDOG_TIMEOUT,)),
    installed=INSTALLED,
)
