"""UCCL-EP's rules, in the order in which the library checks them."""

from epsim.libraries.shared import rdma_core
from epsim.libraries.uccl_ep.rules import buffer_constructor, known_bugs, low_latency, normal

RULES = [
    *normal.config_rules,
    *rdma_core.rules,
    *buffer_constructor.rules,
    *low_latency.rules,
    *normal.intranode_rules,
    *normal.internode_rules,
    *known_bugs.bugs,
    *known_bugs.older_builds,
]
