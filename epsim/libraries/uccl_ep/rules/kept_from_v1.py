"""Gives UCCL-EP the checks that it has kept from DeepEP V1."""

from dataclasses import replace
from functools import wraps
from typing import Any

from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import Rule, Rules
from epsim.libraries.uccl_ep.kernel_config import kernel_job
from epsim.libraries.uccl_ep.options_and_features import UcclJob


def keep(rules: Rules[UcclJob], *v1_rules: Rule[V1Job], **changes: Any) -> None:
    """Adds V1's rules to `rules`, with that stage's source and any other `changes`."""
    for rule in v1_rules:

        @wraps(rule.find_problem)
        def find_problem(job: UcclJob, rule: Rule[V1Job] = rule) -> str | None:
            return rule.find_problem(kernel_job(job))

        rules.add_shared(replace(rule, source="", versions=""), rule.printer, find_problem=find_problem, **changes)
