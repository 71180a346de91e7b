"""Lines from below the libraries: NVSHMEM's transports, the driver and the launcher.

No scenario can bring these about, so no rule holds them. What a library itself checks is never listed here.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Symptom:
    id: str
    texts: tuple[str, ...]
    role: Literal["cause", "warning", "echo"]
    """A warning also appears in runs that work. An echo follows a failure elsewhere, and is a cause only alone."""
    message: str
    check: str
    fix: str


GID_FIX = "On RoCE set NVSHMEM_IB_GID_INDEX to a routable RoCE v2 entry, and NVSHMEM_HCA_LIST to the compute NICs."
GID_CHECK = "Run ib_write_bw between the two nodes' NICs with the same GID index; show_gids lists them."
_OTHER_LOGS = "Give epsim the logs of all nodes: the first error is usually in another's."

SYMPTOMS = (
    Symptom(
        id="nic-name-filtered",
        texts=("is not supported (expected HCA interface", "is not enumerated as an mlx5 device"),
        role="warning",
        message="NVSHMEM skips NICs whose names do not begin with NVSHMEM_HCA_PREFIX, which is mlx5 by default",
        check="Compare the names from `ibv_devinfo -l` with the prefix. It matters only if the compute NICs differ.",
        fix="Set NVSHMEM_HCA_PREFIX to the NICs' prefix, or to nothing.",
    ),
    Symptom(
        id="cpu-rings-doorbell",
        texts=("cudaHostRegister with IoMemory failed",),
        role="warning",
        message="the GPU cannot map the NIC's doorbell, so NVSHMEM falls back to the CPU, on which DeepEP may hang",
        check="`epsim probe` shows peer_mapping_override and stream_mem_ops.",
        fix="Let the GPU ring: set the driver's PeerMappingOverride=1 and EnableStreamMemOPs=1.",
    ),
    Symptom(
        id="nic-lacks-atomics",
        texts=("does not support all necessary atomic operations",),
        role="warning",
        message="NVSHMEM skips a NIC that lacks the atomics that it needs",
        check="`mlxconfig query` shows PCI_ATOMIC_MODE.",
        fix="Set the firmware's PCI_ATOMIC_MODE to 4.",
    ),
    Symptom(
        id="nic-buffer-memory",
        texts=("cannot allocate buffer on the specified memory type",),
        role="warning",
        message="IBGDA cannot place its queues in GPU memory, so NVSHMEM skips that NIC",
        check="`epsim probe` shows the peer-memory module and the driver's settings.",
        fix="Enable DMA-BUF or nvidia_peermem, and PeerMappingOverride=1.",
    ),
    Symptom(
        id="uar-exhausted",
        texts=("cannot allocate mlx5dv_devx_uar",),
        role="cause",
        message="the NIC has no doorbell pages (UARs) left for NVSHMEM's QPs",
        check="Start it without the NIC's other users, such as UCX or NIXL threads; then it should pass.",
        fix="Give the other users fewer threads, or lower num_qps_per_rank.",
    ),
    Symptom(
        id="peer-address-unroutable",
        texts=("Unable to create ah", "ibv_modify_qp failed", "IBV_WC_RETRY_EXC_ERR"),
        role="cause",
        message="a NIC cannot reach its peer's address: a wrong GID, a NIC on another network, or a port that is down",
        check=GID_CHECK,
        fix=GID_FIX,
    ),
    Symptom(
        id="illegal-memory-access",
        texts=("an illegal memory access was encountered",),
        role="echo",
        message="a kernel made a bad access. CUDA reports it late, so it need not be the kernel that the line names",
        check="Run with CUDA_LAUNCH_BLOCKING=1 and no CUDA graphs, or under compute-sanitizer, to find the kernel.",
        fix="If it is DeepEP's, check that IBGDA started (NVSHMEM_DEBUG=INFO) and that the buffers follow the hints.",
    ),
    Symptom(
        id="kernel-trapped",
        texts=("unspecified launch failure",),
        role="echo",
        message="a kernel trapped, as DeepEP's do after a timeout or a failed assertion",
        check="Look on standard output for the line that the kernel printed before it trapped.",
        fix=_OTHER_LOGS,
    ),
    Symptom(
        id="bootstrap-peer-gone",
        texts=("Connection closed by remote peer", "allgather of gpu_info failed"),
        role="echo",
        message="a peer left while NVSHMEM was starting, and its own error is not here",
        check="Find the rank that exited first, on the host that the line names.",
        fix=_OTHER_LOGS,
    ),
    Symptom(
        id="collective-never-joined",
        texts=("Watchdog caught collective operation timeout",),
        role="echo",
        message="an NCCL collective waited for a rank that never came: it was not started, died, or is in another call",
        check="Compare RANK and WORLD_SIZE on each node, then each rank's SeqNum and OpType.",
        fix="Give each node its own RANK, and make the same collective calls in the same order on every rank.",
    ),
    Symptom(
        id="nvshmem-not-started",
        texts=(
            "NVSHMEM API called before",
            "nvshmem initialization failed",
            "connect EPS failed",
            "No devices selected",
        ),
        role="echo",
        message="NVSHMEM did not start",
        check="Run with NVSHMEM_DEBUG=INFO, and read the first line with a non-zero status.",
        fix=_OTHER_LOGS,
    ),
    Symptom(
        id="cuda-call-refused",
        texts=("'invalid argument'",),
        role="echo",
        message="CUDA refused a call of the library's; which one is known only from its file and line",
        check="Open that line of your build's source. In Buffer.sync it opens a peer's memory handle.",
        fix="Check that the ranks of a node see each other's GPUs, and share IPC and PID namespaces.",
    ),
)
