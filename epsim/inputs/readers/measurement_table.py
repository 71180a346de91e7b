"""Reads a CSV table of measured dispatch and combine times, in the format of `calibration/published.csv`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from epsim.formats.calibration import error_group
from epsim.formats.validation import (
    USUAL_NAMES,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictModel,
    error_context,
    one_of,
)
from epsim.inputs.readers.csv_table import TableFormat, UnusedColumnsHandler, parse_rows, read_table_text
from epsim.inputs.readers.measurement_notes import values_from_notes
from epsim.job.topology.part_catalogue import gpu_part_name


class Measurement(StrictModel):
    """One row of the table: a measured time and the set-up that it was measured on. Each field is a column."""

    id: str = ""
    team: str = "ours"
    library: str
    variant: str = ""
    """The revision, fork or transport of the library."""
    mode: str
    phase: Annotated[str, one_of("dispatch", "combine", "round_trip")]
    timer: Annotated[str, one_of("kernel", "api", "graph")] = "kernel"
    """`kernel` times the main kernel alone. `api` and `graph` both time a whole call."""
    gpu: str
    gpus_per_node: PositiveInt = 8
    ranks_per_gpu: PositiveInt = 1
    ep: PositiveInt
    nvlink_domain: PositiveInt | None = None
    """The number of GPUs per NVLink domain. By default a domain is one node."""
    network: str = ""
    nic_gbit: PositiveFloat | None = None
    nics_per_node: NonNegativeInt | None = None
    ports_per_nic: PositiveInt | None = None
    ll_uses_nvlink: bool = True
    """Whether low-latency mode was allowed to use NVLink."""
    tokens: PositiveInt
    """The number of tokens per rank."""
    max_tokens: PositiveInt | None = None
    """The number of tokens per rank that the buffers were sized for."""
    hidden: PositiveInt
    experts: PositiveInt
    topk: PositiveInt
    topk_groups: PositiveInt | None = None
    """The most nodes that one token is routed to."""
    routing: str = "uniform"
    skew: NonNegativeFloat | None = None
    groups: PositiveInt | None = None
    """The number of groups of experts, if they are not the nodes. `topk_groups` then counts these."""
    seed: NonNegativeInt | None = None
    """The seed of epsim's routing, if that routing was measured."""
    cached_handle: bool = True
    """Whether dispatch reused its layout."""
    from_idle_gpu: bool = False
    """Whether each call started on an idle GPU, so that its time includes the host's and the cast to FP8."""
    dtype: str = ""
    num_sms: PositiveInt | None = None
    nvl_chunk_tokens: PositiveInt | None = None
    """The number of tokens per NVLink chunk. Without it and the next column, the time is the best of a sweep."""
    nvl_ring_tokens: PositiveInt | None = None
    """The number of slots per NVLink ring buffer. By default it is the library's."""
    measured_us: PositiveFloat | None = None
    roofline_us: PositiveFloat | None = None
    """A simple bandwidth estimate, which is the baseline for the simulator's errors."""
    grade: str = ""
    """How far the row can be trusted. Rows of grade C are not fitted."""
    assumed: str = ""
    """The columns that the source did not state."""
    source: str = ""
    licence: str = ""
    notes: str = ""
    """Free text, from which `measurement_notes.py` fills some empty columns."""

    @property
    def series(self) -> tuple[str, str, int]:
        """The team, GPU and EP size. Cross-validation leaves out the rows of one series at a time."""
        return self.team, self.gpu, self.ep

    @property
    def kernel(self) -> str:
        """The library and the mode as one label, by which errors are grouped."""
        return error_group(self.library, self.mode, shares_gpu=self.ranks_per_gpu > 1)


def _complete(row: Measurement, stated: Collection[str]) -> Measurement:
    row = row.model_copy(update={"network": USUAL_NAMES.get(row.network, row.network)})
    row = row.model_copy(update={"gpu": gpu_part_name(row.gpu).upper(), "mode": row.mode.replace("-", "_")})
    return row.model_copy(update=values_from_notes(vars(row), stated))


_LABEL_COLUMNS = ("id", "team", "variant", "grade", "assumed", "source", "licence", "notes")
_RARE_COLUMNS = ("skew", "groups", "seed")
"""Other tables' columns, such as "speed" and "group", are more likely than misspellings of these."""

COMMUNICATION_TABLE = TableFormat(
    row_type=Measurement,
    description="a table of measurements",
    naming_columns=("library", "mode", "phase"),
    loose_columns=(*_LABEL_COLUMNS, *_RARE_COLUMNS),
    lower_case_columns=("library", "variant", "mode", "network", "routing", "dtype", "grade"),
    complete=_complete,
)


def read_measurements(path: Path, on_unused: UnusedColumnsHandler = None) -> list[Measurement]:
    """Returns the table's rows. Raises `InputError`."""
    text = read_table_text(path)
    with error_context(path):
        return parse_rows(text, COMMUNICATION_TABLE, on_unused)
