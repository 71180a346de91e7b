"""Says whether the figures of nccl-tests are right for their hardware and, if they are slow, which cause fits."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import MIB
from epsim.formats.scenario import Scenario
from epsim.inputs.load_topology import read_cluster_description
from epsim.inputs.readers.nccl_tests_run import CollectiveRun, SizeResult
from epsim.inputs.resolve import resolve
from epsim.studies.diagnose.benchmark_speed import SUSPICIOUS_RATIO
from epsim.studies.diagnose.collective_scenario import CollectiveScenario, infer_collective_scenario
from epsim.studies.diagnose.diagnosis import Cause, ComparedFigure, Diagnosis, Verdict
from epsim.studies.diagnose.matched_lines import EXCERPT_CHARS
from epsim.studies.diagnose.slowdown_hypotheses import fallback_hypotheses, slowdown_hypotheses
from epsim.studies.diagnose.slowdown_ranking import RankedCauses, SlowRun, fit_error, rank_causes

_MIN_JUDGED_BYTES = 64 * MIB
"""A smaller size measures mostly latencies, which say little about the links and which epsim knows least well."""
_MIN_SLOW_BYTES, _SLOW_SMALL_SIZE_RATIO = 16 * MIB, 3
"""From this size on, a time that is this multiple of the top of its range is slow all the same."""
_NOTE_ON_TOKENS = re.compile(r"(?:hidden|tokens|experts|topk)\b")
_SIZE_STEP, _MAX_SIZES, _MAX_RUNS = 4, 3, 16
_WORST_FIRST: tuple[Verdict, ...] = ("failed", "slow", "unknown", "healthy")
_FIXES = {"shared-nic": "Make every NIC visible to the job, and list them all in NCCL_IB_HCA or leave it unset."}


def diagnose_collectives(runs: Sequence[CollectiveRun], stated: Scenario) -> Diagnosis:
    """Judges each run. The verdict, the summary and the causes are those of the worst."""
    if len(runs) > _MAX_RUNS:
        raise InputError(f"the logs hold {len(runs)} runs of nccl-tests, and the limit is {_MAX_RUNS} per diagnosis")
    each = [_diagnose_run(run, stated) for run in runs]
    each = [one.model_copy(update={"notes": (*run.all_notes, *one.notes)}) for run, one in zip(runs, each, strict=True)]
    if len(runs) == 1:
        return each[0]
    index = min(range(len(runs)), key=lambda index: _WORST_FIRST.index(each[index].verdict))
    verdicts = [f"{run.where} is {one.verdict}: {one.summary}" for run, one in zip(runs, each, strict=True)]
    return each[index].model_copy(
        update={
            "summary": f"of {len(runs)} runs, none is worse than {runs[index].where}, where {each[index].summary}",
            "figures": tuple(figure for one in each for figure in one.figures),
            "notes": tuple(dict.fromkeys([*verdicts, *(note for one in each for note in one.notes)])),
        }
    )


def _diagnose_run(run: CollectiveRun, stated: Scenario) -> Diagnosis:
    if cause := _failure(run):
        return Diagnosis(verdict="failed", summary=cause.message, causes=(cause,))
    if not run.rows:
        return Diagnosis(verdict="unknown", summary="nccl-tests printed no result, so it may have hung at its start")
    if stated.cluster.topology is not None:
        read_cluster_description(stated.cluster)  # A mistake in the user's topology is an error, and not a verdict.
    try:
        return _compare(run, infer_collective_scenario(run, stated))
    except InputError as error:
        summary = f"busbw is {run.largest.busbw_gbytes_s:g} GB/s, which cannot be judged: {error}"
        return Diagnosis(verdict="unknown", summary=summary, notes=_assumptions(run))


def _failure(run: CollectiveRun) -> Cause | None:
    if run.wrong_values or run.failed_checks:
        row = next((row for row in run.rows if row.wrong_values), None)
        amount = f"{run.wrong_values:,} wrong values" if row else f"{run.failed_checks} results that are out of bounds"
        return Cause(
            id="wrong-values",
            message=f"nccl-tests found {amount}, so the data is corrupted and the speed does not matter",
            signature=row.line[:EXCERPT_CHARS] if row else "",
            where=row.where if row else "",
            check="Repeat it on single nodes and on pairs, and with NCCL_PROTO=Simple, to see which part corrupts.",
            fix="Check `dmesg` for Xid errors and `nvidia-smi -q` for ECC errors, and take a failing node out of use.",
        )
    if not run.failure:
        return None
    return Cause(
        id="collective-test-failed",
        message="nccl-tests stopped with an error",
        where=run.failure[0],
        signature=run.failure[1][:EXCERPT_CHARS],
        fix="Run it again with NCCL_DEBUG=WARN, so that NCCL says why, and diagnose that log.",
    )


def _assumptions(run: CollectiveRun) -> tuple[str, ...]:
    return tuple(f"assumed for {run.where}: {line}" for line in run.assumed)


def _compare(run: CollectiveRun, inferred: CollectiveScenario) -> Diagnosis:
    times_us = _judged_times_us(run)
    predicted = {size: inferred.predict(size, {}) for size in times_us}
    largest, ranges = run.largest, {size: range_us for size, (_, range_us) in predicted.items()}
    result, (_, expected_us, _) = predicted[largest.size_bytes]
    over_low, ratio, over_high = (geometric_mean(times_us[s] / ranges[s][i] for s in times_us) for i in range(3))

    verdict: Verdict = "unknown"
    is_small = largest.size_bytes < _MIN_JUDGED_BYTES
    may_be_slow = not is_small and ratio > SUSPICIOUS_RATIO[result.evidence]
    if largest.size_bytes >= _MIN_SLOW_BYTES and over_high > (_SLOW_SMALL_SIZE_RATIO if is_small else 1):
        verdict, remark = "slow", ""
    elif is_small:
        remark = "; a size this small shows mostly latency, so run it with -e 1G"
    elif inferred.collective == "all_reduce":
        remark = "; that prediction is for a ring, and NCCL's tree and NVLS, which epsim lacks, may be much faster"
    elif may_be_slow:
        remark = "; the prediction's range is too wide to tell whether that is a fault"
    elif over_low < 1:
        remark = "; that is faster than the range, so the hardware may not be the one simulated"
    elif inferred.assumed:
        remark = "; give --topology to learn whether that is right for the real hardware"
    else:
        verdict, remark = "healthy", ""

    ranked = RankedCauses()
    if verdict == "slow" or may_be_slow:
        ranked = _rank_causes(inferred, largest, times_us[largest.size_bytes], expected_us)
    # The user chose a size in bytes, and not the tokens that stand for it.
    evidence_notes = (
        "no measurement has this size and number of ranks" if _NOTE_ON_TOKENS.match(note) else note
        for note in result.evidence_notes
    )
    figures = tuple(_compare_figures(run, inferred, times_us, ranges))
    hardware = f" for {name}, which is assumed" if (name := inferred.assumed.get("cluster.topology")) else ""
    return Diagnosis(
        verdict=verdict,
        summary=f"{inferred.collective}_perf on {inferred.ranks} ranks takes {ratio:.2f} times the time predicted"
        f"{hardware}{remark}{ranked.remark}",
        causes=ranked.causes,
        figures=figures,
        evidence="extrapolated" if inferred.assumed else result.evidence,
        assumed=inferred.assumed,
        notes=(*_assumptions(run), *inferred.notes, *ranked.notes, *dict.fromkeys(evidence_notes)),
    )


def _rank_causes(inferred: CollectiveScenario, row: SizeResult, time_us: float, expected_us: float) -> RankedCauses:
    job = resolve(inferred.for_size(row.size_bytes))
    usual = slowdown_hypotheses(job, delay_us=0, reduced_sms=None, is_gpu_assumed=False)
    misfit_with = partial(_misfit, inferred, row.size_bytes, time_us)
    slow_run = SlowRun(misfit_with, fit_error([time_us / expected_us]), 1, row.where, row.line)
    return rank_causes([*usual, *fallback_hypotheses(job)], slow_run, _FIXES)


def _judged_times_us(run: CollectiveRun) -> dict[int, float]:
    """Returns the median time of the largest size, and of a few smaller ones that still load the links."""
    sizes: list[int] = []
    for size in sorted({row.size_bytes for row in run.rows}, reverse=True):
        if not sizes or (_MIN_JUDGED_BYTES <= size <= sizes[-1] // _SIZE_STEP and len(sizes) < _MAX_SIZES):
            sizes.append(size)
    return {size: median(row.time_us for row in run.rows if row.size_bytes == size) for size in sizes}


def _compare_figures(
    run: CollectiveRun,
    inferred: CollectiveScenario,
    times_us: dict[int, float],
    ranges: dict[int, tuple[float, float, float]],
) -> Iterator[ComparedFigure]:
    """Yields each size's time beside its prediction, and then the same comparison as a bus bandwidth."""
    share = (inferred.ranks - 1) / inferred.ranks * (2 if inferred.collective == "all_reduce" else 1)
    for size, (low_us, expected_us, high_us) in ranges.items():
        name = f"{inferred.collective} of {size / MIB:,.6g} MiB ({run.where})"
        yield ComparedFigure(
            name=name, unit="us", measured=times_us[size], expected=expected_us, range=(low_us, high_us)
        )
        measured, high, expected, low = (size * share / us / 1000 for us in (times_us[size], *ranges[size]))
        yield ComparedFigure(name=name, unit="GB/s (busbw)", measured=measured, expected=expected, range=(low, high))


def _misfit(inferred: CollectiveScenario, size_bytes: int, time_us: float, overrides: dict[str, Any]) -> float:
    """Returns the fit error with some keys overridden, or infinity if that scenario does not run."""
    try:
        return fit_error([time_us / inferred.predict(size_bytes, overrides)[1][1]])
    except InputError:
        return math.inf
