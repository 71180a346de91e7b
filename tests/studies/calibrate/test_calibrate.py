"""Tests predicting a measurement table, fitting constants to it, and the ranges that a calibration gives."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim._util import shipped_paths
from epsim.formats.calibration import Calibration, Coverage, shipped_calibration
from epsim.formats.result import first_fatal
from epsim.inputs.readers.measurement_table import read_measurements
from epsim.inputs.resolve import calibration_file, resolve
from epsim.job.time_model_constants import LATER_TERMS
from epsim.libraries.vendor import check_vendor_and_rules
from epsim.studies.calibrate.fitting import calibrate
from epsim.studies.calibrate.prediction_errors import by_hardware, by_kernel, errors_by, predict_rows
from epsim.studies.calibrate.row_scenarios import group_by_simulation, row_to_scenario
from tests.helpers import run
from tests.inputs.readers.samples import MEASUREMENTS

TABLE = """id,library,mode,phase,timer,gpu,ep,network,nic_gbit,tokens,hidden,experts,topk,dtype,measured_us
a,deepep-v1,low_latency,dispatch,kernel,H100,16,infiniband,400,128,7168,256,8,fp8,102.1
b,deepep-v1,normal,combine,api,H100,2,,,1024,7168,256,8,bf16,1307.5
c,deepep-v1,low_latency,round_trip,api,H100,2,,,8,7168,256,8,bf16,
d,other,low_latency,dispatch,api,H100,2,,,8,7168,256,8,bf16,50
"""


def read_csv_text(tmp_path, text):
    (path := tmp_path / "times.csv").write_text(text)
    return read_measurements(path)


@pytest.fixture(scope="module")
def published():
    return read_measurements(shipped_paths.MEASUREMENTS)


@pytest.fixture(scope="module")
def more():
    return read_measurements(shipped_paths.MORE_MEASUREMENTS)


def test_a_row_is_predicted_as_epsim_run_would(tmp_path):
    a, b, c, d = predict_rows(read_csv_text(tmp_path, TABLE), shipped_calibration())
    same = {"routing": "uniform", "cached_handle": True}
    assert a.predicted_us == run(ep=16, **same).phases["dispatch"].kernel_us
    # The row gives no chunk size, so it counts as tuned. Up to 16 tokens, only 12 gives a peer's 12 warps equal work.
    tuned = {"num_max_nvl_chunked_send_tokens": 12}
    assert b.predicted_us == pytest.approx(
        run(ep=2, mode="normal", tokens=1024, options=tuned, **same).phases["combine"].time_us, rel=1e-12
    )
    assert c.predicted_us == sum(p.time_us for p in run(ep=2, tokens=8, dispatch_dtype="bf16", **same).phases.values())
    assert (c.error, d.predicted_us) == (None, None)
    assert "'other'" in d.reason


@pytest.mark.parametrize(
    "saved",
    [
        "Our cluster, March\n\n" + TABLE + ",,,,\n",
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t").replace("measured_us", "Measured US"),
        TABLE.replace("1307.5", '"1,307.5"').replace("1024", '"1,024"'),
        TABLE.replace("low_latency", "Low-Latency").replace("H100", "h100").replace(",", ", "),
    ],
    ids=["title", "semicolons", "tabs", "thousands", "spelling"],
)
def test_a_table_as_spreadsheets_save_it_reads_the_same(tmp_path, saved):
    assert read_csv_text(tmp_path, saved) == read_csv_text(tmp_path, TABLE)


def test_a_table_with_only_grade_c_is_refused_for_its_grades(tmp_path):
    header, row = TABLE.splitlines()[:2]
    with pytest.raises(epsim.InputError, match="a grade above C"):
        calibrate(read_csv_text(tmp_path, f"{header},grade\n{row},C\n"), shipped_calibration(), "times.csv")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden", "width", "lacks the columns hidden"),
        ("102.1", "-3", "line 2: measured_us"),
        ("102.1", '"1,021"', "decimals or thousands"),
        ("102.1", "102,1", "line 2 has more cells"),
        ("timer", "phase", "phase appears twice"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, old, new, message):
    with pytest.raises(epsim.InputError, match=message):
        read_csv_text(tmp_path, TABLE.replace(old, new))


@given(st.integers(0, len(TABLE)), st.text(',;"\n 0a.', max_size=4))
def test_a_damaged_table_is_read_or_refused(tmp_path_factory, at, text):
    try:
        rows = read_csv_text(tmp_path_factory.mktemp("table"), TABLE[:at] + text + TABLE[at + 1 :])
    except epsim.InputError as error:
        assert "times.csv" in str(error)  # noqa: PT017
    else:
        assert 0 < len(rows) <= 4


def test_every_published_row_passes_its_librarys_rules(published, more):
    assert (len(published), len(more)) == (917, 388)
    rows = [*published, *more]
    for first, *_ in group_by_simulation(rows):
        assert not first_fatal(check_vendor_and_rules(resolve(row_to_scenario(rows[first])))), rows[first].id


def test_the_further_libraries_are_as_accurate_as_the_docs_say(more):
    groups = [group for group in group_by_simulation(more) if more[group[0]].ep * more[group[0]].tokens <= 2**16]
    sample = [more[index] for group in groups[::3] for index in group]
    errors = errors_by(predict_rows(sample, shipped_calibration()), lambda each: each.row.library)
    assert errors["all"].rows == len(sample)
    assert errors.keys() == {"all", *(row.library for row in more)}
    assert errors["all"].median <= 0.1
    assert errors["all"].p90 <= 0.3


def test_rows_are_grouped_by_the_path_that_their_traffic_took(tmp_path):
    rows = read_csv_text(tmp_path, TABLE.replace("infiniband", ""))[:2]
    assert [*map(by_hardware, predict_rows(rows, shipped_calibration()))] == ["H100, infiniband", "H100, NVLink"]


def test_a_rows_notes_fill_its_empty_columns_and_no_other(tmp_path):
    header = "library,mode,phase,timer,gpu,ep,tokens,hidden,experts,topk,cached_handle,source,notes\n"
    row = "deepep-v2,normal,dispatch,API,H100,16,1024.0,7168,256,8,{},CollectiveX run 1,CX7 as 2 x 200GbE\n"
    implied, stated = read_csv_text(tmp_path, header + row.format("") + row.format("yes"))
    assert (implied.from_idle_gpu, implied.max_tokens, implied.ports_per_nic) == (True, 8192, 2)
    assert (implied.cached_handle, stated.cached_handle) == (False, True)


def test_the_shipped_constants_are_as_accurate_as_the_docs_say(published):
    # The table's sweeps have even lengths, so every second or fourth run would be a biased sample.
    sample = [published[index] for group in group_by_simulation(published)[::5] for index in group]
    errors = errors_by(predict_rows(sample, shipped_calibration()), by_kernel)
    assert errors["all"].rows == len(sample)
    assert errors.keys() == {"all", *(row.kernel for row in published)}
    assert errors["all"].median <= 0.06
    assert errors["all"].p90 <= 0.18
    assert max(group.median for group in errors.values()) <= 0.15


def test_shapes_on_a_shared_gpu_that_no_fit_saw_are_as_accurate_as_the_docs_say():
    fitted, held_out = map(
        read_measurements, (shipped_paths.SHARED_GPU_MEASUREMENTS, shipped_paths.SHARED_GPU_HELD_OUT)
    )
    assert not {row.id for row in fitted} & {row.id for row in held_out}
    sample = [row for row in held_out if row.mode == "normal"][::3]
    errors = errors_by(predict_rows(sample, shipped_calibration()), by_kernel)["all"]
    assert errors.rows == len(sample)
    assert errors.median <= 0.08
    assert errors.p90 <= 0.2


def test_a_file_that_was_fitted_without_the_warp_model_keeps_its_ratios(tmp_path):
    """This user's fit found that an SM dispatches at half of the rate that it started from."""
    key, shipped = "deepep-v1.intranode.dispatch.sm_gbytes_s.hopper", shipped_calibration().constants
    stored = Calibration.read(shipped_paths.WITHOUT_WARP_MODEL).constants | {key: 58.14 / 2, "network.efficiency": 0.9}
    Calibration(constants=stored).save(path := tmp_path / "ours.json")
    delays_across_nodes = {name: value for name, value in stored.items() if ".normal." in name}
    expected = shipped | delays_across_nodes | {key: shipped[key] / 2, "network.efficiency": 0.9}
    opened = calibration_file.resolve_calibration(path).constants
    assert {name: opened[name] for name in expected if not name.startswith(tuple(LATER_TERMS))} == pytest.approx(
        {name: value for name, value in expected.items() if not name.startswith(tuple(LATER_TERMS))}
    )


def test_an_older_files_own_series_still_make_a_time_calibrated(tmp_path):
    own = Coverage(kind="trtllm low_latency on Hopper within a node or NVLink domain", spans={"ep": (8, 8)})
    older = Calibration(fitted_on=("published.csv, 917 rows", "ours"), constants={"gpu.launch_us": 2}, coverage=(own,))
    older.save(path := tmp_path / "ours.json")
    labels = [run(library="trtllm", ep=8, calibration=each).evidence for each in (None, str(path))]
    assert labels == ["extrapolated", "calibrated"]


def test_an_older_file_does_not_pay_twice_for_terms_that_were_added_later(tmp_path):
    older = {name: value for name, value in shipped_calibration().constants.items() if "combine.rank_us" not in name}
    Calibration(constants=older).save(path := tmp_path / "ours.json")
    keys = {"topology": "nvl72", "library": "trtllm", "ep": 8, "tokens": 8}
    saved_us = run(**keys).phases["combine"].time_us - run(**keys, calibration=str(path)).phases["combine"].time_us
    assert saved_us == pytest.approx(8 * shipped_calibration().constants["trtllm.combine.rank_us"], abs=1e-6)


@pytest.mark.parametrize(
    "path", [shipped_paths.MEASUREMENTS, shipped_paths.MORE_MEASUREMENTS], ids=lambda path: path.name
)
def test_the_shipped_table_is_the_published_one(shared, path):
    with path.open() as ours, (shared / "measurements" / path.name).open() as reference:
        assert list(csv.reader(ours)) == list(csv.reader(reference))


def test_a_fit_recovers_a_slower_nvlink_and_any_run_can_use_it(tmp_path, published):
    start, key = shipped_calibration(), "nvlink.efficiency.blackwell"
    rows = [row for row in published if row.library == "trtllm" and row.ep in (2, 4) and row.tokens in (8, 2048)]
    truth = start.model_copy(update={"constants": start.constants | {key: 0.62}})
    measured = [p.row.model_copy(update={"measured_us": p.predicted_us}) for p in predict_rows(rows, truth)]
    fit = calibrate(measured, start, "ours")
    assert fit.calibration.constants[key] == pytest.approx(0.62, rel=0.02)
    assert fit.calibration.constants["deepep-v2.start_us"] == start.constants["deepep-v2.start_us"]
    assert calibrate(measured, start, "ours").calibration == fit.calibration

    fit.calibration.save(path := tmp_path / "ours.json")
    assert Calibration.read(path) == fit.calibration
    keys = {"topology": "nvl72", "library": "trtllm", "ep": 4, "tokens": 4096}
    ratio = run(**keys, calibration=str(path)).phases["combine"].time_us / run(**keys).phases["combine"].time_us
    assert ratio == pytest.approx(start.constants[key] / 0.62, rel=0.03)


def test_the_command_labels_empirical_constants(epsim, tmp_path):
    (path := tmp_path / "times.csv").write_text(MEASUREMENTS)
    out = epsim("calibrate", path, "-o", tmp_path / "ours.json")[1]
    lines = {line.split()[0]: line for line in out.splitlines() if line}
    assert "empirical" in lines["gpu.straggle_us.hopper"]
    assert "empirical" not in lines["gpu.launch_us"]


@pytest.mark.parametrize(("scatter", "evidence"), [(1.32, "calibrated"), (3, "extrapolated")])
def test_a_poor_fit_widens_the_range(tmp_path, scatter, evidence):
    row = read_csv_text(tmp_path, TABLE)[0].model_copy(update={"ep": 2, "tokens": 64})
    time_us = predict_rows([row], shipped_calibration())[0].predicted_us
    rows = [row.model_copy(update={"measured_us": time_us * factor}) for factor in (scatter, 1 / scatter)]
    calibrate(rows, shipped_calibration(), "ours").calibration.save(path := tmp_path / "ours.json")
    result = run(ep=8, calibration=str(path))
    dispatch = result.phases["dispatch"]
    assert result.evidence == evidence
    assert "own measurements" in result.evidence_notes[0]
    assert dispatch.range_us == pytest.approx((dispatch.time_us / scatter, dispatch.time_us * scatter), rel=0.03)


def test_a_series_that_is_left_out_does_not_affect_its_own_prediction(published):
    rows = [row for row in published if row.library == "trtllm" and row.ep in (4, 8) and row.tokens == 2048]
    skewed = [row.model_copy(update={"measured_us": row.measured_us * (1.15 if row.ep == 8 else 1)}) for row in rows]
    left_out = [calibrate(table, shipped_calibration(), "").series_left_out for table in (rows, skewed)]
    for before, after in zip(*left_out, strict=True):
        if before.row.ep == 8:
            assert after.predicted_us == pytest.approx(before.predicted_us, rel=0.01)
        else:
            assert after.predicted_us > 1.05 * before.predicted_us
