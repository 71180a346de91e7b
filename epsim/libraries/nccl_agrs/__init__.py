"""The default of vLLM and SGLang: every rank gathers all tokens, and a reduce-scatter sums the experts' results."""

from collections.abc import Iterator

from epsim.libraries.library import Library
from epsim.libraries.nccl_agrs import dispatch_combine
from epsim.libraries.nccl_agrs.buffer_sizes import buffer_bytes
from epsim.libraries.nccl_agrs.installed import INSTALLED
from epsim.libraries.nccl_agrs.options_and_features import AgRsJob, Options
from epsim.libraries.nccl_agrs.rules import rules
from epsim.libraries.shared import nccl_transport, nccl_transport_rules

_NCCL_TESTS = {"options": {"gather_topk": False}, "features": nccl_transport.BENCHMARK_FEATURES}
_ALL_REDUCE_TEST = _NCCL_TESTS | {"options": {"gather_topk": False, "use_reduce_scatter": False}}


def _apply_defaults(job: AgRsJob) -> AgRsJob:
    job = job.fill_options(use_reduce_scatter=job.options.dp_padding_mode == "max_len")
    return nccl_transport.choose_transports(job).fill_dtype("bf16")


def _why_extrapolated(job: AgRsJob) -> Iterator[str]:
    yield from nccl_transport_rules.why_extrapolated(job)
    if job.options.dp_padding_mode == "sum_len" or not job.options.use_reduce_scatter:
        yield "no all-reduce was measured. It is modelled as a ring, and a tree, NVLS or a custom kernel may be faster"
    if job.workload.ep == job.topology.num_nodes > 2:
        yield "with one GPU per node NCCL may use its PAT algorithm, which has fewer steps than the ring modelled here"


LIBRARY = Library(
    name="nccl-agrs",
    title="NCCL's all-gather and reduce-scatter, the default of vLLM and SGLang",
    versions=nccl_transport.VERSIONS,
    vendors=("nvidia", "amd"),
    options=Options,
    features=nccl_transport.TransportFeatures,
    apply_defaults=_apply_defaults,
    rules=rules,
    env_variables=(*nccl_transport.ENV_VARIABLES, "NCCL_PROTO"),
    gpu_rings_doorbell=False,
    variants={"all_gather_perf": _NCCL_TESTS, "reduce_scatter_perf": _NCCL_TESTS, "all_reduce_perf": _ALL_REDUCE_TEST},
    buffer_bytes=buffer_bytes,
    modes_share_kernels=True,
    ignores_routing=True,
    protocols={"normal": dispatch_combine.build_protocol, "low_latency": dispatch_combine.build_protocol},
    why_extrapolated=_why_extrapolated,
    installed=INSTALLED,
)
