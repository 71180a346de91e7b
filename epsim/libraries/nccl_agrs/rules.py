"""The rules of dispatch by all-gather. It has no limit of its own, except that every rank must hold all tokens."""

from epsim.libraries.nccl_agrs.buffer_sizes import buffer_bytes
from epsim.libraries.nccl_agrs.options_and_features import AgRsJob
from epsim.libraries.nccl_agrs.rings import find_hops
from epsim.libraries.rule import Rules
from epsim.libraries.shared import gpu_rules, nccl_known_bugs, nccl_transport_rules, workload_rules

_calls = Rules[AgRsJob]("Calls", source="the caller, which gives every rank the same number of experts")

_calls.add_shared(nccl_transport_rules.make_reachability_rule(lambda job: find_hops(job)[:2]))
_calls.add_shared(workload_rules.check_ep_divides_experts)
gpu_rules.add_memory_rule(_calls, gpu_rules.torch_out_of_memory, buffer_bytes, lambda job: 0)

rules = [*nccl_transport_rules.rules, *_calls, *nccl_known_bugs.bugs]
