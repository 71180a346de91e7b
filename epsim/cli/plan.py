"""`epsim plan`."""

from functools import partial
from typing import Annotated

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
    stated_scenario,
)
from epsim.cli.study_options import Scheduler, counts, listed, simulating

_TIMES = "[TOPOLOGY=]US[@TOKENS],..."
_SEARCH_FACTOR = 4


def plan(
    model: Annotated[str, Option(help="A preset or a Hugging Face config.json.")],
    topology: Annotated[list[str], Option(help="A preset or a topology file. Repeat it for each candidate.")],
    gpus: Annotated[int | None, Option(help="The GPU budget. By default, the widest --ep.")] = None,
    tokens: Annotated[
        list[str] | None, Option(metavar="N,...", help="Batches on each GPU: 128 by default, 4096 for prefill.")
    ] = None,
    ep: Annotated[list[str] | None, Option(metavar="N,...", help="Widths to try, in place of the usual ones.")] = None,
    library: Annotated[list[str] | None, Option(metavar="NAME,...", help="Libraries to try, in place of all.")] = None,
    mode: Annotated[str | None, Option(help="Try only normal or low_latency.")] = None,
    attention_us: Annotated[
        list[str] | None, Option(metavar=_TIMES, help="A layer's attention on one GPU, such as h100-ib=210@32,420@128.")
    ] = None,
    expert_us: Annotated[list[str] | None, Option(metavar=_TIMES, help="A layer's experts on one GPU.")] = None,
    overlap: Annotated[bool, Option(help="Whether your engine has two-batch overlap.")] = True,
    target_ms: Annotated[float | None, Option(help="The longest step: in decode, the time per output token.")] = None,
    max_batch: Annotated[
        int | None, Option(help="The most tokens that a GPU's KV cache holds. By default, 4 times the largest batch.")
    ] = None,
    price: Annotated[list[str] | None, Option(metavar="[TOPOLOGY=]PRICE", help="Of one GPU for an hour.")] = None,
    weight_bits: Annotated[int, Option(help="The size of an expert's weights.")] = 8,
    reserve_gib: Annotated[
        float | None, Option(help="GPU memory for attention and the KV cache. By default, a quarter of it.")
    ] = None,
    memory: Annotated[bool, Option("--memory", help="Also find the largest legal max_tokens.")] = False,
    every: Annotated[bool, Option("--all", help="Show every library, and not only the best at each width.")] = False,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    scheduler: Scheduler = None,
    report: ReportFile = None,
    csv: CsvFile = None,
    as_json: Json = False,
) -> None:
    """Rank hardware, libraries and widths for a model: what works, how fast, and at what cost."""
    from epsim.formats.scenario import MAX_TOKENS
    from epsim.report.console import show_blocks
    from epsim.report.exports import write_csv
    from epsim.report.plan_details import plan_blocks
    from epsim.report.plan_recommendation import answer
    from epsim.studies.plan.ranking import batch_curves, make_plan
    from epsim.studies.plan.request import PlanRequest, by_topology, parse_profile, positive

    topologies, widths, batches = list(dict.fromkeys(topology)), counts("--ep", ep), counts("--tokens", tokens) or [128]
    if gpus is None and not widths:
        raise InputError("give --gpus, the number of GPUs that you can buy, or the widths to try with --ep")
    profile = partial(parse_profile, batches=batches)
    request = PlanRequest(
        base=stated_scenario(None, assignments, model=model, mode=mode, calibration=calibration),
        topologies=topologies,
        gpus=max(widths) if gpus is None else gpus,
        batches=batches,
        widths=widths,
        libraries=listed(library),
        attention=by_topology("--attention-us", attention_us or [], topologies, profile),
        experts=by_topology("--expert-us", expert_us or [], topologies, profile),
        prices=by_topology("--price", price or [], topologies, positive),
        target_ms=target_ms,
        max_batch=min(_SEARCH_FACTOR * max(batches), MAX_TOKENS) if max_batch is None else max_batch,
        overlap=overlap,
        weight_bits=weight_bits,
        reserve_gib=reserve_gib,
    )
    check_outputs(report, csv, inputs=(request.base.model_dump(), topologies))
    with simulating(scheduler) as simulator:
        found = make_plan(request, simulator, with_ceilings=memory)
        if csv:
            document = found.as_json()
            tables = "candidates", "at_largest_batch"
            write_csv(csv, ({"table": name} | row for name in tables for row in document[name]))
        if report:
            from epsim.report.command_pages import write_plan_page

            write_plan_page(report, found, batch_curves(found, simulator), every=every)
    if as_json:
        print_json(found.as_json())
    else:
        show_blocks([answer(found), *plan_blocks(found, every=every)])
    raise typer.Exit(0 if found.contenders else 1)
