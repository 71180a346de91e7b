"""Whether a benchmark's figures are right for its hardware, and if it is slow, which cause fits best."""

import math
from collections.abc import Iterator
from statistics import fmean, geometric_mean, median
from typing import Any, Literal, NamedTuple

from epsim._util.errors import InputError
from epsim.backends.run import run
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import Benchmark
from epsim.inputs.resolve import resolve
from epsim.studies.diagnose.benchmark_scenario import setting_of
from epsim.studies.diagnose.benchmark_timings import UNITS, Reading, readings_of
from epsim.studies.diagnose.diagnosis import Cause, Comparison, Diagnosis
from epsim.studies.diagnose.slowdown_hypotheses import Hypothesis, hypotheses
from epsim.studies.parallel import parallel_map

_OUTLIER = 1.5
"""One figure this far beyond its range makes a run slow, whatever the others say."""
_LONG_NOTIFY_US = 300
"""Healthy runs print a notify of 30 to 150 us."""
_EARLY = 0.6
"""A rank whose dispatch takes under this share of the median's waited for nobody."""
_WIDE = 1.3
_POOR_FIT, _NOISE = 0.3, 0.1


class _Span(NamedTuple):
    low_us: float
    expected_us: float
    high_us: float


def diagnose_speed(benchmark: Benchmark, stated: Scenario) -> Diagnosis:
    """Raises `InputError`."""
    setting = setting_of(benchmark, stated)
    readings, notes = readings_of(benchmark, setting.scenario), [*benchmark.notes, *setting.notes]
    if not readings:
        summary = "its send and receive times leave out the network; give the lines with bandwidths"
        return Diagnosis(verdict="unknown", summary=summary, notes=tuple(notes))
    if len(readings) == 1 < sum(bool(series.values("gbytes_s")) for series in benchmark.series.values()):
        notes.append("the separate dispatch and combine times include waiting, so only the joint time is judged")

    # A run on few SMs is held to the library's own choice, unless the scenario asks for those few.
    sms, usual_sms = benchmark.settings.get("sms"), getattr(resolve(setting.scenario).options, "num_sms", 0)
    as_run = setting.scenario.override({"stack.options.num_sms": sms}) if sms else setting.scenario
    fewer_sms = sms if sms and sms < usual_sms else None
    results = _run_each_dtype(setting.scenario if fewer_sms else as_run, readings)
    if broken := next((result for result in results.values() if result.outcome != "ok"), None):
        raise InputError(
            f"this log has results, but its scenario does not run ({broken.findings[0].id}: "
            f"{broken.findings[0].message}); state the cluster and the sizes that it really ran with"
        )

    spans = {reading: _span(reading, results) for reading in readings}
    ratios = [reading.time_us / span.expected_us for reading, span in spans.items()]
    first = next(iter(results.values()))
    is_assumed = "cluster.topology" in setting.assumed and not stated.cluster.gpu
    is_slow = _is_slow(spans)
    may_be_slow = first.evidence == "extrapolated" and geometric_mean(ratios) > _WIDE
    verdict: Literal["healthy", "slow", "unknown"] = "healthy"
    remark = ""
    if is_slow:
        verdict = "slow"
    elif may_be_slow:
        verdict, remark = "unknown", "; the range is too wide to tell that from a fault"
    elif all(reading.time_us < span.low_us for reading, span in spans.items()):
        verdict = "healthy" if setting.fits_the_log else "unknown"
        remark = "; that is faster than the range, so the hardware or the sizes may not be those simulated"

    causes: list[Cause] = []
    if is_slow or may_be_slow:
        excess_us = median(reading.time_us - spans[reading].expected_us for reading in _holding_arrival(readings))
        tried = hypotheses(resolve(as_run), excess_us=excess_us, fewer_sms=fewer_sms, is_assumed=is_assumed)
        causes = _ranked(list(tried), as_run, spans)
        if not causes or (causes[0].misfit or 0) > _POOR_FIT:
            notes.append("none of the usual causes fits well alone")
    times = f"up to {max(ratios):.1f}" if is_slow else f"{geometric_mean(ratios):.2f}"
    where = f" for {name}, which is assumed" if (name := setting.assumed.get("cluster.topology")) else ""
    trust = ("the GPU model is assumed, and the range holds only if it is right",) * is_assumed
    return Diagnosis(
        verdict=verdict,
        summary=f"it takes {times} times the time predicted{where}{remark}",
        causes=tuple(causes),
        figures=tuple(figure for reading, span in spans.items() for figure in _figures(reading, span)),
        evidence="extrapolated" if is_assumed else first.evidence,
        assumed=setting.assumed,
        notes=(*notes, *_odd_ranks(readings), *trust, *first.evidence_notes),
    )


def _is_slow(spans: dict[Reading, _Span]) -> bool:
    beyond = [reading.time_us / span.high_us for reading, span in spans.items() if reading.has_rates]
    waits = (r.time_us - span.high_us for r, span in spans.items() if not r.has_rates and r.series.phase == "dispatch")
    return geometric_mean(beyond) > 1 or max(beyond) > _OUTLIER or max(waits, default=0) > _LONG_NOTIFY_US


def _run_each_dtype(scenario: Scenario, readings: list[Reading]) -> dict[str, Result]:
    dtypes = sorted({reading.series.dtype for reading in readings} - {""} or {""})
    return {dtype: run(scenario.override({"workload.dispatch_dtype": dtype} if dtype else {})) for dtype in dtypes}


def _span(reading: Reading, results: dict[str, Result]) -> _Span:
    """Combine does not depend on what was dispatched, so any of the runs answers for it."""
    phases = (results.get(reading.series.dtype) or next(iter(results.values()))).phases
    expected_us, phase = reading.predicted_us(phases), reading.phases(phases)[0]
    low, high = (bound / (phase.time_us or 1) for bound in phase.range_us or (1, 1))
    return _Span(expected_us * low, expected_us, expected_us * high)


def _holding_arrival(readings: list[Reading]) -> list[Reading]:
    """Those whose time holds the wait for a late rank: the whole of the first call, or else whatever there is."""
    firsts = [reading for reading in readings if not reading.series.phase.endswith("combine")]
    return [reading for reading in firsts if not reading.has_rates] or firsts or readings


def _figures(reading: Reading, span: _Span) -> Iterator[Comparison]:
    name, bounds = reading.name, (span.low_us, span.high_us)
    yield Comparison(name=name, unit="us", measured=reading.time_us, expected=span.expected_us, range=bounds)
    for key, unit in UNITS.items():
        if reading.has_rates and (rates := reading.series.values(key)) and (rate := median(rates.values())):
            high, expected, low = (rate * reading.time_us / time_us for time_us in span)
            yield Comparison(name=name, unit=unit, measured=rate, expected=expected, range=(low, high))


def _misfit(spans: dict[Reading, _Span]) -> float:
    errors = [math.log(reading.time_us / span.expected_us) ** 2 for reading, span in spans.items()]
    return round(math.expm1(math.sqrt(fmean(errors))), 3)


def _try(work: tuple[Scenario, dict[str, Any], list[Reading]]) -> float:
    scenario, settings, readings = work
    try:
        results = _run_each_dtype(scenario.override(settings), readings)
    except InputError:  # a topology that lists its devices takes no other NIC count
        return math.inf
    if any(result.outcome != "ok" for result in results.values()):
        return math.inf
    return _misfit({reading: _span(reading, results) for reading in readings})


def _ranked(tried: list[Hypothesis], scenario: Scenario, healthy: dict[Reading, _Span]) -> list[Cause]:
    """Each hypothesis by its best variant, if that fits better than a healthy cluster and not far behind the best."""
    work = [(scenario, settings, list(healthy)) for hypothesis in tried for settings in hypothesis.variants.values()]
    misfits = iter(list(parallel_map(_try, work, "Simulating causes")))
    line = max(healthy, key=lambda reading: reading.time_us / healthy[reading].expected_us).series.first
    scores: dict[Cause, float] = {}
    for hypothesis in tried:
        fits = {message: next(misfits) for message in hypothesis.variants}
        if fits and fits[best := min(fits, key=fits.__getitem__)] < 0.9 * _misfit(healthy):
            is_free = hypothesis.is_tuned and len(healthy) == 1
            cause = Cause(
                id=hypothesis.id,
                severity="warning",
                message=best + "; any lone figure fits this" * is_free,
                signature=line.text.strip()[:300],
                where=line.where,
                check=hypothesis.check,
                fix=hypothesis.fix,
                misfit=fits[best],
                inferred=True,
            )
            scores[cause] = fits[best] + _POOR_FIT * is_free - _NOISE * hypothesis.is_logged
    ranked = sorted(scores, key=scores.__getitem__)
    return ranked[:2] + [cause for cause in ranked[2:] if scores[cause] < scores[ranked[0]] + _POOR_FIT]


def _odd_ranks(readings: list[Reading]) -> Iterator[str]:
    for reading in readings:
        times = reading.series.values("kernel_us")
        if reading.series.phase == "dispatch" and len(times) > 2 and not reading.series.values("nvl_gbytes_s"):
            rank = min(times, key=times.__getitem__)
            if times[rank] < _EARLY * reading.time_us:
                yield f"rank {rank} has much the shortest dispatch, so it is likely the one that the others wait for"
