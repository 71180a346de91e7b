"""What exploring found: each result, then the smallest case that replays it."""

import shlex

from epsim._util.files import write_stdout
from epsim.report.console import printable, show
from epsim.report.run_result import print_suite
from epsim.studies.explore.cases import Exploration, Replay


def print_exploration(exploration: Exploration) -> None:
    print_suite(exploration)
    for replay in exploration.replays.values():
        show("", f"Shrunk to {_size(replay)}: {printable(replay.result.findings[0].message.splitlines()[0])}")
        write_stdout(f"Replay it with: epsim run {printable(shlex.quote(str(replay.path)))}")


def _size(replay: Replay) -> str:
    workload, filled_in = replay.scenario.workload, replay.result.filled_in
    ep, tokens = workload.ep or filled_in["workload.ep"], workload.tokens or filled_in["workload.tokens"]
    return f"ep {ep}, tokens {tokens}, faults {len(replay.scenario.fault)}"
