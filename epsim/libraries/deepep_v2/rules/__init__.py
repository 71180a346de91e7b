"""DeepEP V2's rules, in the order in which the library checks them."""

from epsim.libraries.deepep_v2.rules import buffer_constructor, calls, engram_buffer, known_bugs
from epsim.libraries.shared import rdma_core

RULES = [
    *rdma_core.rules,
    *buffer_constructor.rules,
    *calls.every_call,
    *engram_buffer.rules,
    *calls.dispatch_combine,
    *calls.direct_kernels,
    *calls.hybrid_kernels,
    *known_bugs.bugs,
]
