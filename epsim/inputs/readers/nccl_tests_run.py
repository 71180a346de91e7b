"""One run of nccl-tests, and what follows from its rows when its header is missing: the collective and the ranks.

The relations between the columns are those of `GetCollByteCount` and `GetBw` in each of nccl-tests' programs.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

COLLECTIVES = (
    *("alltoallv", "alltoall", "all_gather", "all_reduce", "reduce_scatter"),
    *("sendrecv", "broadcast", "reduce", "gather", "scatter", "hypercube"),
)
"""The programs' names without `_perf`."""
ELEMENT_BYTES = {
    **dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
    **dict.fromkeys(("int32", "uint32", "int", "float"), 4),
}
_ROUNDING_GBYTES_S = 0.005
_MAX_DERIVED_RANKS = 4096


class RankDevice(NamedTuple):
    host: str
    gpu_name: str
    group: int
    """The communicator that the rank is in. There are several if `NCCL_TESTS_SPLIT` is set."""


@dataclass(frozen=True, kw_only=True)
class SizeResult:
    """One row. Its time and bandwidths are the out-of-place ones."""

    where: str
    line: str
    size_bytes: int
    count: int
    dtype: str
    reduction: str | None
    root: int | None
    time_us: float
    algbw_gbytes_s: float
    busbw_gbytes_s: float
    in_place_time_us: float | None
    wrong_values: int | None
    """The number of wrong elements, or None if they were not counted."""
    checks: tuple[str, ...]
    """The last column of each half as it was printed, such as 0, N/A or 1e-07."""

    @property
    def blocks(self) -> int:
        """The number of ranks if `count` is one rank's block, as in an all-to-all, and otherwise 1."""
        return round(self.size_bytes / (self.count * ELEMENT_BYTES[self.dtype]))

    @property
    def shape(self) -> tuple[int, bool, bool]:
        """What all rows of one run have in common."""
        return self.blocks, bool(self.reduction), self.root not in (None, -1)


@dataclass
class CollectiveRun:
    """What one run printed. A field is empty if the log does not have that part."""

    file_name: str
    line_number: int
    program: str
    """The collective that the header or a command line names."""
    max_bytes: int = 0
    devices: dict[int, RankDevice] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    rows: list[SizeResult] = field(default_factory=list)
    is_finished: bool = False
    failed_checks: int = 0
    """The footer's number of results that were out of bounds."""
    failure: tuple[str, str] | None = None
    """The place and the text of the first line in which the program reports an error."""
    notes: list[str] = field(default_factory=list)

    @property
    def where(self) -> str:
        return f"{self.file_name}:{self.line_number}"

    @property
    def largest(self) -> SizeResult:
        return max(self.rows, key=lambda row: row.size_bytes)

    @property
    def wrong_values(self) -> int | None:
        counts = [row.wrong_values for row in self.rows if row.wrong_values is not None]
        return sum(counts) if counts else None

    @property
    def gpu_names(self) -> list[str]:
        return sorted({device.gpu_name for device in self.devices.values()} - {""})

    @property
    def num_groups(self) -> int:
        return max((device.group for device in self.devices.values()), default=0) + 1

    @property
    def ranks_by_host(self) -> Counter[str]:
        """It is empty unless the header lists every rank."""
        is_complete = len(self.devices) == (self.ranks or 0) * self.num_groups
        return Counter(device.host for device in self.devices.values() if is_complete)

    @property
    def collectives(self) -> list[str]:
        """The collectives that the run may have been. There is one, unless the rows cannot tell."""
        if not self.rows:
            return [self.program] if self.program else []
        fitting, likely = self._fitting_collectives()
        if self.program in fitting:
            return [self.program]
        name = self.file_name.lower().replace("_", "").replace("-", "").replace("all2all", "alltoall")
        return [each for each in likely if each.replace("_", "") in name] or likely

    @property
    def ranks(self) -> int | None:
        """The number of ranks in the communicator, or None if the log does not tell it."""
        return self._ranks_and_basis()[0]

    @property
    def assumed(self) -> list[str]:
        """A sentence for each fact that was derived from the rows."""
        ranks, basis = self._ranks_and_basis()
        lines = [f"{ranks} ranks, from {basis}"] if ranks and basis else []
        if self.rows and self.collectives != [self.program]:
            names = " or ".join(f"{name}_perf" for name in self.collectives)
            is_named = len(self.collectives) < len(self._fitting_collectives()[1])
            lines.append(f"the program is {names}, from {'the name of the file' if is_named else 'its columns'}")
        return lines

    @property
    def all_notes(self) -> list[str]:
        """The problems of single rows, and then those of the whole run."""
        notes = list(self.notes)
        if not self.is_finished:
            last = f"after {self.rows[-1].size_bytes:,} bytes" if self.rows else "before its first result"
            limit = f", though it was to reach {self.max_bytes:,}" if self._stops_early else ""
            notes.append(f"{self.where}: the run ends {last} with no summary{limit}; it stopped, or the log is cut")
        if self.program and self.collectives != [self.program]:
            notes.append(f"{self.where}: the log names {self.program}_perf, but these rows cannot be from it")
        if self.devices and self.rows and not self.ranks_by_host:
            notes.append(f"{self.where}: the header lists {len(self.devices)} ranks, which are not all of them")
        if "cputime" in self.columns:
            notes.append(f"{self.where}: the log has the CPU's times, so the GPU's are computed from algbw")
        return notes

    @property
    def _stops_early(self) -> bool:
        return bool(self.max_bytes) and (not self.rows or 2 * self.largest.size_bytes <= self.max_bytes)

    def _fitting_collectives(self) -> tuple[list[str], list[str]]:
        """Returns all collectives that could print these rows, and those among them that are likely."""
        row = self.largest
        blocks, reduces, has_root = row.shape
        # Only an all-to-all and a sendrecv leave their in-place result unchecked, or in old releases wrong.
        is_checked = row.checks[0] != "N/A" and len(row.checks) > 1
        skips_in_place = is_checked and row.checks[1] in ("N/A", "1e+00")
        if has_root:
            likely = ["gather", "scatter"] if blocks > 1 else ["reduce" if reduces else "broadcast"]
            return likely, likely
        if blocks == 1:
            differs = abs(row.busbw_gbytes_s - row.algbw_gbytes_s) > 3 * _ROUNDING_GBYTES_S
            likely = ["sendrecv"] if skips_in_place or not reduces else ["all_reduce"]
            # With one rank, every collective has one block.
            fitting = ["all_reduce", "sendrecv"] if row.busbw_gbytes_s else list(COLLECTIVES)
            return fitting, likely if differs or is_checked or not reduces else ["all_reduce", "sendrecv"]
        if reduces:
            return ["reduce_scatter"], ["reduce_scatter"]
        likely = ["alltoall", "all_gather"]
        if self.columns and "root" not in self.columns:  # Each program had its own columns before NCCL 2.13.
            likely = ["alltoall" if "redop" in self.columns else "all_gather"]
        elif is_checked:
            likely = ["alltoall" if skips_in_place else "all_gather"]
        return ["alltoall", "alltoallv", "all_gather", "hypercube"], likely

    def _ranks_and_basis(self) -> tuple[int | None, str]:
        """Returns the number of ranks, and the columns that gave it if the header did not."""
        listed = (max(self.devices) + 1) // self.num_groups if self.devices else None
        if self.rows and (blocks := self.largest.blocks) > 1:
            return blocks, "" if blocks == listed else "size over count"
        counts = _all_reduce_rank_counts(self.largest) if self.rows and self.collectives == ["all_reduce"] else range(0)
        if listed and (listed in counts or not counts):
            return listed, ""
        usual = counts if len(counts) == 1 else [count for count in counts if count.bit_count() == 1]
        basis = "busbw over algbw" + ("" if len(counts) == 1 else ", as the only power of two that fits")
        return (usual[0], basis) if len(usual) == 1 else (None, "")


def _all_reduce_rank_counts(row: SizeResult) -> range:
    """Returns each n for which busbw is algbw times 2 (n - 1) / n, within the rounding of both."""
    rounding = _ROUNDING_GBYTES_S * (10 if row.busbw_gbytes_s >= 1000 else 1)
    if row.algbw_gbytes_s <= rounding:
        return range(0)
    ratios = [(row.busbw_gbytes_s + sign * rounding) / (row.algbw_gbytes_s - sign * rounding) for sign in (-1, 1)]
    low, high = (min(2 / (2 - ratio), _MAX_DERIVED_RANKS) if ratio < 2 else _MAX_DERIVED_RANKS for ratio in ratios)
    return range(math.ceil(low - 1e-9), math.floor(high + 1e-9) + 1)
