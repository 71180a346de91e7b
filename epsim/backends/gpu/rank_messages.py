"""The plan that the parent process gives the ranks, and the reports that they return.

Both are JSON files in the run's folder.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.libraries.gpu_backend_settings import Startup

WaitKind = Literal[
    "barrier",
    "dispatch",
    "combine",
    "layout",
    "normal dispatch",
    "normal combine",
    "credit",
    "send queue",
    "nic",
    "fetch",
]
"""What a kernel was waiting for, in the order of `WaitKind` in kernels/watchdog.cuh."""


class RankMessage(BaseModel):
    """The base of the models that are passed to and from the ranks."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class SoftwareNicSettings(RankMessage):
    """The settings of each rank's software NIC."""

    gbytes_s: float
    latency_us: float
    num_sms: int
    qps_per_peer: int


class QpCheck(RankMessage):
    """DeepEP's low-latency dispatch asserts that it has a QP for each local expert."""

    only_with_rdma: bool = False
    """Whether the check is skipped when every peer is mapped."""
    num_emulated_qps: int | None = None
    """The QP count to check if the NICs are emulated. With None, a kernel reads the count from NVSHMEM's state."""


class RankFault(RankMessage):
    """What a fault makes one rank do in one call."""

    delay_s: float = 0.0
    skips_call: bool = False
    """Whether the rank does not make the call at all."""
    drop_put_doorbell: bool = False
    """Whether the rank posts its puts without ringing the doorbell."""
    drop_signal_doorbell: bool = False
    """Whether the rank posts its signals without ringing the doorbell."""


class Trial(RankMessage):
    """One dispatch and combine workload to check and time."""

    layout: NormalLayout | LowLatencyLayout
    topk_idx: list[list[list[int]]]
    """The experts of each token as [rank][token][k], with -1 for none. Ranks may have different numbers of tokens."""
    seed: int = 0
    num_warmups: int = 10
    num_repeats: int = 50
    check_again: bool = True
    """Whether to check two more rounds, with other data and counts, after the timed calls."""
    deadline_s: float = 10.0
    """The deadline of each wait on the device."""
    p2p_groups: list[int] | None = None
    """A group number per rank. Ranks of one group store into each other's memory, and others use puts and signals."""
    nic: SoftwareNicSettings | None = None
    """If it is set, software NICs carry those puts and signals in place of NVSHMEM."""
    qp_check: QpCheck | None = None
    faults: dict[int, dict[str, RankFault]] = {}
    """The injected faults, by rank and by call name."""

    @property
    def ep(self) -> int:
        return self.layout.ep

    @property
    def buffer_bytes(self) -> int:
        return self.layout.buffer_bytes


class Microbenchmark(RankMessage):
    """One micro-benchmark. `num_sms` and `size_bytes` are per rank."""

    kind: Literal["copy", "read", "write", "sum", "ping_pong", "rendezvous"]
    num_sms: int = 1
    size_bytes: int = 0
    count: int = 1
    """The number of terms of a sum, or of rounds of signals."""


class MicrobenchmarkSet(RankMessage):
    """The micro-benchmarks to time with one number of ranks. `points` holds them by name."""

    ep: int
    points: dict[str, Microbenchmark]
    num_warmups: int = 3
    num_repeats: int = 9
    deadline_s: float = 10.0
    buffer_bytes: int = 4096


class RunPlan(RankMessage):
    """Everything that the rank processes do between their start and their exit."""

    library: Path
    startup: Startup
    gpu_by_rank: list[int]
    max_sms: int
    """Each rank's share of the SMs, so that the grids of all ranks on a GPU are resident together."""
    trials: list[Trial | MicrobenchmarkSet]
    launcher: LauncherEnv | None = None
    run_idx: int = 0
    """Numbers the runs of one torchrun or Slurm job, so that each has its own keys in the store."""


class Stall(RankMessage):
    """A wait on the device that reached its deadline."""

    wait_kind: WaitKind
    index: int
    """The expert, channel or QP that was waited on, or -1 for a whole rank."""
    src_rank: int
    seen: int
    """The last value that the wait read."""


class Abort(RankMessage):
    """A start-up step or check that failed as it would for the real library."""

    step: Literal["fabric-handle", "no-rdma", "qp-check"]
    message: str


class CallTimes(RankMessage):
    """One rank's times for one call, with one entry per repeat."""

    call_us: list[float]
    """The time from the barrier's release to the kernel's end."""
    kernel_us: list[float]
    """The time from the kernel's start to its end."""
    send_us: list[float]
    """The time from the kernel's start until it has sent everything."""
    late_us: list[float] = []
    """The time from the barrier's release until the rank's injected delay ended."""


class RankReport(RankMessage):
    """What one rank observed in one trial."""

    rank: int
    num_sms: int = 0
    stall: Stall | None = None
    stranded: list[tuple[int, int, int, int]] = []
    """The (peer, QP number, posted, rung) of each QP that holds requests whose doorbell was never rung."""
    abort: Abort | None = None
    wrong: dict[str, str] = {}
    """The first difference from the reference, by phase."""
    times: dict[str, CallTimes] = {}
    observed: list[str] = []
    """What the start-up steps and checks that passed have found."""


def plan_path(folder: Path) -> Path:
    return folder / "plan.json"


def report_path(folder: Path, trial_idx: int, rank: int) -> Path:
    return folder / f"trial{trial_idx}.rank{rank}.json"


def unavailable_reason_path(folder: Path, rank: int) -> Path:
    """Returns the file in which a rank says, as plain text, why this machine cannot run the plan."""
    return folder / f"unavailable.rank{rank}.txt"
