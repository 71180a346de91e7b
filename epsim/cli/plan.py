"""The `epsim plan` command."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from epsim._util.errors import InputError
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
from epsim.cli.study_options import Scheduler, parse_counts, parse_list, resumable_simulation_pool

if TYPE_CHECKING:
    from epsim.studies.plan.planner import Plan
    from epsim.studies.simulation_pool import SimulationPool

_DEFAULT_TOKENS = 128
_MAX_BATCH_FACTOR = 4
_TIMES = "[TOPOLOGY=]US[@TOKENS],..."

_Model = Annotated[str, Option(help="A model preset, or a Hugging Face config.json.")]
_Topologies = Annotated[list[str], Option(help="A topology preset or file. Repeat the flag to compare several.")]
_Gpus = Annotated[int | None, Option(help="The GPU budget. The default is the largest --ep.")]
_Tokens = Annotated[
    list[str] | None,
    Option(metavar="N,...", help="The batches to try, in tokens per GPU. The default is 128; use 4096 for prefill."),
]
_EpSizes = Annotated[
    list[str] | None, Option(metavar="N,...", help="The EP sizes to try. By default they follow from --gpus.")
]
_Libraries = Annotated[list[str] | None, Option(metavar="NAME,...", help="The libraries to try. The default is all.")]
_Mode = Annotated[str | None, Option(help="Try only this mode: normal or low_latency.")]
_AttentionTimes = Annotated[
    list[str] | None,
    Option(
        metavar=_TIMES,
        help="The time of one layer's attention on one GPU, such as h100-ib=210@32,420@128. "
        "Without compute times, the plan ranks by communication alone.",
    ),
]
_ExpertTimes = Annotated[list[str] | None, Option(metavar=_TIMES, help="The time of one layer's experts on one GPU.")]
_Overlap = Annotated[
    bool, Option(help="Whether your engine has two-batch overlap. It is estimated by a formula, and is not simulated.")
]
_Target = Annotated[
    float | None, Option(help="The longest acceptable step. In decode, this is the time per output token (TPOT).")
]
_MaxBatch = Annotated[
    int | None,
    Option(help="The largest batch per GPU that your KV cache allows. The default is 4 times the largest --tokens."),
]
_Prices = Annotated[
    list[str] | None, Option(metavar="[TOPOLOGY=]PRICE", help="The price per GPU-hour, in any one currency.")
]
_WeightBits = Annotated[int, Option(help="The number of bits per expert weight.")]
_Reserve = Annotated[
    float | None, Option(help="The memory per GPU to reserve for attention and the KV cache. The default is 25%.")
]
_Memory = Annotated[bool, Option("--memory", help="Also show memory use, and the largest max_tokens that works.")]
_AllLibraries = Annotated[bool, Option("--all", help="Show every library, and not only the best for each EP size.")]


def plan(
    model: _Model,
    topology: _Topologies,
    gpus: _Gpus = None,
    tokens: _Tokens = None,
    ep: _EpSizes = None,
    library: _Libraries = None,
    mode: _Mode = None,
    attention_us: _AttentionTimes = None,
    expert_us: _ExpertTimes = None,
    overlap: _Overlap = True,
    target_ms: _Target = None,
    max_batch: _MaxBatch = None,
    price: _Prices = None,
    weight_bits: _WeightBits = 8,
    reserve_gib: _Reserve = None,
    memory: _Memory = False,
    all_libraries: _AllLibraries = False,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    scheduler: Scheduler = None,
    report: ReportFile = None,
    csv: CsvFile = None,
    as_json: Json = False,
) -> None:
    """Compare hardware, libraries and EP sizes for a model: what works, how fast it is, and what it costs."""
    from epsim.formats.scenario import MAX_TOKENS
    from epsim.studies.plan.planner import make_plan
    from epsim.studies.plan.request import PlanRequest, parse_compute_profile, parse_per_topology, parse_positive

    topologies, ep_sizes = list(dict.fromkeys(topology)), parse_counts("--ep", ep)
    batches = parse_counts("--tokens", tokens) or [_DEFAULT_TOKENS]
    if gpus is None and not ep_sizes:
        raise InputError("give --gpus, the number of GPUs that you can buy, or give the EP sizes to try with --ep")
    parse_profile = partial(parse_compute_profile, batches=batches)
    request = PlanRequest(
        base=scenario_from_arguments(None, assignments, model=model, mode=mode, calibration=calibration),
        topologies=topologies,
        gpus=max(ep_sizes) if gpus is None else gpus,
        batches=batches,
        ep_sizes=ep_sizes,
        libraries=parse_list(library),
        attention_profiles=parse_per_topology("--attention-us", attention_us or [], topologies, parse_profile),
        expert_profiles=parse_per_topology("--expert-us", expert_us or [], topologies, parse_profile),
        prices=parse_per_topology("--price", price or [], topologies, parse_positive),
        target_ms=target_ms,
        max_batch=min(_MAX_BATCH_FACTOR * max(batches), MAX_TOKENS) if max_batch is None else max_batch,
        overlap=overlap,
        weight_bits=weight_bits,
        reserve_gib=reserve_gib,
    )
    check_outputs(report, csv, inputs=(request.base.model_dump(), topologies))
    with resumable_simulation_pool(scheduler) as pool:
        result = make_plan(request, pool, with_buffer_limits=memory)
        _write_files(result, pool, csv=csv, report=report, all_libraries=all_libraries)
    _print_plan(result, as_json=as_json, all_libraries=all_libraries)
    raise typer.Exit(0 if result.eligible else 1)


def _write_files(
    result: "Plan", pool: "SimulationPool", *, csv: Path | None, report: Path | None, all_libraries: bool
) -> None:
    """Writes the requested files. The page needs `pool`, because its chart shows more batches than the plan has."""
    if csv:
        from epsim.report.exports import write_csv

        document = result.as_json()
        write_csv(csv, ({"table": name} | row for name in ("candidates", "at_largest_batch") for row in document[name]))
    if report:
        from epsim.report.html.command_pages import write_plan_page
        from epsim.studies.plan.planner import simulate_batch_curves

        write_plan_page(report, result, simulate_batch_curves(result, pool), all_libraries=all_libraries)


def _print_plan(result: "Plan", *, as_json: bool, all_libraries: bool) -> None:
    from epsim.report.console import show_blocks
    from epsim.report.plan.recommendation import plan_headline
    from epsim.report.plan.sections import plan_blocks

    if as_json:
        print_json(result.as_json())
    else:
        show_blocks([plan_headline(result), *plan_blocks(result, all_libraries=all_libraries)])
