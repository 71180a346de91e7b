"""The errors that NCCL's transports print, for `epsim diagnose`. The texts are those of NCCL 2.27 to 2.30."""

from epsim.libraries.log_patterns import Explanation, KnownMessage, LogPatterns
from epsim.libraries.shared.torch_log_patterns import WATCHDOG_TIMEOUT

_MESSAGES = (
    KnownMessage(
        texts=("Error while creating shared memory segment", "Error while attaching to shared memory segment"),
        role="cause",
        explanation=Explanation(
            id="nccl-shared-memory-failed",
            message="NCCL could not get a segment in /dev/shm, which is small by default in a container",
            check="Run df -h /dev/shm in the container, and check that all ranks of the node share it.",
            fix="Start the container with --ipc=host or a larger --shm-size.",
        ),
    ),
    KnownMessage(
        texts=("Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
        role="cause",
        explanation=Explanation(
            id="nccl-duplicate-gpu",
            message="two ranks of one NCCL communicator are on the same GPU",
            check="Print each rank's current CUDA device and its CUDA_VISIBLE_DEVICES.",
            fix="Call torch.cuda.set_device with the local rank before the first collective.",
        ),
    ),
    KnownMessage(
        texts=("Bootstrap : no socket interface found", "NET/Socket : no interface found"),
        role="cause",
        explanation=Explanation(
            id="nccl-no-interface",
            message="NCCL found no network interface that it may use",
            check="Compare NCCL_SOCKET_IFNAME with the output of ip addr inside the container.",
            fix="Set NCCL_SOCKET_IFNAME to an interface that is up and that reaches the other nodes.",
        ),
    ),
    KnownMessage(
        texts=("there may be a mismatch in collective sizes or environment settings",),
        role="cause",
        explanation=Explanation(
            id="nccl-size-mismatch",
            message="a rank received more bytes than it expected, so the ranks disagree about a collective",
            check="Compare the ranks' token counts for this call, and their NCCL_PROTO and NCCL_ALGO.",
            fix="Pad the batches to one size or pass every rank the same sizes, and give all the same NCCL variables.",
        ),
    ),
    KnownMessage(
        texts=("P2P is disabled between NVLINK connected GPUs",),
        role="cause",
        explanation=Explanation(
            id="nccl-nvlink-without-p2p",
            message="the driver refuses P2P between two GPUs that NVLink connects, which points to a hardware fault",
            check="Run nvidia-smi topo -p2p r and nvidia-smi nvlink --status.",
            fix="Repair the node. NCCL_IGNORE_DISABLED_P2P=1 lets NCCL run on a slower path.",
        ),
    ),
)

LOG_PATTERNS = LogPatterns(messages=(*_MESSAGES, WATCHDOG_TIMEOUT))
