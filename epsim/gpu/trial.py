"""What the launcher and the ranks tell each other, as JSON files in the run's folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from epsim.gpu.shape import Shape


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Trial(_Record):
    """One exchange to check and time."""

    shape: Shape
    topk_idx: list[list[list[int]]]
    """[rank][token][k], with -1 for no expert. Ranks may differ in their number of tokens."""
    seed: int = 0
    num_warmups: int = 10
    num_repeats: int = 50
    deadline_s: float = 10.0
    """For each wait on the device."""
    map_peers: bool = True
    """False sends by put and signal even to peers that are mapped."""


class Plan(_Record):
    library: Path
    gpus_of_ranks: list[int]
    max_sms: int
    """A rank's share, so that the grids of all ranks on a GPU are resident together."""
    trials: list[Trial]


class Stall(_Record):
    """A wait on the device that reached its deadline."""

    phase: Literal["barrier", "dispatch", "combine"]
    expert: int
    src_rank: int
    seen: int


class Times(_Record):
    """One entry a repeat."""

    call_us: list[float]
    kernel_us: list[float]
    send_us: list[float]
    """From the kernel's start until it signals its peers."""


class Report(_Record):
    """One rank's account of one trial."""

    rank: int
    num_sms: int
    stall: Stall | None = None
    wrong: dict[str, str] = {}
    """By phase, the first difference from the reference."""
    times: dict[str, Times] = {}


def plan_path(folder: Path) -> Path:
    return folder / "plan.json"


def report_path(folder: Path, trial_idx: int, rank: int) -> Path:
    return folder / f"trial{trial_idx}.rank{rank}.json"


def refusal_path(folder: Path, rank: int) -> Path:
    """Where a rank says what this machine lacks, as plain text."""
    return folder / f"refusal.rank{rank}.txt"
