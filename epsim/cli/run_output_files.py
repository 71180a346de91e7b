"""The files that `epsim run` writes beside its answer."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from epsim._util.errors import InputError
from epsim.cli.options import check_outputs

if TYPE_CHECKING:
    from epsim.backends.case_runner import CaseRunner


@dataclass(frozen=True)
class RunFiles:
    report: Path | None
    csv: Path | None
    trace: Path | None
    matrix: Path | None
    matrix_of: str | None

    def check(self, suite: "CaseRunner", backend: str, scenario: str | None) -> None:
        inputs = scenario, [case.model_dump() for case in suite.cases.values()]
        check_outputs(self.report, self.csv, self.trace, self.matrix, inputs=inputs)
        if self.matrix_of and not self.matrix:
            raise InputError("--matrix-of needs --matrix FILE")
        if (self.trace or self.matrix) and backend == "gpu":
            raise InputError("--trace and --matrix come from the simulation; leave out --backend gpu")
        if (self.trace or self.matrix) and len(suite.chosen) > 1:
            raise InputError(f"--trace and --matrix are for one run. Choose a --case: {', '.join(suite.chosen)}")

    def write(self, suite: "CaseRunner") -> None:
        if self.trace or self.matrix:
            self._write_details(suite)
        if self.csv:
            from epsim.report.exports import write_csv

            document = suite.as_json()
            write_csv(self.csv, document.get("cases", [document]))
        if self.report:
            from epsim.report.command_pages import write_run_page

            write_run_page(self.report, suite)

    def _write_details(self, suite: "CaseRunner") -> None:
        from epsim.backends.sim.predict import predict_in_detail
        from epsim.inputs.resolve import resolve
        from epsim.report.exports import write_matrix, write_trace

        job = resolve(suite.cases[suite.chosen[0]])
        _, verdict = predict_in_detail(job)
        if not verdict.timeline:
            print("epsim: it stops before its first kernel, so there is no trace or matrix to write.", file=sys.stderr)
            return
        if self.matrix:
            write_matrix(self.matrix, verdict, self.matrix_of)
        if self.trace:
            write_trace(self.trace, verdict, job.topology.node.tolist(), suite.title)
