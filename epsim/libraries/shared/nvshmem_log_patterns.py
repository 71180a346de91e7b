"""What NVSHMEM prints when its RDMA transports or its start fail."""

from epsim.libraries.log_patterns import Explanation, KnownMessage, LinePattern
from epsim.libraries.shared.torch_log_patterns import READ_OTHER_LOGS

VERSION_LINE = LinePattern(r"NVSHMEM v(\d{1,3}\.\d{1,3}\.\d{1,3})", ("NVSHMEM v",))
RELAYED_ERRORS = ("non-zero status",)
TRANSPORT_ERROR = r"(?i)ibgda|ibrc|transport"
"""Matches the error lines that a problem with RDMA can lead to."""

GID_FIX = "On RoCE, set NVSHMEM_IB_GID_INDEX to a routable RoCE v2 entry, and NVSHMEM_HCA_LIST to the compute NICs."
GID_CHECK = "Run ib_write_bw between the two nodes' NICs with the same GID index; show_gids lists the indices."

IBGDA_NOT_STARTED = Explanation(
    id="ibgda-not-started",
    message="NVSHMEM could not start GPU-initiated RDMA, without which nothing crosses nodes",
    check="NVSHMEM_DEBUG=INFO prints the reason, and `epsim probe` shows the NICs and the driver.",
    fix="Give NVSHMEM an active mlx5 NIC, and set the driver's PeerMappingOverride=1.",
)

TRANSPORT_MESSAGES = (
    KnownMessage(
        texts=("is not supported (expected HCA interface", "is not enumerated as an mlx5 device"),
        role="warning",
        can_cause=TRANSPORT_ERROR,
        explanation=Explanation(
            id="nic-name-filtered",
            message="NVSHMEM skips NICs whose names do not begin with NVSHMEM_HCA_PREFIX, which is mlx5 by default",
            check="Compare the names from `ibv_devinfo -l` with the prefix. Only the compute NICs need to match it.",
            fix="Set NVSHMEM_HCA_PREFIX to the NICs' prefix, or to an empty string.",
        ),
    ),
    KnownMessage(
        texts=("cudaHostRegister with IoMemory failed",),
        role="warning",
        can_cause=TRANSPORT_ERROR,
        explanation=Explanation(
            id="cpu-rings-doorbell",
            message="the GPU cannot map the NIC's doorbell, so NVSHMEM falls back to the CPU, on which DeepEP may hang",
            check="`epsim probe` shows peer_mapping_override and stream_mem_ops.",
            fix="Let the GPU ring the doorbell: set the driver's PeerMappingOverride=1 and EnableStreamMemOPs=1.",
        ),
    ),
    KnownMessage(
        texts=("does not support all necessary atomic operations",),
        role="warning",
        can_cause=TRANSPORT_ERROR,
        explanation=Explanation(
            id="nic-lacks-atomics",
            message="NVSHMEM skips a NIC that lacks the atomics that it needs",
            check="`mlxconfig query` shows PCI_ATOMIC_MODE.",
            fix="Set the firmware's PCI_ATOMIC_MODE to 4.",
        ),
    ),
    KnownMessage(
        texts=("cannot allocate buffer on the specified memory type",),
        role="warning",
        can_cause=TRANSPORT_ERROR,
        explanation=Explanation(
            id="nic-buffer-memory",
            message="IBGDA cannot place its queues in GPU memory, so NVSHMEM skips that NIC",
            check="`epsim probe` shows the peer-memory module and the driver's settings.",
            fix="Enable DMA-BUF or nvidia_peermem, and set the driver's PeerMappingOverride=1.",
        ),
    ),
    KnownMessage(
        texts=("cannot allocate mlx5dv_devx_uar",),
        role="cause",
        explanation=Explanation(
            id="uar-exhausted",
            message="the NIC has no doorbell pages (UARs) left for NVSHMEM's QPs",
            check="The job should start if the NIC's other users, such as UCX or NIXL threads, are not running.",
            fix="Give the other users fewer threads, or lower num_qps_per_rank.",
        ),
    ),
    KnownMessage(
        texts=("Unable to create ah", "ibv_modify_qp failed", "IBV_WC_RETRY_EXC_ERR"),
        role="cause",
        explanation=Explanation(
            id="peer-address-unroutable",
            message="a NIC cannot reach its peer's address: a wrong GID, a NIC on another network, or a port that is "
            "down",
            check=GID_CHECK,
            fix=GID_FIX,
        ),
    ),
)

BOOTSTRAP_PEER_GONE = KnownMessage(
    texts=("Connection closed by remote peer", "allgather of gpu_info failed"),
    role="secondary",
    explanation=Explanation(
        id="bootstrap-peer-gone",
        message="a peer left while NVSHMEM was starting, and its own error is not here",
        check="Find the rank that exited first, on the host that the line names.",
        fix=READ_OTHER_LOGS,
    ),
)

NOT_STARTED = KnownMessage(
    texts=("NVSHMEM API called before", "nvshmem initialization failed", "connect EPS failed", "No devices selected"),
    role="secondary",
    is_vague=True,
    explanation=Explanation(
        id="nvshmem-not-started",
        message="NVSHMEM did not start",
        check="Run with NVSHMEM_DEBUG=INFO, and read the first line with a non-zero status.",
        fix=READ_OTHER_LOGS,
    ),
)
