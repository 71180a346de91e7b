"""The rules of a plain NCCL all-to-all. There are few, since NCCL itself runs nearly anywhere."""

from epsim.libraries.known_bug import KnownBugs, LogEvidence
from epsim.libraries.nccl.buffer_sizes import buffer_bytes
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.nccl.pxn import last_hops
from epsim.libraries.rule import Rules
from epsim.libraries.shared import gpu_rules, nccl_known_bugs, nccl_transport_rules, workload_rules

_calls = Rules[NcclJob]("Calls", source="the caller, which gives every rank the same number of experts")

_calls.add_shared(nccl_transport_rules.make_reachability_rule(last_hops))
_calls.add_shared(workload_rules.check_ep_divides_experts)
gpu_rules.add_memory_rule(
    _calls, gpu_rules.torch_out_of_memory, buffer_bytes, lambda job: job.workload.tokens * job.workload.topk
)


_bugs = KnownBugs[NcclJob](version_keys=nccl_known_bugs.VERSION_KEYS)


@_bugs.add(
    "wide-all-to-all-hang",
    "NCCL before 2.26.5 can hang in an all-to-all of over 80 ranks on Blackwell with multi-node NVLink",
    feature="has_work_fifo_fix",
    fixed_in="2.26.5",
    fix="Use NCCL 2.26.5 or later, or at most 80 ranks.",
    source="NCCL 3000e3c7, which works around it, and 72d24320, which fixes it",
    in_logs=LogEvidence(
        explains=nccl_known_bugs.WATCHDOG_LINE,
        check="See whether the collective that timed out is an all-to-all, and whether it finishes on 80 ranks.",
        requires={"workload.ep": ">80"},
    ),
)
def check_mnnvl_ep_is_at_most_80(job: NcclJob) -> str | None:
    """`ep` is at most 80 on Blackwell with multi-node NVLink."""
    topology, ep = job.topology, job.workload.ep
    uses_mnnvl = topology.nvlink_spans_nodes and job.stack.env_flag("NCCL_MNNVL_ENABLE", default=True)
    return f"this has {ep} ranks" if ep > 80 and uses_mnnvl and topology.gpu.sm_version >= 100 else None


rules = [*nccl_transport_rules.rules, *_calls, *nccl_known_bugs.bugs, *_bugs]
