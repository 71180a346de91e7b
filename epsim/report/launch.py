"""Prints what a launch line starts, and whether it works."""

from epsim.backends.case_runner import UNNAMED
from epsim.backends.launch_runner import LaunchRunner
from epsim.formats.scenario import Scenario
from epsim.inputs.launch import LaunchFile
from epsim.inputs.launch.launch import LaunchedServer
from epsim.report.blocks import Indented, Table, Text
from epsim.report.console import heading, printable, show, table
from epsim.report.run_result import OUTCOME_MEANINGS, add_findings, cases_table, print_cases


def print_launch(launch: LaunchFile) -> None:
    """Prints what `epsim inspect` read."""
    for server in launch.servers:
        show(heading(_title(server)), Indented(_server_table(launch, server)))
    show(printable(f"{launch.why_no_run}.") if launch.why_no_run else "`epsim run` also makes the library's checks.")


def print_launch_results(runner: LaunchRunner, *, verbose: bool) -> None:
    """Prints the verdict, then each server, and then what its phases add."""
    launch = runner.launch
    show(_verdict(runner))
    for server in launch.servers:
        show("", heading(_title(server)), Indented(_server_table(launch, server)))
    if verbose:
        show("")
        print_cases(runner, verbose=True)
        return
    only_phase = next(iter(launch.server_of(UNNAMED).calls_by_case))
    results = {case or only_phase: runner.result(case) for case in runner.chosen}
    if not launch.refusal:
        show("", Indented(cases_table(results)))
    shown = [finding for server in launch.servers for finding in server.deployment.findings]
    for case, result in results.items():
        if new := tuple(finding for finding in result.findings if finding not in shown):
            cases = [other for other, each in results.items() if set(new) <= set(each.findings)]
            add_findings(grid := table(), new)
            show("", heading(" and ".join(cases) if len(cases) < 3 else case), Indented(grid))
            shown += new


def _verdict(runner: LaunchRunner) -> Text:
    launch, outcome = runner.launch, runner.worst_result.outcome
    if launch.refusal:
        return Text("abort, it does not start", "red")
    if runner.why_unknown:
        return Text(f"unknown, {runner.why_unknown}", "red")
    if outcome != "ok":
        return Text(f"{outcome}, {OUTCOME_MEANINGS[outcome]}", "red")
    findings = [finding for server in launch.servers for finding in server.deployment.findings]
    findings += [finding for case in runner.chosen for finding in runner.result(case).findings]
    if not (warnings := {finding for finding in findings if finding.severity == "warning"}):
        return Text("ok, its dispatch and combine run", "green")
    noun = "warning" if len(warnings) == 1 else "warnings"
    if slip := next((slip for server in launch.servers for slip in server.slips), None):
        return Text(f"ok, but it may not start as written: {printable(slip)}. Read the {noun}", "yellow")
    return Text(f"ok, its dispatch and combine run, but read the {noun} below", "yellow")


def _title(server: LaunchedServer) -> str:
    return " ".join(filter(None, (server.framework.title, server.version))) + f", {server.where}"


def _server_table(launch: LaunchFile, server: LaunchedServer) -> Table:
    grid = table()
    if scenario := launch.scenario:
        cases = scenario.cases()
        for case in server.calls_by_case:
            grid.add_row(case.partition(",")[0], _describe_calls(cases.get(case, scenario)))
    details = {
        "unknown": server.deployment.not_modelled,
        "not understood": ", ".join(server.not_understood),
        "assumed": "\n".join(server.deployment.assumed),
    }
    for label, text in details.items():
        if text:
            grid.add_row(label, printable(text))
    add_findings(grid, server.deployment.findings)
    return grid


def _describe_calls(scenario: Scenario) -> str:
    workload, nodes = scenario.workload, scenario.cluster.nodes
    parts = [f"{scenario.stack.library} {workload.mode}", f"EP{workload.ep}" + (f" on {nodes} nodes" if nodes else "")]
    parts.append(f"{workload.tokens:,} {workload.dispatch_dtype} tokens per rank")
    if workload.max_tokens:
        parts.append(f"buffers for {workload.max_tokens:,}")
    return ", ".join(parts)
