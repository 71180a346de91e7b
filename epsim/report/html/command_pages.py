"""Assembles the HTML page that `--report` writes for each of `sweep`, `run` and `validate`."""

from collections.abc import Sequence
from pathlib import Path

from epsim.backends.case_runner import CaseRunner
from epsim.backends.sim.predict import predict_in_detail
from epsim.formats.calibration import Calibration, Errors
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.libraries.library import ProtocolFactory
from epsim.report.accuracy import error_table, error_tables
from epsim.report.blocks import Block
from epsim.report.compute_accuracy import compute_validation_blocks
from epsim.report.console import heading, printable
from epsim.report.html.page import write_page
from epsim.report.html.run_charts import run_charts
from epsim.report.html.study_charts import accuracy_chart, sweep_chart
from epsim.report.html.svg_chart import Chart
from epsim.report.run_result import OUTCOME_MEANINGS, cases_table, format_us, result_tables
from epsim.report.sweep import finding_blocks, group_blocks, note_blocks, sweep_headline
from epsim.studies.calibrate.prediction_errors import RowPrediction, summarise_errors
from epsim.studies.sweep import Sweep
from epsim.studies.validate_compute.predictions import ComputePrediction, errors_by_group

_NOTHING_COMPARED = "No row has both a measured and a predicted time."


def write_sweep_page(path: Path, sweep: Sweep) -> None:
    """Writes a table and a bar chart for each group of the sweep."""
    bottleneck_kinds = list(dict.fromkeys(variant.median.bottleneck_kind for variant in sweep.variants))
    blocks: list[Block | Chart] = []
    for group in sweep.groups:
        blocks += group_blocks(sweep, group)
        if any(variant.median.total_us for variant in group):
            blocks.append(sweep_chart(group, bottleneck_kinds))
        blocks += finding_blocks(group)
    blocks += note_blocks(sweep)
    write_page(path, sweep.scenario.title or _default_title(sweep.scenario), sweep_headline(sweep), blocks)


def write_run_page(path: Path, runner: CaseRunner) -> None:
    """Writes the result of each selected case. A simulated case also gets the charts of its run."""
    results = {case: runner.result(case) for case in runner.chosen}
    has_several_cases = len(results) > 1
    blocks: list[Block | Chart] = [cases_table(results)] if has_several_cases else []
    for case, result in results.items():
        if has_several_cases:
            blocks.append(heading(f"{case}: {_describe_outcome(result)}"))
        blocks += result_tables(result, verbose=True)
        if runner.cases[case].expect:
            blocks += [f"FAILED: {printable(expectation)}" for expectation in runner.unmet(case)]
        if not result.machine:  # Only a result from the GPU names a machine.
            blocks += simulate_and_chart(resolve(runner.cases[case]), runner.protocol)
    first = runner.chosen[0]
    headline = _describe_cases(results) if has_several_cases else _describe_outcome(results[first])
    write_page(path, runner.title or _default_title(runner.cases[first]), headline, blocks)


def write_validation_page(
    path: Path, predictions: Sequence[RowPrediction], calibration: Calibration, *, is_published: bool
) -> None:
    """Writes the errors of the predictions.

    `is_published` says that the rows are those to which the calibration was fitted. The headline then gives the
    held-out errors, because the errors on fitted rows are too low.
    """
    errors = summarise_errors(predictions)
    headline = _NOTHING_COMPARED
    blocks: list[Block | Chart] = []
    if errors:
        headline = f"The {_describe_errors(errors)}."
        if is_published and (held_out := calibration.series_left_out.get("all")):
            blocks.append(
                "The form of the model was chosen with all of these rows in view. The chart and the first two tables "
                f"show rows that the fit also used, so they understate the error. {headline}"
            )
            headline = f"With each series left out of the fit in turn, the {_describe_errors(held_out)}."
        chart = accuracy_chart(
            ((each.row.kernel, each.row.measured_us, each.predicted_us) for each in predictions), "us"
        )
        blocks += [chart, heading("Errors: median / 90th percentile"), *error_tables(predictions)]
    groups = {"a series left out": calibration.series_left_out, "a team left out": calibration.teams_left_out}
    if tables := [error_table(name, epsim=group) for name, group in groups.items() if group]:
        blocks += [heading("Held-out errors of the calibration, from fits that left out the predicted rows"), *tables]
    if num_skipped := sum(bool(prediction.reason) for prediction in predictions):
        blocks.append(f"{num_skipped} rows were not predicted; --csv gives the reason for each.")
    write_page(path, "Predicted against measured times", headline, blocks)


def write_compute_validation_page(path: Path, predictions: Sequence[ComputePrediction]) -> None:
    headline = _NOTHING_COMPARED
    blocks: list[Block | Chart] = [*compute_validation_blocks(predictions)]
    if errors := errors_by_group(predictions).get("all"):
        headline = f"The {_describe_errors(errors)}."
        times = ((each.group, each.measured, each.predicted) for each in predictions)
        blocks.insert(0, accuracy_chart(times, predictions[0].unit))
    write_page(path, "Predicted against measured times", headline, blocks)


def _describe_errors(errors: Errors) -> str:
    return f"median error of {errors.rows} rows is {errors.median:.1%}, and the 90th percentile is {errors.p90:.1%}"


def _default_title(scenario: Scenario) -> str:
    """Returns a title from the model, topology, library, EP size and batch, as far as the scenario sets them."""
    workload, topology = scenario.workload, scenario.cluster.topology
    parts = [Path(name).name for name in (workload.model, topology, scenario.stack.library) if isinstance(name, str)]
    if workload.ep:
        parts.append(f"EP{workload.ep}")
    if workload.tokens:
        parts.append(f"{workload.tokens:,} tokens per GPU")
    return ", ".join(filter(None, parts)) or "epsim"


def _describe_outcome(result: Result) -> str:
    if result.outcome == "ok":
        times = ", ".join(f"{call} {format_us(phase.time_us)}" for call, phase in result.phases.items())
        return f"It runs: {times} ({result.evidence})."
    cause = f": {result.findings[0].id}" if result.findings else ""
    return f"{OUTCOME_MEANINGS[result.outcome].capitalize()}{cause}."


def _describe_cases(results: dict[str, Result]) -> str:
    failures = []
    for case, result in results.items():
        if result.outcome != "ok":
            cause = f": {printable(result.findings[0].id)}" if result.findings else ""
            failures.append(f"{printable(case)} ({result.outcome}{cause})")
    counts = f"{len(results) - len(failures)} of {len(results)} cases run."
    return f"{counts} These fail: {', '.join(failures)}." if failures else counts


def simulate_and_chart(job: AnyJob, protocol: ProtocolFactory | None = None) -> list[Block | Chart]:
    """Simulates the job again, because a `Result` holds no timeline and no traffic per link."""
    return list(run_charts(job.topology, predict_in_detail(job, protocol=protocol)[1]))
