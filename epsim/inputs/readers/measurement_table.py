"""Reads a CSV table of measured dispatch and combine times, in the format of `calibration/published.csv`."""

import csv
import io
import re
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from epsim._util.errors import InputError
from epsim._util.pasted_output import read_pasted_output
from epsim.formats.calibration import error_group
from epsim.formats.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictModel,
    error_context,
    one_of,
)
from epsim.inputs.readers.measurement_notes import values_from_notes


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


_REQUIRED_COLUMNS = [name for name, field in Measurement.model_fields.items() if field.is_required()]
_LOWER_CASE_COLUMNS = ("library", "variant", "mode", "network", "routing", "dtype", "grade")
_RARE_COLUMNS = ("skew", "groups", "seed")
"""Other tables' columns, such as "speed" and "group", are more likely than misspellings of these."""
_LABEL_COLUMNS = ("id", "team", "variant", "grade", "assumed", "source", "licence", "notes")
_FLOAT_COLUMNS = ("skew", "nic_gbit", "measured_us", "roofline_us")
_INT_COLUMNS = (
    "gpus_per_node",
    "ranks_per_gpu",
    "ep",
    "nvlink_domain",
    "nics_per_node",
    "ports_per_nic",
    "tokens",
    "max_tokens",
    "hidden",
    "experts",
    "topk",
    "num_sms",
    "nvl_chunk_tokens",
    "nvl_ring_tokens",
)
_MAX_HEADER_ROW = 50

# Matches 7,168 and 7.168 and 7 168 and 1'048'576.
_DIGIT_GROUPS = re.compile(r"\d{1,3}(?:([,. '])\d{3})(?:\1\d{3})*")
# Matches 45,5 and 1.307,25, where the comma cannot separate thousands because three digits do not follow it.
_DECIMAL_COMMA = re.compile(r"[\d. ]+,(\d{1,2}|\d{4,})")
# Matches 1,307, which may mean 1307 or 1.307.
_AMBIGUOUS_COMMA = re.compile(r"\d{1,3},\d{3}")


def read_measurements(path: Path) -> list[Measurement]:
    """Returns the table's rows. Columns may come in any order, and unknown ones are ignored. Raises `InputError`."""
    text = unicodedata.normalize("NFKC", read_pasted_output(path))
    with error_context(path):
        records, columns = _parse_csv(text)
        has_decimal_comma = any(
            _DECIMAL_COMMA.fullmatch(cells.get(column, "")) for _, cells in records for column in _FLOAT_COLUMNS
        )
        rows = []
        for line_number, cells in records:
            with error_context(f"line {line_number}"):
                stated = {key: _normalize_cell(key, cells[key], has_decimal_comma) for key in columns if cells.get(key)}
                if not stated.keys() & {"library", "mode", "phase"}:
                    raise InputError("this row names no library, mode or phase; remove any row of units or totals")
                row = Measurement.parse({"id": f"line {line_number}"} | stated)
                rows.append(row.model_copy(update=values_from_notes(vars(row), stated)))
        if not rows:
            raise InputError("the table has a header, but no rows")
        return rows


def _parse_csv(text: str) -> tuple[list[tuple[int, dict[str, str]]], list[str]]:
    """Finds the delimiter and the header, which may have a title above it.

    Returns the rows below the header as (line number, cells by column), and the names of the known columns.
    """
    most_known: list[str] = []
    for delimiter in ",;\t|":
        try:
            rows = [(number, [cell.strip() for cell in cells]) for number, cells in _split_rows(text, delimiter)]
        except csv.Error:
            continue
        for index, (_, cells) in enumerate(rows[:_MAX_HEADER_ROW]):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            known = [name for name in header if name in Measurement.model_fields]
            most_known = max(most_known, known, key=len)
            if set(_REQUIRED_COLUMNS) <= set(known):
                # A row with one cell is a comment or a footer, and joined tables repeat the header.
                body = [(number, row) for number, row in rows[index + 1 :] if sum(map(bool, row)) > 1 and row != cells]
                _check_header(header, known)
                _check_body(text, delimiter, body, len(header))
                return [(number, dict(zip(header, row, strict=False))) for number, row in body], known
    missing = sorted(set(_REQUIRED_COLUMNS) - set(most_known))
    raise InputError(f"not a table of measurements: it lacks the columns {', '.join(missing)}")


def _split_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Returns the cells of each row, with the number of the line on which the row ends."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return [(reader.line_num, cells) for cells in reader]


def _check_header(header: list[str], known: list[str]) -> None:
    """Refuses a repeated column, and a misspelt one, which would otherwise be ignored in favour of its default."""
    if len(known) > len(set(known)):
        raise InputError(f"the column {max(known, key=known.count)} appears twice")
    absent = [name for name in Measurement.model_fields if name not in (*known, *_LABEL_COLUMNS, *_RARE_COLUMNS)]
    for name in header:
        if name not in known and (close := get_close_matches(name, absent, n=1, cutoff=0.8)):
            raise InputError(f"the column {name!r} is not known. Did you mean {close[0]!r}? If not, rename it.")


def _check_body(text: str, delimiter: str, body: list[tuple[int, list[str]]], num_columns: int) -> None:
    """Refuses a row with too many cells, an unclosed quote, and a last row that is cut short."""
    for line_number, row in body:
        if any(row[num_columns:]):
            raise InputError(
                f"line {line_number} has more cells than the header; quote any cell that contains {delimiter!r}"
            )
    # An unclosed quote extends to the end of the text, so an appended line would not come back as its own row.
    *closed_rows, (_, appended_row) = _split_rows(f"{text}\nend", delimiter)
    if appended_row != ["end"]:
        raise InputError(f"line {closed_rows[-1][0] + 1}: a quote is never closed; the table may be cut short")
    if not body:
        return
    # Some writers omit trailing empty cells, so a short row counts as cut only if it also lacks its newline.
    *earlier_rows, (line_number, last_row) = body
    if line_number > text.count("\n") and len(last_row) < min([num_columns, *(len(row) for _, row in earlier_rows)]):
        raise InputError(f"line {line_number} has fewer cells than the others and no newline; the table is cut short")


def _normalize_cell(column: str, cell: str, has_decimal_comma: bool) -> str:
    """Removes thousands separators, turns a decimal comma into a point, and sets the letter case of names."""
    if column in _INT_COLUMNS:
        return re.sub(r"\D", "", cell) if _DIGIT_GROUPS.fullmatch(cell) and not cell.endswith(".000") else cell
    if column in _FLOAT_COLUMNS:
        cell = re.sub(r"[ ']", "", cell)
        if has_decimal_comma:
            return cell.replace(".", "").replace(",", ".") if "," in cell or _DIGIT_GROUPS.fullmatch(cell) else cell
        if _AMBIGUOUS_COMMA.fullmatch(cell):
            raise InputError(f"{column} = {cell!r}: the comma may mark decimals or thousands; use a point for decimals")
        return cell.replace(",", "") if "." in cell else cell
    if column in _LOWER_CASE_COLUMNS:
        return cell.lower().replace("-", "_") if column == "mode" else cell.lower()
    return cell.upper() if column == "gpu" else cell
