"""NCCL EP's rules, in the order in which the library checks them."""

from epsim.libraries.nccl_ep.rules import calls, group

RULES = [*group.RULES, *calls.RULES]
