"""The `epsim explore` command, which looks for hangs and races under many schedules."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from epsim._util.errors import InputError
from epsim.cli.options import (
    Assignments,
    CalibrationFile,
    Json,
    ProtocolName,
    check_outputs,
    find_changed_cases,
    print_json,
    scenario_from_arguments,
)
from epsim.cli.process import loading_modules

if TYPE_CHECKING:
    from epsim.studies.explore.case_explorer import CaseExplorer

_SCENARIO_FOR_PROTOCOLS = "demo/small_cluster"


def explore(
    scenario: Annotated[
        str | None,
        Argument(help=f"A scenario file or name. With --protocol, the default is {_SCENARIO_FOR_PROTOCOLS}."),
    ] = None,
    protocol: ProtocolName = None,
    schedules: Annotated[
        int | None, Option(help="The number of schedules to try. The default is the scenario's, or else 200.")
    ] = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Search every order of a small case, in at most 10,000 schedules by default.")
    ] = False,
    assignments: Assignments = None,
    case: Annotated[str | None, Option(help="Explore only this case of the scenario.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The replay file to write. The default is NAME.replay.toml.")
    ] = None,
    trace: Annotated[
        Path | None, Option(help="Write the shrunk failure's steps as a timeline that Perfetto opens.")
    ] = None,
    calibration: CalibrationFile = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Also list every default and blocked role.")] = False,
    as_json: Json = False,
) -> None:
    """Run a scenario under many schedules to find hangs and races.

    A failure is shrunk to a smaller scenario and the few choices that matter, and written to a file that replays it.
    """
    with loading_modules():
        from epsim.formats.scenario_lookup_and_paths import find_scenario
        from epsim.formats.validation import error_context
        from epsim.inputs.import_protocol import import_protocol
        from epsim.report.exploration import print_exploration, print_replay_command, warn_of_long_search
        from epsim.studies.explore.case_explorer import CaseExplorer
        from epsim.studies.explore.duration import estimate_duration
    from epsim.studies.explore.shrinking import write_replay_file

    if not (scenario or protocol):
        raise InputError("give a scenario to explore, or a protocol of your own with --protocol module:function")
    path = find_scenario(scenario or _SCENARIO_FOR_PROTOCOLS)
    assignments = [*(["exhaustive=true"] if exhaustive else []), *(assignments or [])]
    stated = scenario_from_arguments(
        scenario or _SCENARIO_FOR_PROTOCOLS, assignments, schedules=schedules, calibration=calibration
    )
    name = path.stem if scenario or not protocol else protocol.rpartition(":")[2]
    factory, output = import_protocol(protocol) if protocol else None, output or Path(f"{name}.replay.toml")
    if protocol:  # The replay file takes these keys.
        title = f"{(stated.title or path.stem).partition(', with --protocol ')[0]}, with --protocol {protocol}"
        stated = stated.override({"title": title, "needs_protocol": protocol.strip()})
    check_outputs(output, trace, inputs=(path, stated.model_dump()))
    with error_context(scenario):
        explorer = CaseExplorer(stated, output, only=case, protocol=factory)
        if trace and len(explorer.chosen) > 1:
            raise InputError(f"--trace needs a single run. Choose a --case: {', '.join(explorer.chosen)}")
        for each in explorer.chosen:
            warn_of_long_search(each, estimate_duration(explorer.cases[each], factory))
        unmet_expectations = [explorer.unmet(name) for name in explorer.chosen]
    if as_json:
        print_json(explorer.as_json())
    else:
        changed = find_changed_cases(explorer, scenario or _SCENARIO_FOR_PROTOCOLS, protocol)
        print_exploration(explorer, verbose=verbose, changed_cases=changed)
    for replay in explorer.replays.values():
        write_replay_file(replay.scenario, replay.path)
        if not as_json:
            print_replay_command(replay, protocol)
    if trace:
        _write_trace(trace, explorer)
    raise typer.Exit(1 if any(unmet_expectations) else 0)


def _write_trace(path: Path, explorer: "CaseExplorer") -> None:
    """Writes the timeline of the shrunk failure, or of the timed run if nothing failed."""
    from epsim.backends.case_runner import CaseRunner
    from epsim.cli.run_output_files import RunOutputFiles
    from epsim.studies.explore.shrinking import without_schedules

    (case,) = explorer.chosen
    scenario = explorer.replays[case].scenario if explorer.replays else without_schedules(explorer.cases[case])
    RunOutputFiles(None, None, path, None, None).write(CaseRunner(scenario, "sim", protocol=explorer.protocol))
