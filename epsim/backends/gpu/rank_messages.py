"""What the launcher and the ranks tell each other, as JSON files in the run's folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from epsim.backends.gpu.buffer_layout import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.launch.launcher_env import LauncherEnv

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
"""In the order of `Phase` in kernels/watchdog.cuh."""


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class SoftwareNicSettings(Message):
    """Each rank's software NIC."""

    gbytes_s: float
    latency_us: float
    num_sms: int
    qps_per_peer: int


class QpCheck(Message):
    """DeepEP's low-latency dispatch asserts that it has a QP for each local expert."""

    only_with_rdma: bool = False
    num_emulated_qps: int | None = None
    """Where the scenario's NICs are not real. Otherwise the count is what NVSHMEM left on the GPU."""


class RankFault(Message):
    """What a fault makes one rank do in one call."""

    delay_s: float = 0.0
    is_absent: bool = False
    mutes_puts: bool = False
    mutes_signals: bool = False


class Trial(Message):
    """One exchange to check and time."""

    shape: NormalLayout | LowLatencyLayout
    topk_idx: list[list[list[int]]]
    """[rank][token][k], with -1 for no expert. Ranks may differ in their number of tokens."""
    seed: int = 0
    num_warmups: int = 10
    num_repeats: int = 50
    check_again: bool = True
    """Also checks two rounds of other data and counts after the timed calls."""
    deadline_s: float = 10.0
    """For each wait on the device."""
    p2p_groups: list[int] | None = None
    """Only ranks with the same number store into each other's memory. Others put and signal."""
    nic: SoftwareNicSettings | None = None
    """Carries those puts and signals, in place of NVSHMEM."""
    qp_check: QpCheck | None = None
    faults: dict[int, dict[str, RankFault]] = {}
    """By rank and call."""

    @property
    def ep(self) -> int:
        return self.shape.ep

    @property
    def buffer_bytes(self) -> int:
        return self.shape.buffer_bytes


class Microbenchmark(Message):
    """One micro-benchmark. The SMs and bytes are those of each rank."""

    kind: Literal["copy", "read", "write", "sum", "ping_pong", "rendezvous"]
    num_sms: int = 1
    size_bytes: int = 0
    count: int = 1
    """The terms of a sum, or the turns of signals."""


class MicrobenchmarkSet(Message):
    """Micro-benchmarks to time, by name."""

    ep: int
    points: dict[str, Microbenchmark]
    num_warmups: int = 3
    num_repeats: int = 9
    deadline_s: float = 10.0
    buffer_bytes: int = 4096


class Startup(Message):
    """How the kernels are built, and what a rank does before its first call."""

    nvshmem: str | None
    """Its version, or None for the build that maps peers by CUDA IPC."""
    portable: bool = False
    fabric_handle: Literal["unused", "tried", "required"] = "unused"
    asks_for_rdma: bool = False


class RunPlan(Message):
    library: Path
    startup: Startup
    gpus_of_ranks: list[int]
    max_sms: int
    """A rank's share, so that the grids of all ranks on a GPU are resident together."""
    trials: list[Trial | MicrobenchmarkSet]
    launcher: LauncherEnv | None = None
    run_idx: int = 0
    """Tells apart the runs of one cohort."""


class Stall(Message):
    """A wait on the device that reached its deadline."""

    phase: WaitKind
    index: int
    """The expert, channel or QP."""
    src_rank: int
    seen: int


class Abort(Message):
    """A step that failed as it would for the real library."""

    step: Literal["fabric-handle", "no-rdma", "qp-check"]
    message: str


class Times(Message):
    """One entry a repeat."""

    call_us: list[float]
    kernel_us: list[float]
    send_us: list[float]
    """From the kernel's start until it has sent everything."""
    late_us: list[float] = []
    """From the common start until the rank came to the call."""


class RankReport(Message):
    """One rank's account of one trial."""

    rank: int
    num_sms: int = 0
    stall: Stall | None = None
    stranded: list[tuple[int, int, int, int]] = []
    """Each QP with requests that were never rung: its peer, its number, and how many were posted and rung."""
    abort: Abort | None = None
    wrong: dict[str, str] = {}
    """By phase, the first difference from the reference."""
    times: dict[str, Times] = {}
    observed: list[str] = []
    """What the steps before the first call found, where they passed."""


def plan_path(folder: Path) -> Path:
    return folder / "plan.json"


def report_path(folder: Path, trial_idx: int, rank: int) -> Path:
    return folder / f"trial{trial_idx}.rank{rank}.json"


def refusal_path(folder: Path, rank: int) -> Path:
    """Where a rank says what this machine lacks, as plain text."""
    return folder / f"refusal.rank{rank}.txt"
