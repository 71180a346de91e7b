"""The MORI-EP jobs whose times no fitted measurement covers."""

from collections.abc import Iterator

from epsim.libraries.mori import kernel_config
from epsim.libraries.mori.defaults import launch_defaults
from epsim.libraries.mori.options_and_features import MoriJob

_MOST_LOW_LATENCY_TOKENS = 256


def why_extrapolated(job: MoriJob) -> Iterator[str]:
    kernel_type = job.options.kernel_type
    if kernel_type == "IntraNodeLL":
        yield "MORI's IntraNodeLL dispatch takes its constants from measurements of IntraNode"
    if kernel_config.is_internode(job) and kernel_config.num_nodes(job) == 1:
        yield f"MORI's {kernel_type} was measured only across nodes"
    if kernel_type == "InterNodeV1LL" and job.workload.tokens > _MOST_LOW_LATENCY_TOKENS:
        yield f"MORI's {kernel_type} was measured with at most {_MOST_LOW_LATENCY_TOKENS} tokens per rank"
    if changed := [name for name, value in launch_defaults(job).items() if getattr(job.options, name) != value]:
        yield f"MORI's measurements are mostly of tuned launches, so they do not show the effect of {changed[0]}"
    if job.workload.dispatch_dtype == "nvfp4":
        yield "MORI's FP4 dispatch was not measured, and its scales are sized as NVFP4's"
