"""Fits the compute model, and reports its errors on rows that a fit left out: `python benchmarks/compute_accuracy.py`.

With `--write`, it also renews calibration/compute.json and the tables in docs/accuracy.md.
"""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from epsim._util import shipped_paths
from epsim.formats.calibration import Errors
from epsim.inputs.readers.compute_tables import KernelMeasurement, StepMeasurement, read_any_measurements
from epsim.job.compute.fitted_constants import ComputeCalibration, StepConstants
from epsim.studies.simulation_pool import simulation_pool
from epsim.studies.step.error_sources import ratio_with_range
from epsim.studies.step.step_evidence import StepEvidence
from epsim.studies.step.step_time import SimulatedStep
from epsim.studies.validate_compute.fit_kernels import KernelFit
from epsim.studies.validate_compute.fit_steps import fit_step_constants, with_calibration
from epsim.studies.validate_compute.predictions import errors_by_group, predict_kernel, predict_step
from epsim.studies.validate_compute.step_rows import simulate_rows

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
RANGE_QUANTILE = 0.9
Measured = Sequence[tuple[StepMeasurement, SimulatedStep]]


def rounded(values: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def fit_kernels(rows: Sequence[KernelMeasurement]) -> ComputeCalibration:
    fit, models = KernelFit(rows), np.array([row.model.removeprefix("near-") for row in rows])

    def without(model: str) -> ComputeCalibration:
        fitted = fit.fit(models != model)
        return ComputeCalibration(kernels={family: rounded(each._asdict()) for family, each in fitted.items()})

    fits = {model: without(model) for model in sorted(set(models.tolist()))}
    held_out = [replace(predict_kernel(row, fits[model]), group=model) for row, model in zip(rows, models, strict=True)]
    return without("").model_copy(update={"kernel_errors": errors_by_group(held_out)})


def leave_teams_out(measured: Measured, calibration: ComputeCalibration) -> Measured:
    """Returns each row with a step whose constants, and whose list of measured GPUs, come from the other teams."""
    fits = {}
    for team in {row.team for row, _ in measured}:
        others = [(row, step) for row, step in measured if row.team != team]
        fits[team] = fit_step_constants(others, with_gpus_of(others, calibration))
    return [(row, with_calibration(step, fits[row.team])) for row, step in measured]


def with_gpus_of(measured: Measured, calibration: ComputeCalibration) -> ComputeCalibration:
    return calibration.model_copy(
        update={"step_gpus": tuple(sorted({step.job.topology.gpu.name for _, step in measured}))}
    )


def fit_steps(measured: Measured, calibration: ComputeCalibration) -> tuple[ComputeCalibration, list[str]]:
    """Returns the whole calibration, and sentences on how well its ranges hold."""
    held_out = leave_teams_out(measured, calibration)
    predictions = [predict_step(row, step) for row, step in held_out]
    by_team = [replace(each, group=f"{each.row.team}, {each.group}") for each in predictions]
    errors = errors_by_group(predictions) | errors_by_group(by_team)
    reach = np.quantile([abs(math.log1p(each.error)) for each in predictions], RANGE_QUANTILE)
    # The range is of compute alone, which is only a part of these steps.
    share = np.median([1 - step.fastest.exposed_us / step.fastest.layer_us for _, step in measured])
    factor = {"step_range_factor": round(math.exp(reach / share), 2)}
    fitted = fit_step_constants(measured, with_gpus_of(measured, calibration))
    step = StepConstants(**rounded(fitted.step.model_dump()))
    held_out = [
        (row, with_calibration(each, each.whole.calibration.model_copy(update=factor))) for row, each in held_out
    ]
    return fitted.model_copy(update={"step": step, "step_errors": errors} | factor), check_ranges(held_out)


def check_ranges(held_out: Measured) -> list[str]:
    evidence = [(row, StepEvidence(step)) for row, step in held_out]
    held = [each.step_ms.low <= row.measured_ms <= each.step_ms.high for row, each in evidence]
    low, high = np.median([np.array(each.step_ms[1:]) / each.step_ms.value for _, each in evidence], axis=0)
    pairs_held, told_apart = [], []
    for (row, one), (other_row, other) in combinations(evidence, 2):
        # A plan compares candidates in one phase and at one context.
        if (row.phase, row.context) == (other_row.phase, other_row.context):
            ratio = ratio_with_range(one.step_ms.value / other.step_ms.value, one.sources, other.sources)
            measured_ratio = row.measured_ms / other_row.measured_ms
            pairs_held.append(ratio.low <= measured_ratio <= ratio.high)
            if not ratio.low <= 1 <= ratio.high:
                told_apart.append((ratio.value > 1) == (measured_ratio > 1))
    return [
        f"The ranges hold {sum(held)} of the {len(held)} steps."
        f" The median range is {low:.2f} to {high:.2f} times the prediction.",
        f"Of the {len(pairs_held)} pairs of steps with the same phase and context,"
        f" the range of the ratio holds {np.mean(pairs_held):.0%}.",
        f"It tells {len(told_apart)} pairs apart, and has the order right for {sum(told_apart)} of them.",
    ]


def markdown(title: str, errors: dict[str, Errors]) -> str:
    lines = (f"| {name} | {each.rows:,} | {each.median:.1%} | {each.p90:.1%} |" for name, each in errors.items())
    return "\n".join([f"| {title} | Rows | Median | p90 |", "|---|--:|--:|--:|", *lines])


def main() -> None:
    calibration = fit_kernels(read_any_measurements(shipped_paths.KERNEL_MEASUREMENTS))
    rows = read_any_measurements(shipped_paths.STEP_MEASUREMENTS)
    with simulation_pool() as pool:
        measured = list(zip(rows, simulate_rows(rows, pool), strict=True))
    calibration, sentences = fit_steps(measured, calibration)
    tables = markdown("Kernels, with the model left out", calibration.kernel_errors)
    tables += (
        "\n\n" + markdown("Steps, with the team left out", calibration.step_errors) + "\n\n" + "\n".join(sentences)
    )
    print(tables, calibration.step, sep="\n\n")
    if "--write" in sys.argv:
        shipped_paths.COMPUTE_CALIBRATION.write_text(calibration.model_dump_json(indent=1) + "\n")
        pattern = r"\| Kernels, with the model left out.*?order right for \d+ of them\."
        PAGE.write_text(re.sub(pattern, tables, PAGE.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
