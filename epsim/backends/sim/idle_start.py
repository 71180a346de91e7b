"""The time that a call takes before its own kernels when it starts on an idle GPU, with no CUDA graph.

Calls that are queued back to back hide the host's time behind the GPU's, and benchmarks cast their tokens beforehand.
"""

from dataclasses import replace
from functools import partial

from epsim.job.job import AnyJob
from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.library import AnyLibrary
from epsim.protocol import Call, Compute, Copy, Launch, Program, Protocol

HOST_US = per_phase(
    "host.{}.call_us",
    "Time that the host needs to make a call on an idle GPU",
    "us",
    (30, 20),
    (5, 100),
    empirical=True,
)
CAST_CALL_US = Constant(
    "host.dispatch.cast_us",
    "Time that the host needs to launch a compiled FP8 cast",
    "us",
    40,
    (10, 120),
    empirical=True,
)


def starting_from_idle_gpu(job: AnyJob, library: AnyLibrary, protocol: Protocol) -> Protocol:
    """Returns the protocol with the host's time before each dispatch and combine, and the cast before dispatch."""

    def program(call: Call, rank: int) -> Program:
        shape = job.workload
        host = Compute(job.constant(HOST_US[call.name]))
        if call.name == "dispatch" and shape.dispatch_dtype != "bf16" and not library.casts_tokens(job):
            cast = Copy(shape.tokens * 2 * shape.hidden, shape.tokens * (shape.hidden_bytes + shape.scale_bytes))
            yield Compute(job.constant(CAST_CALL_US))
            # The host makes the call while the GPU casts.
            yield Launch("cast", [iter([cast]), iter([host])], num_sms=job.topology.num_sms)
        else:
            yield host
        yield from call.program(rank)

    calls = [replace(call, program=partial(program, call)) if call.name in HOST_US else call for call in protocol.calls]
    return replace(protocol, calls=calls)
