"""NCCL EP's rules, in the order in which the library checks them."""

from epsim.libraries.nccl_ep.rules import calls, group, known_bugs
from epsim.libraries.shared import rdma_core

RULES = [*rdma_core.rules, *group.RULES, *calls.RULES, *known_bugs.bugs]
