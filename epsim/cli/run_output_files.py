"""Checks and writes the optional output files of `epsim run`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from epsim._util.errors import InputError, did_you_mean
from epsim.cli.options import check_outputs

if TYPE_CHECKING:
    from epsim.backends.case_runner import CaseRunner


@dataclass(frozen=True)
class RunOutputFiles:
    """The values of --report, --csv, --trace, --matrix and --matrix-of."""

    report: Path | None
    csv: Path | None
    trace: Path | None
    matrix: Path | None
    matrix_of: str | None

    def check(self, runner: "CaseRunner", backend: str, scenario: str | None) -> None:
        """Raises `InputError`, before anything runs, if the files cannot be written for this run."""
        inputs = scenario, [case.model_dump() for case in runner.cases.values()]
        check_outputs(self.report, self.csv, self.trace, self.matrix, inputs=inputs)
        if self.matrix_of and not self.matrix:
            raise InputError("--matrix-of needs --matrix FILE")
        if (self.trace or self.matrix) and backend == "gpu":
            raise InputError("--trace and --matrix come from the simulator, so leave out --backend gpu")
        if (self.trace or self.matrix) and len(runner.chosen) > 1:
            raise InputError(f"--trace and --matrix need a single run. Choose a --case: {', '.join(runner.chosen)}")

    def write(self, runner: "CaseRunner", print_result: Callable[[], None] = lambda: None) -> None:
        """Calls `print_result` before any file is written, so that a full disk does not lose the result."""
        if self.trace or self.matrix:
            self._write_trace_and_matrix(runner, print_result)
        else:
            print_result()
        if self.csv:
            from epsim.report.exports import write_csv

            document = runner.as_json()
            write_csv(self.csv, document.get("cases", [document]))
        if self.report:
            from epsim.report.html.command_pages import write_run_page

            write_run_page(self.report, runner)

    def _write_trace_and_matrix(self, runner: "CaseRunner", print_result: Callable[[], None]) -> None:
        from epsim.backends.sim.predict import predict_in_detail
        from epsim.inputs.resolve import resolve
        from epsim.report.exports import write_matrix, write_trace

        job = resolve(runner.cases[runner.chosen[0]])
        _, record = predict_in_detail(job, protocol=runner.protocol)
        if record.timeline and self.matrix_of and self.matrix_of not in record.pair_bytes:
            hint = did_you_mean(self.matrix_of, record.pair_bytes)
            raise InputError(f"--matrix-of {self.matrix_of!r}: this run has no such call. {hint}")
        print_result()
        if not record.timeline:
            print("epsim: the run stops before its first kernel, so there is no trace or matrix.", file=sys.stderr)
            return
        if self.matrix:
            write_matrix(self.matrix, record, self.matrix_of)
        if self.trace:
            write_trace(self.trace, record, job.topology.node.tolist(), runner.title)
