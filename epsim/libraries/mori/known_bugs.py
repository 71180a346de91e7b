"""The known bugs of MORI's release 1.2.2. The commit that epsim models has their fixes, and the same version."""

from epsim.libraries.known_bug import KnownBugs
from epsim.libraries.mori import kernel_config
from epsim.libraries.mori.options_and_features import MoriJob

bugs = KnownBugs[MoriJob]()


@bugs.add(
    "combine-takes-received-indices",
    "MORI's release 1.2.2 lets combine take the indices that dispatch returned. A caller that passes those gets"
    " silently corrupt sums across nodes",
    feature="checks_combine_indices",
    fix="Pass combine the same indices as dispatch, or use MORI 7f28e9a1 or later, which refuses others.",
    source="ROCm/mori issue 475 and PR 546 (7f28e9a1)",
)
def check_kernels_are_intranode(job: MoriJob) -> str | None:
    """The kernels are not those for several nodes."""
    is_affected = kernel_config.is_internode(job) and kernel_config.num_nodes(job) > 1
    return f"the kernels are {job.options.kernel_type}" if is_affected else None
