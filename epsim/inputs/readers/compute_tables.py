"""The tables of measured kernel times and step times, in the formats of `kernels.csv` and `serving.csv`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from epsim.formats.scenario import MAX_EXPERTS, MAX_RANKS, MAX_TOKENS
from epsim.formats.validation import NonNegativeInt, PositiveFloat, PositiveInt, StrictModel, error_context, one_of
from epsim.inputs.readers.csv_table import (
    TableFormat,
    UnusedColumnsHandler,
    count_required_columns,
    parse_rows,
    read_table_text,
)
from epsim.inputs.readers.measurement_table import COMMUNICATION_TABLE
from epsim.job.compute.step_shape import MAX_CONTEXT, MAX_DRAFT_TOKENS

_Size = Annotated[PositiveInt, Field(le=MAX_CONTEXT)]
_Count = Annotated[NonNegativeInt, Field(le=MAX_CONTEXT)]
_LABEL_COLUMNS = ("id", "team", "version", "grade", "assumed", "source", "licence", "notes")
_ATTENTION_OPS = [f"{op}_{phase}" for op in ("gqa", "mla", "mla_block", "dsa_block") for phase in ("decode", "prefill")]


class KernelMeasurement(StrictModel):
    """The time of one kernel, or of a group of them, on one GPU. Each field is a column."""

    id: str = ""
    op: Annotated[str, one_of("gemm", "moe", "moe_masked", "moe_contiguous", *_ATTENTION_OPS)]
    gpu: str
    framework: str = ""
    version: str = ""
    kernel: str = ""
    dtype: str
    kv_dtype: str = "bf16"
    model: str = ""
    """The model whose shape it is. Latent attention takes its sizes from it."""
    batch: _Size
    """The rows of a product, the requests of attention, or the tokens of the whole EP group."""
    context: _Size | None = None
    n: _Size | None = None
    k: _Size | None = None
    heads: _Size | None = None
    kv_heads: _Size | None = None
    head_dim: _Size | None = None
    window: _Count = 0
    hidden: _Size | None = None
    inter: _Size | None = None
    experts: _Size | None = None
    topk: _Size | None = None
    ep: _Size = 1
    measured_us: PositiveFloat | None = None
    source: str = ""
    licence: str = ""


class StepMeasurement(StrictModel):
    """The time of one forward pass of a served model. Each field is a column."""

    id: str = ""
    team: str = "ours"
    model: str
    phase: Annotated[str, one_of("decode", "prefill")]
    gpu: str = ""
    topology: str
    nics_per_node: NonNegativeInt | None = None
    gpus: PositiveInt | None = None
    ep: Annotated[PositiveInt, Field(le=MAX_RANKS)]
    attention_tp: PositiveInt = 1
    library: str
    weight_dtype: str = ""
    kv_dtype: str = "bf16"
    tokens: Annotated[PositiveInt, Field(le=MAX_TOKENS)]
    """The number of requests per GPU in decode, and of tokens per GPU in prefill."""
    context: _Size
    overlap: Annotated[str, one_of("none", "tbo", "sbo", "dbo")] = "none"
    mtp_draft_tokens: Annotated[NonNegativeInt, Field(le=MAX_DRAFT_TOKENS)] = 0
    mtp_accepted: Annotated[PositiveFloat, Field(ge=1)] = 1.0
    redundant_experts: Annotated[NonNegativeInt, Field(le=MAX_EXPERTS)] = 0
    even_routing: bool = False
    """Whether the router was forced to load the experts evenly. Notes that say "routing forced even" set it."""
    host_overlap: bool = True
    """Whether the host prepared each step during the one before. Notes that say "overlap scheduler off" clear it."""
    step_ms: PositiveFloat | None = None
    tokens_s_gpu: PositiveFloat | None = None
    grade: str = ""
    assumed: str = ""
    source: str = ""
    notes: str = ""

    @property
    def measured_ms(self) -> float | None:
        """`step_ms`, or else the time that follows from the throughput."""
        return self.step_ms or (self.tokens_s_gpu and 1e3 * self.tokens * self.mtp_accepted / self.tokens_s_gpu)


def _read_notes(row: StepMeasurement, _: Collection[str]) -> StepMeasurement:
    notes = row.notes.lower()
    return row.fill_in(even_routing="routing forced even" in notes, host_overlap="overlap scheduler off" not in notes)


KERNEL_TABLE = TableFormat(
    row_type=KernelMeasurement,
    description="a table of kernel times",
    naming_columns=("op", "gpu"),
    loose_columns=_LABEL_COLUMNS,
    lower_case_columns=("gpu", "kernel", "dtype", "kv_dtype"),
)
STEP_TABLE = TableFormat(
    row_type=StepMeasurement,
    description="a table of step times",
    naming_columns=("model", "phase"),
    loose_columns=_LABEL_COLUMNS,
    lower_case_columns=("gpu", "library", "weight_dtype", "kv_dtype", "grade"),
    complete=_read_notes,
)


def read_any_measurements(path: Path, on_unused: UnusedColumnsHandler = None) -> list[Any]:
    """Returns the rows of a table of dispatch and combine, kernel or step times, whose kind its columns tell."""
    text = read_table_text(path)
    formats: list[TableFormat[Any]] = [COMMUNICATION_TABLE, KERNEL_TABLE, STEP_TABLE]
    nearest = max(formats, key=lambda each: count_required_columns(text, each) / len(each.required_columns))
    with error_context(path):
        return parse_rows(text, nearest, on_unused)


class MeasuredTable(NamedTuple):
    """The rows of a table of any of the three kinds, and the names of the columns that epsim does not use."""

    rows: list[Any]
    unused_columns: list[str]


def read_measured_table(path: Path) -> MeasuredTable:
    unused: list[str] = []
    return MeasuredTable(read_any_measurements(path, unused.extend), unused)
