"""The `epsim plan` command."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import typer

from epsim._util.errors import InputError, did_you_mean
from epsim._util.user_paths import path_exists
from epsim.cli import plan_options as flags
from epsim.cli.options import (
    Assignments,
    CalibrationFile,
    CsvFile,
    Json,
    ReportFile,
    check_outputs,
    print_json,
    scenario_from_arguments,
)
from epsim.cli.process import loading_modules
from epsim.cli.study_options import Scheduler, announce, parse_counts, parse_list, resumable_simulation_pool

if TYPE_CHECKING:
    from epsim.job.compute.number_formats import NumberFormat
    from epsim.job.compute.step_shape import StepPhase
    from epsim.studies.plan.demand import Demand

_MAX_WEIGHT_BITS = 32
_MAX_CURRENCY_CHARS = 8


def plan(
    model: flags.Model,
    topology: flags.Topologies,
    gpus: flags.Gpus = None,
    price: flags.Prices = None,
    currency: flags.Currency = "$",
    target_ms: flags.Target = None,
    tokens: flags.Batches = None,
    max_batch: flags.MaxBatch = None,
    ep: flags.EpSizes = None,
    library: flags.Libraries = None,
    mode: flags.Mode = None,
    phase: flags.PhaseName = None,
    context: flags.Context = None,
    weights: flags.Weights = None,
    weight_bits: flags.WeightBits = None,
    kv_dtype: flags.KvDtype = None,
    attention_tp: flags.AttentionTp = None,
    mtp_draft_tokens: flags.DraftTokens = 0,
    mtp_accepted: flags.Accepted = None,
    overlap: flags.Overlap = True,
    framework: flags.Framework = "sglang",
    attention_us: flags.AttentionTimes = None,
    expert_us: flags.ExpertTimes = None,
    communication_only: flags.CommunicationOnly = False,
    reserve_gib: flags.Reserve = None,
    requests_per_s: flags.RequestRate = None,
    input_tokens: flags.InputTokens = None,
    output_tokens: flags.OutputTokens = None,
    ttft_ms: flags.FirstTokenTarget = None,
    verbose: flags.Verbose = False,
    all_libraries: flags.AllLibraries = False,
    memory: flags.Memory = False,
    trace: flags.TraceFile = None,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    scheduler: Scheduler = None,
    report: ReportFile = None,
    csv: CsvFile = None,
    as_json: Json = False,
) -> None:
    """Recommend hardware, a library, an EP size and a batch for a model, from its config.json and your prices."""
    with announce("Planning"), loading_modules(runs_only_epsim=not (scheduler or report)):
        from epsim.job.compute.number_formats import KV_FORMATS, find_format
        from epsim.report.plan.answer import PlanAnswer
        from epsim.studies.plan import request as inputs
        from epsim.studies.plan.demand import DEFAULT_MAX_EP, plan_demand
        from epsim.studies.plan.planner import make_plan

    topologies, ep_sizes = _parse_topologies(topology), parse_counts("--ep", ep)
    batches = parse_counts("--tokens", tokens)
    conflicts: dict[str, object] = {
        "--context": context is not None,
        "--phase": phase,
        "--communication-only": communication_only,
        "--attention-us": attention_us,
        "--expert-us": expert_us,
    }
    demand = _parse_demand(requests_per_s, input_tokens, output_tokens, ttft_ms, target_ms, gpus, conflicts)
    if gpus is None and not (ep_sizes or demand):
        raise InputError("give --gpus, the number of GPUs that you can buy, or give the EP sizes to try with --ep")
    if not 0 < len(currency) <= _MAX_CURRENCY_CHARS or not currency.isprintable():
        raise InputError(f"--currency {currency!r:.80}: expected a symbol or a code, such as $ or EUR")
    stated_phase = "decode" if demand else _parse_phase(phase)
    per_topology = partial(inputs.parse_per_topology, topologies=topologies)
    price, weights, kv_dtype, attention_tp = map(_split_assignments, (price, weights, kv_dtype, attention_tp))
    parse_profile = partial(inputs.parse_compute_profile, batches=batches or [inputs.default_batch(stated_phase, None)])
    is_complete = as_json or csv or all_libraries or memory
    is_detailed = verbose or report or demand or len(topologies) == 1
    request = inputs.PlanRequest(
        base=scenario_from_arguments(None, assignments, model=model, mode=mode, calibration=calibration),
        topologies=topologies,
        gpus=max(ep_sizes, default=DEFAULT_MAX_EP) if gpus is None else gpus,
        stated_batches=batches,
        stated_phase=stated_phase,
        context=demand.mean_context if demand else inputs.DEFAULT_CONTEXT if context is None else context,
        ep_sizes=ep_sizes,
        libraries=parse_list(library),
        attention_profiles=per_topology("--attention-us", attention_us, parse_value=parse_profile),
        expert_profiles=per_topology("--expert-us", expert_us, parse_value=parse_profile),
        prices=per_topology("--price", price, parse_value=inputs.parse_positive),
        currency=currency,
        target_ms=target_ms,
        stated_max_batch=max_batch,
        overlap=overlap,
        framework=framework.strip().lower(),
        weights=_parse_weights(weights, weight_bits, topologies),
        kv_formats=per_topology(
            "--kv-dtype", kv_dtype, parse_value=partial(find_format, formats=KV_FORMATS), has_default=True
        ),
        attention_tp=per_topology("--attention-tp", attention_tp, parse_value=inputs.parse_whole, has_default=True),
        draft_tokens=mtp_draft_tokens,
        accepted_tokens=mtp_accepted,
        communication_only=communication_only,
        scope="every library" if is_complete else "every EP size" if is_detailed else "every topology",
        reserve_gib=reserve_gib,
    )
    check_outputs(report, csv, trace, inputs=(request.base.model_dump(), topologies))
    with resumable_simulation_pool(scheduler) as pool:
        study = partial(plan_demand, demand=demand) if demand else make_plan
        with announce("Planning"):
            answer = PlanAnswer(study(request, pool=pool, with_buffer_limits=memory), all_libraries=all_libraries)
        if as_json:
            print_json(answer.study.as_json())
        else:
            answer.show(verbose=verbose)
        answer.write_files(pool, csv=csv, report=report, trace=trace)
    raise typer.Exit(0 if answer.is_positive else 1)


def _parse_topologies(arguments: list[str]) -> list[str]:
    """Splits each argument at its commas, unless it names a file or none of its parts is a preset or a file."""
    from epsim.inputs.load_topology import list_topology_presets

    names = []
    for argument in arguments:
        parts = [part.strip() for part in argument.split(",") if part.strip()]
        is_list = "," in argument and not path_exists(Path(argument))
        is_list = is_list and any(part.lower() in list_topology_presets() or path_exists(Path(part)) for part in parts)
        names += parts if is_list else [argument]
    return list(dict.fromkeys(names))


def _split_assignments(arguments: list[str] | None) -> list[str]:
    """Splits `A=1,B=2` in two. Any other comma may belong to a file's name."""
    split = []
    for argument in arguments or ():
        parts = [part.strip() for part in argument.split(",")]
        split += parts if all("=" in part for part in parts) else [argument]
    return split


def _parse_phase(phase: str | None) -> "StepPhase | None":
    from epsim.job.compute.step_shape import StepPhase

    by_name = {name: name for name in get_args(StepPhase)}
    if phase is not None and phase.strip().lower() not in by_name:
        raise InputError(f"--phase {phase!r} is not known. {did_you_mean(phase, by_name)}")
    return by_name.get((phase or "").strip().lower())


def _parse_weights(weights: list[str] | None, bits: int | None, topologies: list[str]) -> "dict[str, NumberFormat]":
    from epsim.job.compute.number_formats import WEIGHT_FORMATS, find_format, format_of_bits
    from epsim.studies.plan.request import parse_per_topology

    if bits is None:
        parse = partial(find_format, formats=WEIGHT_FORMATS)
        return parse_per_topology("--weights", weights, topologies, parse, has_default=True)
    if weights:
        raise InputError("give either --weights or --weight-bits")
    if not 1 <= bits <= _MAX_WEIGHT_BITS:
        raise InputError(f"--weight-bits {bits}: expected 1 to {_MAX_WEIGHT_BITS}")
    return dict.fromkeys(topologies, format_of_bits(bits))


def _parse_demand(
    requests_per_s: float | None,
    input_tokens: int | None,
    output_tokens: int | None,
    ttft_ms: float | None,
    target_ms: float | None,
    gpus: int | None,
    conflicts: dict[str, object],
) -> "Demand | None":
    """Returns the demand, or None if none of its flags is given. `conflicts` holds the flags that it excludes."""
    from epsim.studies.plan.demand import Demand

    given = {"--requests-per-s": requests_per_s, "--input-tokens": input_tokens, "--output-tokens": output_tokens}
    given |= {"--ttft-ms": ttft_ms}
    if all(value is None for value in given.values()):
        return None
    if requests_per_s is None or input_tokens is None or output_tokens is None or ttft_ms is None or target_ms is None:
        missing = [flag for flag, value in (given | {"--target-ms": target_ms}).items() if value is None]
        raise InputError(f"a demand also needs {', '.join(missing)}")
    if conflict := next((flag for flag, value in conflicts.items() if value), None):
        raise InputError(f"a demand estimates both phases from its own lengths, so remove {conflict}")
    return Demand(
        requests_per_s=requests_per_s,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        ttft_ms=ttft_ms,
        max_gpus=gpus,
    )
