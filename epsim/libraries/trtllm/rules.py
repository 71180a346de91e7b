"""The rules of TensorRT-LLM's one-sided all-to-all.

They are inferred from its design. Its source was not read, so no error line is known.
"""

from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules, workload_rules
from epsim.libraries.trtllm.buffer_sizes import buffer_bytes
from epsim.libraries.trtllm.options_and_features import TrtllmJob

rules = Rules[TrtllmJob]("Workspace and calls", source="TensorRT-LLM's design: it stores straight into a peer's buffer")


@rules.add(
    "needs-one-nvlink-domain",
    verbatim,
    "",
    fix="Keep ep within one NVLink domain, or use a library that has an RDMA path.",
    inferred=True,
)
def check_ranks_share_one_nvlink_domain(job: TrtllmJob) -> str | None:
    """NVLink joins all ranks."""
    pair = connectivity.first_split_pair(job.topology.nvlink_domain, job.workload.ep)
    return f"it sends only over NVLink, which does not join ranks {pair[0]} and {pair[1]}" if pair else None


@rules.add("mnnvl-without-imex", verbatim, "", fix=f"{nvlink_rules.IMEX_FIX}.", inferred=True)
def check_mnnvl_has_imex_channel(job: TrtllmJob) -> str | None:
    """There is an IMEX channel where NVLink spans hosts."""
    return nvlink_rules.missing_imex_problem(job)


rules.add_shared(workload_rules.check_ep_divides_experts, inferred=True)
# The experts read and write in the workspace, so they need no tensor of their own.
rules.add_shared(gpu_rules.make_memory_rule(buffer_bytes, lambda _: 0), inferred=True)
rules.add_shared(workload_rules.check_tokens_are_at_most_max_tokens, inferred=True)
