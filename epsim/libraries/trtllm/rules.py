"""What the one-sided all-to-all needs by its design. Its source was not read, so no error line is known."""

from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules, nvlink_domains
from epsim.libraries.trtllm.buffers import buffer_bytes
from epsim.libraries.trtllm.settings import TrtllmJob

rules = Rules[TrtllmJob]("Workspace and calls", source="TensorRT-LLM's design: it stores straight into a peer's buffer")


@rules.add(
    "needs-one-nvlink-domain",
    verbatim,
    "",
    fix="Keep ep within one NVLink domain, or use a library that has an RDMA path.",
    inferred=True,
)
def _(job: TrtllmJob) -> str | None:
    """NVLink joins all ranks."""
    pair = nvlink_domains.first_split(job.topology.nvlink_domain, job.workload.ep)
    return f"it sends only over NVLink, which does not join ranks {pair[0]} and {pair[1]}" if pair else None


@rules.add("mnnvl-without-imex", verbatim, "", fix=f"{common_rules.IMEX_FIX}.", inferred=True)
def _(job: TrtllmJob) -> str | None:
    """There is an IMEX channel where NVLink spans hosts."""
    return common_rules.nvlink_without_imex(job)


rules.adopt(common_rules.experts_divide, inferred=True)
# The experts read and write in the workspace.
rules.adopt(common_rules.fits_gpu(buffer_bytes, lambda _: 0), inferred=True)
rules.adopt(common_rules.tokens_fit, inferred=True)
