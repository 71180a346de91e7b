"""The output of `epsim explore`: each case's result, and the shrunk scenario that replays each failure."""

import shlex
from collections.abc import Sequence

from epsim._util.write_output import write_stdout
from epsim.engine.finding_text import truncate_lines
from epsim.formats.choice import Choice
from epsim.report.console import printable, show
from epsim.report.run_result import print_cases
from epsim.studies.explore.case_explorer import CaseExplorer, Replay

_MAX_CHOICES = 8


def print_exploration(explorer: CaseExplorer, *, verbose: bool) -> None:
    print_cases(explorer, verbose=verbose)
    for replay in explorer.replays.values():
        first_line = printable(replay.result.findings[0].message.splitlines()[0])
        show("", f"The failure was shrunk to {_describe_size(replay)}: {first_line}")
        if replay.scenario.choices is not None:
            show(*_describe_choices(replay.scenario.choices))


def print_replay_command(replay: Replay, protocol_name: str | None) -> None:
    arguments = [str(replay.path), *(("--protocol", protocol_name) if protocol_name else ())]
    # The command bypasses `show`, which would wrap a long path and so break copying it.
    write_stdout(f"Replay it with: epsim run {printable(shlex.join(arguments))}")


def _describe_choices(choices: Sequence[Choice]) -> list[str]:
    if not choices:
        return ["It needs no special order: it shows when the roles and the NICs simply take turns."]
    lines = truncate_lines([printable(choice.describe()) for choice in choices], _MAX_CHOICES)
    return [
        f"It needs {len(choices)} {'choice' if len(choices) == 1 else 'choices'}:",
        *(f"  {line}" for line in lines),
    ]


def _describe_size(replay: Replay) -> str:
    workload, filled_in = replay.scenario.workload, replay.result.filled_in
    ep, tokens = workload.ep or filled_in["workload.ep"], workload.tokens or filled_in["workload.tokens"]
    num_faults = len(replay.scenario.fault)
    return (
        f"EP{ep} with {tokens} {'token' if tokens == 1 else 'tokens'} per rank"
        f" and {num_faults} {'fault' if num_faults == 1 else 'faults'}"
    )
