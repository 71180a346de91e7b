"""The output of `epsim explore`: each case's result, and the shrunk scenario that replays each failure."""

import shlex
import sys
from collections.abc import Sequence

from epsim._util.write_output import write_stdout
from epsim.engine.finding_text import truncate_lines
from epsim.formats.choice import Choice
from epsim.report.console import printable, show
from epsim.report.run_result import print_cases
from epsim.studies.explore.case_explorer import CaseExplorer, Replay
from epsim.studies.explore.duration import SearchDuration

_MAX_CHOICES = 8
_SLOW_SCHEDULE_S, _LONG_SEARCH_S = 0.25, 20


def warn_of_long_search(case: str, duration: SearchDuration) -> None:
    """Says on standard error how long the search of a large case will take, and how to make it shorter."""
    schedule_s, total_s = duration.schedule_s, duration.schedule_s * duration.max_schedules
    if schedule_s >= _SLOW_SCHEDULE_S and total_s >= _LONG_SEARCH_S:
        print(
            f"epsim: {f'case {printable(case)!r}' if case else 'this case'} is large. One schedule takes about"
            f" {_format_duration(schedule_s)} of CPU time, so {duration.max_schedules:,} may take"
            f" {_format_duration(total_s)}. Most races also show in a small case, so try --set workload.tokens=16, a"
            " lower workload.ep, or fewer --schedules.",
            file=sys.stderr,
            flush=True,
        )


def _format_duration(time_s: float) -> str:
    value, unit = (
        (time_s, "s") if time_s < 120 else (time_s / 60, "minutes") if time_s < 7200 else (time_s / 3600, "hours")
    )
    return f"{value:.1f} {unit}" if value < 1 else f"{value:,.0f} {unit}"


def print_exploration(explorer: CaseExplorer, *, verbose: bool, changed_cases: Sequence[str]) -> None:
    print_cases(explorer, verbose=verbose, changed_cases=changed_cases)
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
