"""The output of `epsim explore`: each case's result, and the shrunk scenario that replays each failure."""

import shlex

from epsim._util.write_output import write_stdout
from epsim.report.console import printable, show
from epsim.report.run_result import print_cases
from epsim.studies.explore.case_explorer import CaseExplorer, Replay


def print_exploration(explorer: CaseExplorer) -> None:
    print_cases(explorer)
    for replay in explorer.replays.values():
        first_line = printable(replay.result.findings[0].message.splitlines()[0])
        show("", f"The failure was shrunk to {_describe_size(replay)}: {first_line}")
        # The command bypasses rich, which would wrap a long path and so break copying it.
        write_stdout(f"Replay it with: epsim run {printable(shlex.quote(str(replay.path)))}")


def _describe_size(replay: Replay) -> str:
    workload, filled_in = replay.scenario.workload, replay.result.filled_in
    ep, tokens = workload.ep or filled_in["workload.ep"], workload.tokens or filled_in["workload.tokens"]
    num_faults = len(replay.scenario.fault)
    return (
        f"EP{ep} with {tokens} {'token' if tokens == 1 else 'tokens'} per rank"
        f" and {num_faults} {'fault' if num_faults == 1 else 'faults'}"
    )
