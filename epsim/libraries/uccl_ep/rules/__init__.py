"""UCCL-EP's rules, in the order in which the library checks them."""

from epsim.libraries.uccl_ep.rules import buffer_constructor, low_latency, normal

RULES = [
    *normal.config_rules,
    *buffer_constructor.rules,
    *low_latency.rules,
    *normal.intranode_rules,
    *normal.internode_rules,
]
