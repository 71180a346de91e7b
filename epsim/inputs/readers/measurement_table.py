"""A table of measured dispatch and combine times, in the format of `calibration/published.csv`."""

import csv
import io
import re
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from epsim._util.errors import InputError
from epsim._util.files import read_pasted
from epsim.formats.validation import Count, Natural, Positive, StrictModel, error_context, one_of

_GROUPED = re.compile(r"\d{1,3}(?:([,. '])\d{3})(?:\1\d{3})*")


class Measurement(StrictModel):
    id: str = ""
    team: str = "ours"
    library: str
    variant: str = ""
    mode: str
    phase: Annotated[str, one_of("dispatch", "combine", "round_trip")]
    timer: Annotated[str, one_of("kernel", "api", "graph")] = "kernel"
    gpu: str
    gpus_per_node: Count = 8
    ep: Count
    nvlink_domain: Count | None = None
    network: str = ""
    nic_gbit: Positive | None = None
    nics_per_node: Natural | None = None
    ll_uses_nvlink: bool = True
    tokens: Count
    hidden: Count
    experts: Count
    topk: Count
    topk_groups: Count | None = None
    routing: str = "uniform"
    dtype: str = ""
    num_sms: Count | None = None
    measured_us: Positive | None = None
    roofline_us: Positive | None = None
    grade: str = ""
    source: str = ""
    licence: str = ""

    @property
    def series(self) -> tuple[str, str, int]:
        return self.team, self.gpu, self.ep

    @property
    def kernel(self) -> str:
        return f"{self.library} {self.mode}"


_NAMES = ("library", "variant", "mode", "network", "routing", "dtype", "grade")
_LABELS = ("id", "team", "variant", "grade", "source", "licence")
_REQUIRED = [name for name, field in Measurement.model_fields.items() if field.is_required()]
_FRACTIONS = ("nic_gbit", "measured_us", "roofline_us")
_WHOLE = ("gpus_per_node", "ep", "nvlink_domain", "nics_per_node", "tokens", "hidden", "experts", "topk", "num_sms")


def read_measurements(path: Path) -> list[Measurement]:
    """Columns may come in any order, and others are passed over. Raises `InputError`."""
    text = unicodedata.normalize("NFKC", read_pasted(path))
    with error_context(path):
        records, columns = _records(text)
        decimal_comma = any(
            re.fullmatch(r"[\d. ]+,(\d{1,2}|\d{4,})", cells.get(key, "")) for _, cells in records for key in _FRACTIONS
        )
        rows = []
        for line, cells in records:
            with error_context(f"line {line}"):
                stated = {key: _clean(key, cells[key], decimal_comma) for key in columns if cells.get(key)}
                if not stated.keys() & {"library", "mode", "phase"}:
                    raise InputError("it names no library, mode or phase; remove any row of units or totals")
                rows.append(Measurement.parse({"id": f"line {line}"} | stated))
        if not rows:
            raise InputError("there is a header, but no rows")
        return rows


def _records(text: str) -> tuple[list[tuple[int, dict[str, str]]], list[str]]:
    """The rows below the header, which may have a title above it, with their line numbers."""
    best: list[str] = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for start, (_, cells) in enumerate(lines[:50]):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            known = [name for name in header if name in Measurement.model_fields]
            best = max(best, known, key=len)
            if set(_REQUIRED) <= set(known):
                body = [(line, row) for line, row in lines[start + 1 :] if sum(map(bool, row)) > 1 and row != cells]
                _check_header(header, known)
                _check_body(text, delimiter, body, len(header))
                return [(line, dict(zip(header, row, strict=False))) for line, row in body], known
    raise InputError(
        f"not a table of measurements: it lacks the columns {', '.join(sorted(set(_REQUIRED) - set(best)))}"
    )


def _check_header(header: list[str], known: list[str]) -> None:
    """A misspelt column would be passed over, and its default taken."""
    if len(known) > len(set(known)):
        raise InputError(f"the column {max(known, key=known.count)} is there twice")
    absent = [name for name in Measurement.model_fields if name not in (*known, *_LABELS)]
    for name in header:
        if name not in known and (close := get_close_matches(name, absent, n=1, cutoff=0.8)):
            raise InputError(f"the column {name!r} is not known. Did you mean {close[0]!r}? If not, rename it.")


def _check_body(text: str, delimiter: str, body: list[tuple[int, list[str]]], width: int) -> None:
    for line, row in body:
        if any(row[width:]):
            raise InputError(f"line {line} has more cells than the header; quote any that hold {delimiter!r}")
    # An open quote takes in all that follows it, even a line put after the end.
    reader = csv.reader(io.StringIO(f"{text}\nend"), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    *closed, (_, last) = ((reader.line_num, cells) for cells in reader)
    if last != ["end"]:
        raise InputError(f"line {closed[-1][0] + 1}: a quote is never closed; is it cut short?")
    # Some writers leave out empty last cells, but they end the line.
    if body and body[-1][0] > text.count("\n") and len(body[-1][1]) < min([width, *(len(r) for _, r in body[:-1])]):
        raise InputError(f"line {body[-1][0]} has fewer cells than the others and no end; it is cut short")


def _clean(key: str, cell: str, decimal_comma: bool) -> str:
    if key in _WHOLE:
        return re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) and not cell.endswith(".000") else cell
    if key in _FRACTIONS:
        cell = re.sub(r"[ ']", "", cell)
        if decimal_comma:
            return cell.replace(".", "").replace(",", ".") if "," in cell or _GROUPED.fullmatch(cell) else cell
        if re.fullmatch(r"\d{1,3},\d{3}", cell):
            raise InputError(f"{key} = {cell!r}: the comma may mark decimals or thousands; write a point for decimals")
        return cell.replace(",", "") if "." in cell else cell
    if key in _NAMES:
        return cell.lower().replace("-", "_") if key == "mode" else cell.lower()
    return cell.upper() if key == "gpu" else cell
