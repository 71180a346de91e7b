"""Tests the reader of CSV tables of measured times."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.inputs.readers.measurement_table import read_measurements

HEADER = "library,mode,phase,gpu,ep,tokens,hidden,experts,topk,measured_us,notes\n"
ROW = "deepep-v1,normal,combine,H100,8,4096,7168,256,8,1307.5,\n"


@given(st.permutations(range(11)), st.sampled_from(";\t|"), st.sampled_from(".,"), st.integers(1, 10**7))
def test_columns_read_the_same_in_any_order_and_locale(saved, order, delimiter, point, hundredths):
    row = ROW.strip().split(",")
    row[9] = f"{hundredths // 100}{point}{hundredths % 100:02}"
    lines = (delimiter.join(cells[column] for column in order) + "\n" for cells in (HEADER.strip().split(","), row))
    (measurement,) = read_measurements(saved("".join(lines)))
    assert (measurement.ep, measurement.tokens, measurement.hidden, measurement.measured_us) == (
        8,
        4096,
        7168,
        hundredths / 100,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + ROW + ROW[:-5], "line 3 has fewer cells than the others"),
        (HEADER + ROW.replace(",\n", ',"a note\n') + ROW, "line 2: a quote is never closed"),
        (HEADER.replace("_us", "_ms") + ROW, "'measured_ms' is not known. Did you mean 'measured_us'"),
        (HEADER.replace("notes", "num_sm") + ROW, "Did you mean 'num_sms'"),
        (HEADER + ROW + ",,,,8,4096,,,,1307.5,\n", "line 3: .* remove any row of units or totals"),
    ],
    ids=["cut", "quote", "unit", "typo", "total"],
)
def test_a_truncated_or_misspelt_table_is_refused(saved, text, message):
    with pytest.raises(epsim.InputError, match=message):
        read_measurements(saved(text))


@pytest.mark.parametrize("rows", [ROW + ROW[:-1], ROW + ROW[:-2] + "\n", ROW + ROW.replace("13", "\uff11\uff13")])
def test_a_last_row_may_lack_its_newline_or_empty_cells_or_use_full_width_digits(saved, rows):
    assert [row.measured_us for row in read_measurements(saved(HEADER + rows))] == [1307.5, 1307.5]
