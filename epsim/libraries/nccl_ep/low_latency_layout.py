"""Where NCCL EP's low-latency kernels put each token (`LowLatencyLayout` in `include/common.hpp`).

There are two sets. Dispatch and combine each divide a whole set into a send area and a receive area.
"""

from epsim._util.arrays import sequence_numbers
from epsim.job.workload.token_copies import TokenCopies
from epsim.libraries.nccl_ep.buffer_sizes import low_latency_slots
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.shared.token_areas import AreasByPhase, TokenArea, selections_of, slots_per_source
from epsim.protocol import Buffer


def placed_set(job: NcclEpJob, number: int, returned: TokenCopies) -> AreasByPhase:
    """Returns the areas of a set by phase. `returned` holds the copies that combine sends back."""
    shape, routing, memory = job.workload, job.routing, Buffer(f"buffer {number}")
    tokens = selections_of(routing.per_rank, routing) // shape.topk % shape.tokens
    selections = selections_of(returned, routing) % (shape.tokens * shape.topk)
    slots = {
        "dispatch": (tokens, slots_per_source(routing.per_rank, shape.max_tokens)),
        "combine": (sequence_numbers(returned.target), selections),
    }
    areas = AreasByPhase({}, {})
    for phase, (send_slots, receive_slots) in slots.items():
        num_sent, num_received, slot_bytes = low_latency_slots(job, phase)
        send = Buffer(f"{phase} send area {number}", num_slots=num_sent, slot_bytes=slot_bytes, within=memory)
        receive = Buffer(
            f"{phase} receive area {number}",
            num_slots=num_received,
            slot_bytes=slot_bytes,
            within=memory,
            offset_bytes=num_sent * slot_bytes,
        )
        areas.receive[phase], areas.send[phase] = TokenArea(receive, receive_slots), TokenArea(send, send_slots)
    return areas
