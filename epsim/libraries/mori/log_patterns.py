"""What MORI prints when a run fails. Its kernels spin without a deadline, so it has no timeout line of its own."""

from epsim.libraries.log_patterns import Explanation, KnownMessage, LogPatterns
from epsim.libraries.shared import torch_log_patterns as torch

_MESSAGES = (
    KnownMessage(
        texts=("bytes in VMM heap. Hint: Increase via MORI_SHMEM_HEAP_SIZE",),
        role="cause",
        explanation=Explanation(
            id="mori-vmm-heap-too-small",
            message="MORI's buffers do not fit its virtual heap, or the GPU has no memory left to back it",
            check="Compare the buffers that `epsim run --library mori` reports with the heap, 16 GiB by default.",
            fix="Raise MORI_SHMEM_HEAP_SIZE, or lower max_num_inp_token_per_rank.",
        ),
    ),
    KnownMessage(
        texts=tuple(
            f"device detected but {name}.so not available at runtime" for name in ("libmlx5", "libbnxt_re", "libionic")
        ),
        role="cause",
        explanation=Explanation(
            id="mori-nic-library-missing",
            message="MORI found a NIC, but could not load its vendor's user-space library",
            check="Run ibv_devinfo in the same container, and look for the library with `ldconfig -p`.",
            fix="Install the library that the line names, in the version that matches the host's driver.",
        ),
    ),
    KnownMessage(
        texts=("Failed to auto-detect a valid GID on port", "Failed to query user-specified gid index"),
        role="cause",
        explanation=Explanation(
            id="mori-no-valid-gid",
            message="MORI found no usable address (GID) on a NIC's port",
            check="List the port's GIDs with show_gids. A RoCE port needs an IP address to have a routable one.",
            fix="Set MORI_IB_GID_INDEX to a valid entry, or unset it if it names an invalid one.",
        ),
    ),
    KnownMessage(
        texts=("RegisterRdmaMemoryRegion failed!", "ibv_reg_mr and dmabuf registration both failed"),
        role="cause",
        explanation=Explanation(
            id="mori-memory-registration-failed",
            message="the NIC could not register MORI's GPU memory",
            check="Try a small MORI_SHMEM_HEAP_SIZE. If that fails too, the NIC cannot reach GPU memory at all.",
            fix="Enable peer memory or dma-buf in the NIC's driver, raise `ulimit -l`, or use a smaller heap.",
        ),
    ),
    KnownMessage(
        texts=("[BNXT PollCq] CQE error:", "collapsed CQE error:"),
        role="cause",
        is_vague=True,
        explanation=Explanation(
            id="mori-rdma-request-failed",
            message="a request that one of MORI's kernels posted completed with an error",
            check="Read the status in the line. Exceeded retries mean a dead peer or a lossy path, and an access error"
            " means an address outside the heap.",
            fix=torch.READ_OTHER_LOGS,
        ),
    ),
    KnownMessage(
        texts=("not dispatch()'s returned out_idx",),
        role="cause",
        explanation=Explanation(
            id="mori-wrong-combine-indices",
            message="combine was given the indices of the received tokens. Before 7f28e9a, that silently corrupted"
            " the sums across nodes",
            check="Compare the rows of combine's `indices` with the number of tokens that this rank dispatched.",
            fix="Pass combine the same indices that were passed to dispatch.",
        ),
    ),
    KnownMessage(
        texts=("Memory access fault by GPU node",),
        role="secondary",
        explanation=Explanation(
            id="amd-memory-access-fault",
            message="a kernel on an AMD GPU accessed unmapped memory. The line does not say which kernel",
            check="Run with AMD_SERIALIZE_KERNEL=3 and no graphs to find the kernel.",
            fix="If it is MORI's, check that no batch exceeds max_num_inp_token_per_rank, and that every expert index"
            " is below the number of experts.",
        ),
    ),
)

LOG_PATTERNS = LogPatterns(messages=(*_MESSAGES, torch.WATCHDOG_TIMEOUT), package_names=("mori/", "mori::", "libmori"))
