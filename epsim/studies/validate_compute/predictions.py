"""Predicts every row of a table of kernel or step times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from epsim._util.errors import InputError
from epsim.formats.calibration import Errors
from epsim.inputs.readers.compute_tables import KernelMeasurement, StepMeasurement
from epsim.job.compute.fitted_constants import ComputeCalibration
from epsim.studies.calibrate.prediction_errors import errors_by
from epsim.studies.step.step_evidence import StepEvidence
from epsim.studies.step.step_time import SimulatedStep
from epsim.studies.validate_compute.kernel_rows import predict_kernel_us


@dataclass(frozen=True, kw_only=True)
class ComputePrediction:
    """One row's times, which are in microseconds for a kernel and in milliseconds for a step."""

    row: KernelMeasurement | StepMeasurement
    group: str
    """The operation of a kernel, or the phase of a step."""
    measured: float | None
    predicted: float | None = None
    likely_range: tuple[float, float] | None = None
    evidence: str | None = None
    reason: str = ""
    """Why the row has no prediction."""

    @property
    def unit(self) -> str:
        return "us" if isinstance(self.row, KernelMeasurement) else "ms"

    @property
    def error(self) -> float | None:
        return self.predicted / self.measured - 1 if self.predicted and self.measured else None

    def as_json(self) -> dict[str, Any]:
        times = {"id": self.row.id, f"measured_{self.unit}": self.measured, f"predicted_{self.unit}": self.predicted}
        evidence = {"range_ms": self.likely_range, "evidence": self.evidence} if self.unit == "ms" else {}
        return times | evidence | {"source": self.row.source, "reason": self.reason}


def predict_kernel(row: KernelMeasurement, calibration: ComputeCalibration) -> ComputePrediction:
    try:
        predicted_us, reason = predict_kernel_us(row, calibration), ""
    except InputError as error:
        predicted_us, reason = None, str(error)
    return ComputePrediction(row=row, group=row.op, measured=row.measured_us, predicted=predicted_us, reason=reason)


def predict_step(row: StepMeasurement, step: SimulatedStep | str) -> ComputePrediction:
    """`step` is the row's simulation, or the reason why it has none."""
    if isinstance(step, str):
        return ComputePrediction(row=row, group=row.phase, measured=row.measured_ms, reason=step)
    evidence = StepEvidence(step)
    return ComputePrediction(
        row=row,
        group=row.phase,
        measured=row.measured_ms,
        predicted=evidence.step_ms.value,
        likely_range=evidence.step_ms[1:],
        evidence=evidence.label,
    )


def errors_by_group(predictions: Sequence[ComputePrediction]) -> dict[str, Errors]:
    return errors_by(predictions, lambda each: each.group)
