"""Tests `epsim validate` on tables of kernel and step times, and the fits to them."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsim import InputError
from epsim._util import shipped_paths
from epsim.inputs.readers.compute_tables import read_any_measurements
from epsim.job.compute.fitted_constants import ComputeCalibration, StepConstants, shipped_compute_calibration
from epsim.studies.simulation_pool import simulation_pool
from epsim.studies.validate_compute.fit_kernels import KernelFit
from epsim.studies.validate_compute.fit_steps import fit_step_constants, with_calibration
from epsim.studies.validate_compute.kernel_rows import predict_kernel_us
from epsim.studies.validate_compute.step_rows import simulate_rows

KERNELS = "id,op,gpu,dtype,batch,n,k,measured_us\nlarge,gemm,h100,bf16,8192,8192,8192,1400\n"
STEP_HEADER = "id,model,phase,topology,ep,attention_tp,library,weight_dtype,tokens,context,step_ms,tokens_s_gpu\n"
STEPS = STEP_HEADER + "v3,deepseek-v3,decode,h200-ib,8,1,nccl-agrs,fp8,8,7834,34.69,\n"


@pytest.fixture
def validate(epsim, tmp_path):
    def call(text, *arguments):
        (tmp_path / "table.csv").write_text(text)
        return epsim("validate", tmp_path / "table.csv", *arguments)

    return call


def test_the_shipped_kernels_are_predicted_within_their_targets(epsim):
    document = json.loads(epsim("validate", shipped_paths.KERNEL_MEASUREMENTS, "--json")[1])
    errors, held_out = document["errors"]["all"], document["held_out_errors"]["all"]
    assert errors["rows"] == len(document["rows"]) == 2860
    assert errors["median"] <= held_out["median"] <= 0.15
    assert errors["p90"] <= held_out["p90"] <= 0.55


def test_the_shipped_decode_steps_of_small_groups_are_predicted_within_their_targets(validate):
    header, *lines = shipped_paths.STEP_MEASUREMENTS.read_text().splitlines()
    small = [
        line
        for line, row in zip(lines, csv.DictReader([header, *lines]), strict=True)
        if int(row["ep"]) <= 32 and row["phase"] == "decode"
    ]
    errors = json.loads(validate("\n".join([header, *small]) + "\n", "--json")[1])["errors"]["decode"]
    assert (errors["rows"], errors["median"] <= 0.10, errors["p90"] <= 0.22) == (len(small), True, True)


def test_a_kernel_row_is_predicted_or_says_why_not(validate):
    text = KERNELS + "unmeasured,gemm,mi300x,fp8,1,64,64,\nsizeless,gemm,h100,fp8,1,,64,9\nodd,gemm,h100,int3,1,1,1,9\n"
    rows = {row["id"]: row for row in json.loads(validate(text, "--json")[1])["rows"]}
    assert 2 * 8192**3 / 989e6 < rows["large"]["predicted_us"] < 1.5 * 2 * 8192**3 / 989e6
    assert (rows["unmeasured"]["measured_us"], rows["unmeasured"]["predicted_us"] > 0) == (None, True)
    assert (rows["sizeless"]["predicted_us"], rows["sizeless"]["reason"]) == (None, "a gemm row needs the column n")
    assert "'int3' is not a known format" in validate(text)[1]


def test_a_step_row_is_predicted_or_says_why_not(validate, tmp_path):
    text = STEPS + "by rate,deepseek-v3,decode,h200-ib,8,1,nccl-agrs,fp8,8,7834,,200\n"
    text += "unmeasured,gpt-oss,decode,mi355x-roce,8,4,mori,mxfp4,8,1000,,\n"
    text += "refused,deepseek-v3,decode,h200-ib,16,1,trtllm,fp8,8,1000,30,\n"
    files = "--csv", tmp_path / "out.csv", "--report", tmp_path / "out.html"
    rows = {row["id"]: row for row in json.loads(validate(text, "--json", *files)[1])["rows"]}
    assert rows["v3"]["range_ms"][0] < 34.69 < rows["v3"]["range_ms"][1]
    assert (rows["by rate"]["measured_ms"], rows["by rate"]["predicted_ms"]) == (40, rows["v3"]["predicted_ms"])
    assert (rows["unmeasured"]["evidence"], rows["unmeasured"]["measured_ms"]) == ("extrapolated", None)
    assert rows["refused"]["reason"].startswith("needs-one-nvlink-domain")
    assert "low_ms,high_ms" in (tmp_path / "out.csv").read_text()
    assert "predicted time (ms)" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (KERNELS.replace("h100", "h101"), "no row can be predicted. Row large"),
        (KERNELS.replace(",dtype", ",format"), "not a table of kernel times: it lacks the columns dtype"),
        (STEPS.replace(",context", ",length"), "not a table of step times: it lacks the columns context"),
        (STEPS.replace("attention_tp", "attention_pt"), "Did you mean 'attention_tp'?"),
        (STEPS.replace(",7834,", ",-1,"), "line 2: context"),
    ],
)
def test_a_bad_table_exits_2(validate, text, message):
    status, _, err = validate(text)
    assert (status, message in err) == (2, True)


@given(st.sampled_from([KERNELS, STEPS]), st.integers(0, 11), st.text(max_size=8) | st.floats().map(str))
def test_a_table_with_any_cell_is_read_or_refused(tmp_path_factory, text, column, cell):
    header, row = (line.split(",") for line in text.splitlines())
    row[column % len(row)] = cell
    (path := tmp_path_factory.mktemp("table") / "table.csv").write_text(f"{','.join(header)}\n{','.join(row)}\n")
    try:
        assert read_any_measurements(path)
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017


def test_the_kernel_fit_finds_the_constants_that_made_its_times():
    shipped = shipped_compute_calibration().kernels["hopper"]
    true = ComputeCalibration(kernels={"hopper": shipped | {"hbm_share": 0.6, "gemm_flops_share": 0.5}})
    rows = [row for row in read_any_measurements(shipped_paths.KERNEL_MEASUREMENTS) if row.gpu == "h100"]
    rows = [row.model_copy(update={"measured_us": predict_kernel_us(row, true)}) for row in rows]
    fitted = KernelFit(rows).fit(np.ones(len(rows), bool))["hopper"]
    assert (fitted.hbm_share, fitted.gemm_flops_share) == pytest.approx((0.6, 0.5), rel=0.03)


def test_the_step_fit_finds_the_constant_that_made_its_times(tmp_path, monkeypatch):
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path))
    lines = [f"{n},qwen3-30b-a3b,decode,h200-ib,2,1,nccl-agrs,fp8,{n},16,1,\n" for n in (2, 300, 500, 700, 1000, 1500)]
    (tmp_path / "steps.csv").write_text(STEP_HEADER + "".join(lines))
    rows, shipped = read_any_measurements(tmp_path / "steps.csv"), shipped_compute_calibration()
    with simulation_pool() as pool:
        steps = simulate_rows(rows, pool)
    true = shipped.model_copy(update={"step": StepConstants(request_us=15)})
    rows = [
        row.model_copy(update={"step_ms": with_calibration(step, true).fastest.step_ms})
        for row, step in zip(rows, steps, strict=True)
    ]
    assert fit_step_constants(list(zip(rows, steps, strict=True)), shipped).step.request_us == pytest.approx(
        15, rel=0.25
    )


def test_a_column_that_is_not_used_is_named(validate):
    status, _, err = validate(KERNELS.replace("measured_us", "measured_us,kv").replace("1400", "1400,fp8"))
    assert (status, err) == (0, "epsim: these columns are not used: 'kv'.\n")
