"""The time that NCCL's kernels take. A channel is one block of threads, with a FIFO to each peer that it serves."""

from dataclasses import dataclass

from epsim.job.job import AnyJob
from epsim.job.time_model_constants import Constant
from epsim.libraries.shared.kernel_timing import copy_us
from epsim.protocol import Limit

START_US = Constant("nccl.start_us", "Fixed delay at the start of each collective", "us", 1, (0.4, 20), empirical=True)
STEP_US = Constant(
    "nccl.step_us",
    "Time to pass a flag of the LL protocol to the next GPU over NVLink",
    "us",
    1,
    (0.3, 3),
    by_family=True,
    family_initials={"hopper": 0.5},
)
PCIE_STEP_US = Constant("nccl.pcie.step_us", "Time to pass a flag of the LL protocol over PCIe", "us", 2, (0.7, 5))
SEND_GBYTES_S = Constant("nccl.channel.send_gbytes_s", "Rate at which one channel sends", "GB/s", 30, (15, 60))
COPY_GBYTES_S = Constant(
    "nccl.channel.copy_gbytes_s", "Rate at which one channel copies within its GPU", "GB/s", 50, (20, 100)
)
PCIE_SHARE = Constant(
    "nccl.pcie.share", "Share of PCIe's nominal rate that the SMs' stores reach", "share", 0.7, (0.5, 0.9)
)

NETWORK_CHUNK_BYTES = 2**17
"""The size of one message to the network, which is NCCL_P2P_NET_CHUNKSIZE."""


@dataclass(frozen=True)
class WireProtocol:
    """One of NCCL's three ways to tell a receiver that data has arrived."""

    name: str
    wire_bytes_per_byte: float
    step_factor: float
    """The time of a step as a multiple of LL's. The ratios are those of NCCL's planner, in `src/graph/tuning.cc`."""


LL = WireProtocol("LL", 2.0, 1.0)
"""Each 4 bytes of data carry a 4-byte flag."""
LL128 = WireProtocol("LL128", 128 / 120, 1.9 / 0.6)
"""Each 120 bytes of data carry an 8-byte flag. It relies on stores of 128 bytes that arrive whole."""
SIMPLE = WireProtocol("Simple", 1.0, 3.4 / 0.6)
"""A chunk of data is followed by a fence and a tail pointer."""


class Channels:
    """The channels of one rank's kernel."""

    def __init__(self, job: AnyJob) -> None:
        self._job, topology = job, job.topology
        usual, self._chunk_bytes = (32, 2**19) if topology.has_full_nvlink else (4, 2**17)
        limits = (job.stack.env_int(name, default=0) or usual for name in ("NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"))
        self.num_sms = min(usual, topology.num_sms, *limits)

    def step_us(self, protocol: WireProtocol) -> float:
        return protocol.step_factor * self._job.constant(
            STEP_US if self._job.topology.has_full_nvlink else PCIE_STEP_US
        )

    def send_us(self, size_bytes: float) -> float:
        """Returns the time for which the channels' threads are busy sending these bytes."""
        return copy_us(size_bytes, self.num_sms * self._job.constant(SEND_GBYTES_S))

    def local_copy_us(self, size_bytes: float) -> float:
        """Returns the time for which they are busy copying these bytes within the GPU, such as out of a FIFO."""
        return copy_us(size_bytes, self.num_sms * self._job.constant(COPY_GBYTES_S))

    def pcie_us(self, size_bytes: float) -> float:
        """Returns the time that their stores take on PCIe, which is 0 if they use NVLink."""
        if (topology := self._job.topology).has_full_nvlink:
            return 0.0
        return copy_us(size_bytes, self._job.constant(PCIE_SHARE) * topology.gpu.pcie_gbytes_s)

    def last_chunk_us(self, received_bytes: float) -> float:
        """Returns the time to copy the last chunk out of each FIFO, which Simple does once all of it has arrived."""
        return self.local_copy_us(min(received_bytes, self.num_sms * self._chunk_bytes))


def channel_limit(size_bytes: float, busy_us: float) -> Limit | None:
    """Returns the limit under which a rank's puts of `size_bytes` in all take at least `busy_us`."""
    return Limit("NCCL channels", size_bytes / busy_us / 1e3) if size_bytes and busy_us else None
