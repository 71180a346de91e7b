"""Gathers the facts about a run from its logs, its launch line and its scenario."""

import copy
from collections.abc import Iterator
from typing import Any

from epsim import libraries
from epsim.engine.finding_text import format_ranks
from epsim.formats.scenario import Cluster, Scenario
from epsim.inputs.launch import LaunchFile
from epsim.inputs.load_topology import list_topology_presets, read_cluster_description
from epsim.job.topology.cluster_layout import ClusterLayout
from epsim.studies.diagnose.log_scan import LogScan
from epsim.studies.diagnose.run_facts import CROSSES_NODES, LIBRARY, RunFacts
from epsim.studies.diagnose.waiting_ranks import WaitingRanks

_SET_UP_PER_JOB = frozenset({"imex_channel", "gpudirect_rdma"})
"""A preset describes hardware, and cannot know whether the user's driver and container provide these."""


def gather_facts(scan: LogScan, stated: Scenario, launch: LaunchFile | None) -> RunFacts:
    """Returns all facts about the run. A default that epsim would fill in is not one."""
    facts = copy.deepcopy(scan.fact_reader.facts)
    if launch:
        facts.add_all(_launch_facts(launch), "the launch arguments")
    facts.add_all(dict(_stated_facts(stated)), "the scenario")
    if stated.cluster.topology is not None:
        facts.add_all(_topology_facts(stated), "the topology")
    _add_error_facts(facts, scan)
    if scan.benchmark.settings:
        facts.add("run.is_benchmark", True, "the log")
    if scan.last_progress:
        facts.add("run.has_made_progress", True, scan.last_progress.where)
    for (name, rank), line in scan.fact_reader.activities.items():
        facts.add(name, True, line.where)
        if rank in scan.ranks.silent:
            facts.add(name.replace("run.", "silent_rank."), True, line.where)
    if scan.timeout:
        _add_timeout_facts(facts, scan.ranks)
    return facts


def _add_timeout_facts(facts: RunFacts, ranks: WaitingRanks) -> None:
    if ranks.silent or ranks.local_silent:
        silent = f"{format_ranks(ranks.silent) if ranks.silent else 'a rank of the node'} reported no timeout"
    else:
        silent = "no rank is known to be silent"
    # Ranks that are absent from a node's own barrier are not cut off by the network, so they count as one.
    num_silent = len(ranks.silent or ranks.local_silent[:1])
    facts.add("run.silent_ranks", num_silent, "the timeouts", wording=silent)
    facts.add("run.has_one_silent_rank", num_silent == 1, "the timeouts", wording=silent)
    if where := ranks.where_crosses_nodes:
        facts.add(CROSSES_NODES, True, where, wording="the wait was for another node")
    elif where := ranks.where_single_node:
        facts.add(CROSSES_NODES, False, where, wording="only a run within one node prints this timeout")


def _launch_facts(launch: LaunchFile) -> dict[str, object]:
    """Returns what the launch lines state, whatever the hardware. A fact may have the value of any phase."""
    facts: dict[str, list[object]] = {"run.framework": [server.framework.name for server in launch.servers]}
    if launch.not_modelled:
        return dict(facts)
    phases = [(each.deployment, calls) for each in launch.servers for calls in each.calls_by_case.values()]
    if all(deployment.names_library for deployment, _ in phases):
        facts[LIBRARY] = [name for _, calls in phases for name in calls.possible_libraries]
        for key in ("workload.ep", "workload.mode"):
            facts[key] = [(deployment.keys | calls.keys)[key] for deployment, calls in phases]
    if all(not deployment.hardware.is_assumed or deployment.flags.nnodes for deployment, _ in phases):
        facts[CROSSES_NODES] = [deployment.crosses_nodes for deployment, _ in phases]
    for name in {name for deployment, _ in phases for name in deployment.env}:
        facts[f"stack.env.{name}"] = [deployment.env.get(name) for deployment, _ in phases]
    return dict(facts)


def _stated_facts(stated: Scenario) -> Iterator[tuple[str, Any]]:
    for table in ("cluster", "stack", "workload"):
        for key, value in getattr(stated, table):
            if key == "library" and value:
                yield LIBRARY, libraries.find(value).name
            elif isinstance(value, bool | int | float | str):
                yield f"{table}.{key}", value
            elif isinstance(value, dict) and key != "topology":
                yield from ((f"{table}.{key}.{name}", each) for name, each in value.items())


def _topology_facts(stated: Scenario) -> dict[str, object]:
    """Returns the keys that the topology gives and does not list as assumed, and what follows from them."""
    cluster = read_cluster_description(stated.cluster)
    unknown = {line.partition(":")[0] for line in cluster.assumed}
    if isinstance(stated.cluster.topology, str) and stated.cluster.topology in list_topology_presets():
        unknown |= _SET_UP_PER_JOB
    given = {key: getattr(cluster, key) for key in cluster.model_fields_set - unknown}
    facts = {f"cluster.{key}": given[key] for key in sorted(given.keys() & Cluster.model_fields.keys() - {"gpu"})}
    if isinstance(cluster, ClusterLayout):
        if given.get("nvswitches"):
            facts["run.has_nvlink"] = True
        if stated.workload.ep and "gpus_per_node" in given:
            facts[CROSSES_NODES] = stated.workload.ep > cluster.gpus_per_node * (stated.cluster.ranks_per_gpu or 1)
    return facts


def _add_error_facts(facts: RunFacts, scan: LogScan) -> None:
    """Adds which errors the logs have, and which libraries can have printed them.

    A warning says nothing about the library, because a server also starts software that its dispatch does not use.
    """
    catalogue = scan.catalogue
    for timeout_format, lines in scan.timeouts.items():
        facts.add(LIBRARY, scan.patterns.timeout_libraries[timeout_format], lines.where)
    for error_id, lines in scan.errors_after_timeout.items():
        facts.add(f"after_timeout.{error_id}", True, lines.where)
    failures = list(scan.assertions.values())
    for error_id, lines in scan.errors.items():
        facts.add(f"error.{error_id}", True, lines.where)
        if catalogue.errors[error_id].role != "warning" and not lines.was_survived:
            facts.add(LIBRARY, catalogue.libraries_of(catalogue.printed_by[error_id]), lines.where)
            failures.append(lines)
    for match, lines in scan.rules.items():
        if match.is_distinctive:
            facts.add(f"error.{match.rule.id}", True, lines.where, wording=f"the logs also show {match.rule.id}")
            if match.rule not in scan.patterns.survivable_rules:
                failures.append(lines)
    for lines in failures:
        possible = [catalogue.libraries_of(name) for name in lines.reading.software]
        if all(possible):
            facts.add(LIBRARY, frozenset().union(*possible), lines.where)
