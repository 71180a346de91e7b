"""Says whether a benchmark's figures are right for its hardware and, if it is slow, which cause fits them best."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from epsim._util.errors import InputError
from epsim.backends.run import run
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import BenchmarkLog
from epsim.inputs.resolve import resolve
from epsim.studies.diagnose.benchmark_scenario import infer_benchmark_scenario
from epsim.studies.diagnose.benchmark_timings import BenchmarkTiming, collect_timings, find_benchmark_format
from epsim.studies.diagnose.diagnosis import ComparedFigure, Diagnosis, Verdict
from epsim.studies.diagnose.slowdown_hypotheses import slowdown_hypotheses
from epsim.studies.diagnose.slowdown_ranking import RankedCauses, SlowRun, fit_error, rank_causes

_OUTLIER_RATIO = 1.5
"""One time that is this multiple of the top of its range makes a run slow, whatever the other times are."""
_LONG_NOTIFY_US = 300
"""A dispatch with its notify that is this far above its range makes a run slow. A healthy notify is 30 to 150 us."""
SUSPICIOUS_RATIO = {"calibrated": 1.2, "extrapolated": 1.3}
"""By label, the multiple of the prediction above which a run inside its range is still not called healthy."""
_NO_WAIT_RATIO = 0.6
"""A rank whose dispatch takes less than this share of the median time waited for no other rank."""


class _PredictedRange(NamedTuple):
    low_us: float
    expected_us: float
    high_us: float


_Predictions = dict[BenchmarkTiming, _PredictedRange]


def diagnose_speed(benchmark: BenchmarkLog, stated: Scenario) -> Diagnosis:
    """Compares a benchmark's times with the prediction. Raises `InputError` if its scenario fails when simulated."""
    inferred, declared = infer_benchmark_scenario(benchmark, stated), find_benchmark_format(benchmark)
    timings, notes = collect_timings(benchmark, inferred.scenario), [*benchmark.notes, *inferred.notes]
    if not timings:
        summary = "the log has only send and receive times, which leave out the network; give the lines with bandwidths"
        return Diagnosis(verdict="unknown", summary=summary, notes=tuple(notes))
    if len(timings) == 1 and sum(bool(series.values("gbytes_s")) for series in benchmark.series.values()) > 1:
        notes.append("the separate dispatch and combine times include waiting, so only the joint time is judged")

    # A run on few SMs is compared with one on the library's default number, unless the scenario asks for those few.
    sms, usual_sms = benchmark.settings.get("sms"), getattr(resolve(inferred.scenario).options, "num_sms", 0)
    as_run = inferred.scenario.override({"stack.options.num_sms": sms}) if sms else inferred.scenario
    reduced_sms = sms if sms and sms < usual_sms else None
    results = _simulate_each_dtype(inferred.scenario if reduced_sms else as_run, timings)
    if failed := next((result for result in results.values() if result.outcome != "ok"), None):
        raise InputError(
            f"this log has results, but its scenario fails when simulated ({failed.findings[0].id}: "
            f"{failed.findings[0].message}); state the cluster and the sizes that it really ran with"
        )

    predictions, first_result = _predict_ranges(timings, results), next(iter(results.values()))
    ratios = [timing.time_us / predicted.expected_us for timing, predicted in predictions.items()]
    is_gpu_assumed = "cluster.topology" in inferred.assumed and not stated.cluster.gpu
    is_slow = _is_slow(predictions)
    may_be_slow = geometric_mean(ratios) > SUSPICIOUS_RATIO[first_result.evidence]
    verdict: Verdict = "healthy"
    remark = ""
    if is_slow:
        verdict = "slow"
    elif may_be_slow:
        verdict, remark = "unknown", "; the prediction's range is too wide to tell whether that is a fault"
    elif all(timing.time_us < predicted.low_us for timing, predicted in predictions.items()):
        remark = "; that is faster than the range, so the hardware or the sizes may not be those simulated"

    ranked = RankedCauses()
    if is_slow or may_be_slow:
        hypotheses = slowdown_hypotheses(
            resolve(as_run),
            delay_us=_arrival_delay_us(predictions),
            reduced_sms=reduced_sms,
            is_gpu_assumed=is_gpu_assumed,
        )
        slowest = timings[ratios.index(max(ratios))].series
        misfit_with = partial(_simulate_variant, as_run, timings)
        slow_run = SlowRun(misfit_with, _fit_error(predictions), len(timings), slowest.where, slowest.first_line)
        ranked = rank_causes(list(hypotheses), slow_run, declared.slowdown_fixes)
    notes += ranked.notes
    if not inferred.matches_log:
        verdict = "slow" if is_slow else "unknown"
        remark += "; the log's figures contradict the stated sizes, as the notes say"
    if benchmark.ranks:
        notes += _late_rank_notes(timings)
    if is_gpu_assumed:
        notes.append("the GPU model is assumed, and the range holds only if the assumption is right")
    ratio = f"up to {max(ratios):.1f}" if is_slow else f"{geometric_mean(ratios):.2f}"
    hardware = f" for {name}, which is assumed" if (name := inferred.assumed.get("cluster.topology")) else ""
    return Diagnosis(
        verdict=verdict,
        summary=f"the run takes {ratio} times the time predicted{hardware}{remark}{ranked.remark}",
        causes=ranked.causes,
        figures=tuple(_compare_figures(predictions, declared.bandwidth_units)),
        evidence="extrapolated" if is_gpu_assumed else first_result.evidence,
        assumed=inferred.assumed,
        notes=(*notes, *first_result.evidence_notes),
    )


def _simulate_each_dtype(scenario: Scenario, timings: list[BenchmarkTiming]) -> dict[str, Result]:
    """Returns a prediction for each data type that was dispatched, or one under "" if the log names none."""
    dtypes = sorted({timing.series.dtype for timing in timings} - {""} or {""})
    return {dtype: run(scenario.override({"workload.dispatch_dtype": dtype} if dtype else {})) for dtype in dtypes}


def _predict_ranges(timings: list[BenchmarkTiming], results: dict[str, Result]) -> _Predictions:
    predictions = {}
    for timing in timings:
        # Combine does not depend on the data type that was dispatched, so any of the results serves for it.
        phases = (results.get(timing.series.dtype) or next(iter(results.values()))).phases
        expected_us, phase = timing.predicted_us(phases), timing.covered_phases(phases)[0]
        low, high = (bound_us / (phase.time_us or 1) for bound_us in phase.range_us or (1, 1))
        predictions[timing] = _PredictedRange(expected_us * low, expected_us, expected_us * high)
    return predictions


def _is_slow(predictions: _Predictions) -> bool:
    ratios, notify_excess_us = [], 0.0
    for timing, predicted in predictions.items():
        if not timing.adds_notify:
            ratios.append(timing.time_us / predicted.high_us)
        elif timing.series.phase == "dispatch":
            notify_excess_us = max(notify_excess_us, timing.time_us - predicted.high_us)
    return geometric_mean(ratios) > 1 or max(ratios) > _OUTLIER_RATIO or notify_excess_us > _LONG_NOTIFY_US


def _arrival_delay_us(predictions: _Predictions) -> float:
    """Returns how late one rank would have to be to explain the times."""
    # The wait for a late rank falls in the first call, and in its notify if it has one.
    first_calls = [timing for timing in predictions if not timing.series.phase.endswith("combine")]
    timings = [timing for timing in first_calls if timing.adds_notify] or first_calls or list(predictions)
    return median(timing.time_us - predictions[timing].expected_us for timing in timings)


def _compare_figures(predictions: _Predictions, bandwidth_units: Mapping[str, str]) -> Iterator[ComparedFigure]:
    """Yields each time beside its prediction, and then the same comparison as each bandwidth that was printed."""
    for timing, predicted in predictions.items():
        name, range_us = timing.name, (predicted.low_us, predicted.high_us)
        yield ComparedFigure(
            name=name, unit="us", measured=timing.time_us, expected=predicted.expected_us, range=range_us
        )
        if timing.adds_notify:
            continue
        for metric, unit in bandwidth_units.items():
            if (by_rank := timing.series.values(metric)) and (measured := median(by_rank.values())):
                high, expected, low = (measured * timing.time_us / time_us for time_us in predicted)
                yield ComparedFigure(name=name, unit=unit, measured=measured, expected=expected, range=(low, high))


def _fit_error(predictions: _Predictions) -> float:
    return fit_error(timing.time_us / predicted.expected_us for timing, predicted in predictions.items())


def _simulate_variant(scenario: Scenario, timings: list[BenchmarkTiming], overrides: dict[str, Any]) -> float:
    """Returns the fit error of a scenario with some keys overridden, or infinity if that scenario does not run."""
    try:
        results = _simulate_each_dtype(scenario.override(overrides), timings)
    except InputError:  # A topology that lists its devices accepts no other number of NICs.
        return math.inf
    if any(result.outcome != "ok" for result in results.values()):
        return math.inf
    return _fit_error(_predict_ranges(timings, results))


def _late_rank_notes(timings: list[BenchmarkTiming]) -> Iterator[str]:
    for timing in timings:
        kernel_us = timing.series.values("kernel_us")
        if timing.series.phase == "dispatch" and len(kernel_us) > 2:
            rank = min(kernel_us, key=kernel_us.__getitem__)
            if kernel_us[rank] < _NO_WAIT_RATIO * timing.time_us:
                yield f"rank {rank} has by far the shortest dispatch, so it is likely the one that the others wait for"
