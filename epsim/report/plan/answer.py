"""The output of `epsim plan`, for a budget or for a demand: the screen, the page, the CSV file and the trace."""

import sys
from dataclasses import dataclass
from pathlib import Path

from epsim.report.blocks import Block
from epsim.report.console import show_blocks
from epsim.report.exports import write_csv
from epsim.report.plan.demand import demand_blocks, demand_detail_blocks, demand_headline
from epsim.report.plan.layer_trace import write_layer_trace
from epsim.report.plan.recommendation import plan_headline
from epsim.report.plan.sections import answer_blocks, buffer_limit_blocks, detail_blocks
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.demand import DemandPlan
from epsim.studies.plan.planner import Plan, simulate_batch_curves
from epsim.studies.simulation_pool import SimulationPool


@dataclass(frozen=True)
class PlanAnswer:
    study: Plan | DemandPlan
    all_libraries: bool

    @property
    def plan(self) -> Plan:
        """The plan that the details and the chart show, which for a demand is that of decode."""
        return self.study.decode if isinstance(self.study, DemandPlan) else self.study

    @property
    def chosen(self) -> list[Candidate]:
        """The candidates of that plan that the answer ranks, best first."""
        if isinstance(self.study, DemandPlan):
            return [each.decode.candidate for each in self.study.eligible]
        return self.study.eligible

    @property
    def is_positive(self) -> bool:
        """Whether something works and meets the targets."""
        return bool(self.chosen if isinstance(self.study, DemandPlan) else self.study.usable)

    @property
    def headline(self) -> str:
        return demand_headline(self.study) if isinstance(self.study, DemandPlan) else plan_headline(self.study)

    def first_screen(self) -> list[Block]:
        if isinstance(self.study, DemandPlan):
            return [*demand_blocks(self.study), *buffer_limit_blocks(self.plan)]
        return [*answer_blocks(self.plan, all_libraries=self.all_libraries), *buffer_limit_blocks(self.plan)]

    def details(self) -> list[Block]:
        pools = demand_detail_blocks(self.study) if isinstance(self.study, DemandPlan) else ()
        return [*pools, *detail_blocks(self.plan, all_libraries=self.all_libraries)]

    def show(self, *, verbose: bool) -> None:
        rest = self.details() if verbose else ["Add -v for the details, or --report FILE.html for a page with a chart."]
        show_blocks([self.headline, *self.first_screen(), *rest])

    def write_files(self, pool: SimulationPool, *, csv: Path | None, report: Path | None, trace: Path | None) -> None:
        """Writes the requested files. The page needs `pool`, because its chart shows more batches than the plan has."""
        if csv:
            document = self.study.as_json()
            tables = ["candidates", "at_largest_batch", *(["recommendation"] if self.study is not self.plan else [])]
            write_csv(csv, ({"table": name} | row for name in tables for row in document[name]))
        if trace and (traced := next(iter(self.chosen or self.plan.usable), None)):
            write_layer_trace(trace, traced)
        elif trace:
            print("epsim: no candidate works and meets the target, so there is no trace.", file=sys.stderr)
        if report:
            from epsim.report.html.plan_page import write_plan_page  # Matplotlib is slow to import.

            write_plan_page(
                report,
                self.plan,
                headline=self.headline,
                answer=self.first_screen(),
                details=self.details(),
                best=next(iter(self.chosen), None),
                curves=simulate_batch_curves(self.plan, self.chosen, pool),
            )
