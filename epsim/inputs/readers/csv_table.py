"""Reads a CSV table into validated rows, whatever its delimiter, its order of columns and its style of numbers."""

import csv
import io
import re
import string
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from epsim._util.errors import InputError
from epsim._util.pasted_output import read_pasted_output
from epsim.formats.validation import StrictModel, error_context

RowT = TypeVar("RowT", bound=StrictModel)
UnusedColumnsHandler = Callable[[list[str]], object] | None

_MAX_HEADER_ROW = 50
_DELIMITERS = ",;\t|"

# Matches 7,168 and 7.168 and 7 168 and 1'048'576.
_DIGIT_GROUPS = re.compile(r"\d{1,3}(?:([,. '])\d{3})(?:\1\d{3})*")
# Matches 45,5 and 1.307,25, where the comma cannot separate thousands because three digits do not follow it.
_DECIMAL_COMMA = re.compile(r"[\d. ]+,(\d{1,2}|\d{4,})")
# Matches 1,307, which may mean 1307 or 1.307.
_AMBIGUOUS_COMMA = re.compile(r"\d{1,3},\d{3}")


@dataclass(frozen=True, kw_only=True)
class TableFormat(Generic[RowT]):
    """One kind of table. Each field of `row_type` is a column, and one of them is `id`."""

    row_type: type[RowT]
    description: str
    """What the table is, such as "a table of kernel times"."""
    naming_columns: tuple[str, ...]
    """A row that fills none of these is a row of units or totals."""
    loose_columns: Collection[str] = ()
    """The columns that an unknown one is never taken to be a misspelling of."""
    lower_case_columns: Collection[str] = ()
    complete: Callable[[RowT, Collection[str]], RowT] = lambda row, stated: row
    """Gets a parsed row and the names of its filled columns, and returns the row to keep."""

    @cached_property
    def required_columns(self) -> set[str]:
        return {name for name, field in self.row_type.model_fields.items() if field.is_required()}

    @cached_property
    def column_types(self) -> dict[str, str]:
        """The JSON type of each column, such as `integer` or `number`."""
        columns = self.row_type.model_json_schema()["properties"]
        return {name: column.get("anyOf", [column])[0].get("type", "") for name, column in columns.items()}


def read_table_text(path: Path) -> str:
    return unicodedata.normalize("NFKC", read_pasted_output(path))


def count_required_columns(text: str, table_format: TableFormat[RowT]) -> int:
    """Returns the largest number of the format's required columns that one possible header has."""
    lines = text.split("\n", _MAX_HEADER_ROW)[:_MAX_HEADER_ROW]
    headers = ([_column_name(cell.strip(' "')) for cell in re.split(f"[{_DELIMITERS}]", line)] for line in lines)
    return max((len(table_format.required_columns.intersection(header)) for header in headers), default=0)


def parse_rows(text: str, table_format: TableFormat[RowT], on_unused: UnusedColumnsHandler = None) -> list[RowT]:
    """Returns the table's rows. Columns may come in any order, and `on_unused` gets the names of unknown ones.

    Raises `InputError`.
    """
    records, columns = _parse_csv(text, table_format)
    unused = {name: None for _, cells in records for name in cells if name not in columns and cells[name]}
    if unused and on_unused:
        on_unused(list(unused))
    decimal_columns = [name for name in columns if table_format.column_types[name] == "number"]
    has_decimal_comma = any(
        _DECIMAL_COMMA.fullmatch(_split_unit(cells.get(column, ""))[0])
        for _, cells in records
        for column in decimal_columns
    )
    rows = []
    for line_number, cells in records:
        with error_context(f"line {line_number}"):
            filled = (key for key in columns if cells.get(key))
            stated = {key: _normalize_cell(table_format, key, cells[key], has_decimal_comma) for key in filled}
            if stated.keys().isdisjoint(table_format.naming_columns):
                *first, last = table_format.naming_columns
                raise InputError(f"this row names no {', '.join(first)} or {last}; remove any row of units or totals")
            row = table_format.row_type.parse({"id": f"line {line_number}"} | stated)
            rows.append(table_format.complete(row, stated))
    if not rows:
        raise InputError("the table has a header, but no rows")
    return rows


def _parse_csv(text: str, table_format: TableFormat[RowT]) -> tuple[list[tuple[int, dict[str, str]]], list[str]]:
    """Finds the delimiter and the header, which may have a title above it.

    Returns the rows below the header as (line number, cells by column), and the names of the known columns.
    """
    most_known: list[str] = []
    for delimiter in _DELIMITERS:
        try:
            rows = [(number, [cell.strip() for cell in cells]) for number, cells in _split_rows(text, delimiter)]
        except csv.Error:
            continue
        for index, (_, cells) in enumerate(rows[:_MAX_HEADER_ROW]):
            header = [_column_name(cell) for cell in cells]
            known = [name for name in header if name in table_format.column_types]
            most_known = max(most_known, known, key=len)
            if table_format.required_columns <= set(known):
                # A row with one cell is a comment or a footer, and joined tables repeat the header.
                body = [(number, row) for number, row in rows[index + 1 :] if sum(map(bool, row)) > 1 and row != cells]
                _check_header(header, known, table_format)
                _check_body(text, delimiter, body, len(header))
                return [(number, dict(zip(header, row, strict=False))) for number, row in body], known
    missing = sorted(table_format.required_columns - set(most_known))
    raise InputError(f"not {table_format.description}: it lacks the columns {', '.join(missing)}")


def _column_name(cell: str) -> str:
    """Returns `measured_us` for "Measured (us)"."""
    return re.sub(r"[\s()\[\]-]+", "_", cell.lower().replace("μ", "u").strip(" )]"))


def _split_unit(cell: str) -> tuple[str, str]:
    """Returns "45,5" and "us" for "45,5 us"."""
    number = cell.rstrip(f"{string.ascii_letters}μ/")
    return number.strip(), cell[len(number) :]


def _split_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Returns the cells of each row, with the number of the line on which the row ends."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return [(reader.line_num, cells) for cells in reader]


def _check_header(header: list[str], known: list[str], table_format: TableFormat[RowT]) -> None:
    """Refuses a repeated column, and a misspelt one, which would otherwise be ignored in favour of its default."""
    if len(known) > len(set(known)):
        raise InputError(f"the column {max(known, key=known.count)} appears twice")
    absent = [name for name in table_format.column_types if name not in (*known, *table_format.loose_columns)]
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


def _normalize_cell(table_format: TableFormat[RowT], column: str, cell: str, has_decimal_comma: bool) -> str:
    """Removes thousands separators, turns a decimal comma into a point, and sets the letter case of names."""
    if table_format.column_types[column] == "integer":
        return re.sub(r"\D", "", cell) if _DIGIT_GROUPS.fullmatch(cell) and not cell.endswith(".000") else cell
    if table_format.column_types[column] == "number":
        number, unit = _split_unit(cell)
        return _normalize_decimal(column, re.sub(r"[ ']", "", number), has_decimal_comma) + unit
    return cell.lower() if column in table_format.lower_case_columns else cell


def _normalize_decimal(column: str, number: str, has_decimal_comma: bool) -> str:
    if has_decimal_comma:
        return number.replace(".", "").replace(",", ".") if "," in number or _DIGIT_GROUPS.fullmatch(number) else number
    if _AMBIGUOUS_COMMA.fullmatch(number):
        raise InputError(f"{column} = {number!r}: the comma may mark decimals or thousands; use a point for decimals")
    return number.replace(",", "") if "." in number else number
