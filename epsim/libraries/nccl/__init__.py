"""The baseline with no EP library: it exchanges counts, permutes the tokens, calls NCCL's all-to-all and unpermutes."""

from collections.abc import Iterator

from epsim.libraries.library import Library
from epsim.libraries.nccl import dispatch_combine
from epsim.libraries.nccl.buffer_sizes import buffer_bytes
from epsim.libraries.nccl.installed import INSTALLED
from epsim.libraries.nccl.options_and_features import NcclJob, Options
from epsim.libraries.nccl.rules import rules
from epsim.libraries.shared import nccl_transport, nccl_transport_rules


def _why_extrapolated(job: NcclJob) -> Iterator[str]:
    yield from nccl_transport_rules.why_extrapolated(job)
    if job.options.permute or not job.workload.cached_handle:
        yield "only NCCL's all-to-all itself was measured, and not the count exchange or the permutations around it"


LIBRARY = Library(
    name="nccl",
    title="A plain NCCL all-to-all",
    versions=nccl_transport.VERSIONS,
    vendors=("nvidia", "amd"),
    options=Options,
    features=nccl_transport.TransportFeatures,
    apply_defaults=lambda job: nccl_transport.choose_transports(job).fill_dtype("bf16"),
    rules=rules,
    env_variables=(*nccl_transport.ENV_VARIABLES, "NCCL_PXN_DISABLE"),
    gpu_rings_doorbell=False,
    variants={"alltoall_perf": {"options": {"permute": False}, "features": nccl_transport.BENCHMARK_FEATURES}},
    buffer_bytes=buffer_bytes,
    modes_share_kernels=True,
    sorts_by_expert=("low_latency", "normal"),
    protocols={"normal": dispatch_combine.build_protocol, "low_latency": dispatch_combine.build_protocol},
    why_extrapolated=_why_extrapolated,
    installed=INSTALLED,
)
