"""The rules of a plain NCCL all-to-all. There are few, since NCCL itself runs nearly anywhere."""

from epsim.libraries.nccl.buffer_sizes import buffer_bytes
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.nccl.pxn import last_hops
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import gpu_rules, nccl_transport_rules, workload_rules

_calls = Rules[NcclJob]("Calls", source="the caller, which gives every rank the same number of experts")

_calls.add_shared(nccl_transport_rules.make_reachability_rule(last_hops))
_calls.add_shared(workload_rules.check_ep_divides_experts)
gpu_rules.add_memory_rule(
    _calls, gpu_rules.torch_out_of_memory, buffer_bytes, lambda job: job.workload.tokens * job.workload.topk
)


@_calls.add(
    "wide-all-to-all-hang",
    verbatim,
    "",
    fix="Use NCCL 2.26.5 or later, or at most 80 ranks.",
    source="NCCL 3000e3c7, which works around it, and 72d24320, which fixes it",
    severity="warning",
)
def check_mnnvl_ep_is_at_most_80(job: NcclJob) -> str | None:
    """Before NCCL 2.26.5, `ep` is at most 80 on Blackwell with multi-node NVLink."""
    topology, ep = job.topology, job.workload.ep
    uses_mnnvl = topology.nvlink_spans_nodes and job.stack.env_flag("NCCL_MNNVL_ENABLE", default=True)
    if job.features.has_work_fifo_fix or ep <= 80 or not uses_mnnvl or topology.gpu.sm_version < 100:
        return None
    return f"NCCL before 2.26.5 can hang in an all-to-all of over 80 ranks with multi-node NVLink, and this has {ep}"


rules = [*nccl_transport_rules.rules, *_calls]
