"""The errors that PyTorch reports after a kernel has failed or a collective has timed out, whatever the library."""

from epsim.libraries.log_patterns import Explanation, KnownMessage

READ_OTHER_LOGS = "Give epsim the logs of all nodes, because the first error is usually in another node's log."

KERNEL_ERRORS = (
    KnownMessage(
        texts=("an illegal memory access was encountered",),
        role="secondary",
        explanation=Explanation(
            id="illegal-memory-access",
            message="a kernel made a bad access. CUDA reports it late, so it need not be the kernel that the line "
            "names",
            check="Run with CUDA_LAUNCH_BLOCKING=1 and no CUDA graphs, or under compute-sanitizer, to find the kernel.",
            fix="If the kernel is DeepEP's, check that IBGDA started (NVSHMEM_DEBUG=INFO) and that the buffers are as "
            "large as its size hints.",
        ),
    ),
    KnownMessage(
        texts=("unspecified launch failure",),
        role="secondary",
        explanation=Explanation(
            id="kernel-trapped",
            message="a kernel trapped, as DeepEP's do after a timeout or a failed assertion",
            check="Look on standard output for the line that the kernel printed before it trapped.",
            fix=READ_OTHER_LOGS,
        ),
    ),
)

WATCHDOG_TIMEOUT = KnownMessage(
    texts=("Watchdog caught collective operation timeout",),
    role="secondary",
    is_from_waiting_rank=True,
    explanation=Explanation(
        id="collective-never-joined",
        message="an NCCL collective waited for a rank that never came: it was not started, died, or is in another call",
        check="Compare RANK and WORLD_SIZE on each node, then each rank's SeqNum and OpType.",
        fix="Give each node its own RANK, and make the same collective calls in the same order on every rank.",
    ),
)
