"""Where DeepEP V1's low-latency kernels put each token (`LowLatencyLayout` in `csrc/legacy/config.hpp`).

The RDMA buffer holds two signal areas, two send areas and two receive areas. Dispatch and combine share each area.
"""

from epsim._util.arrays import Ints
from epsim.libraries.deepep_v1.buffer_sizes import low_latency_area_bytes, low_latency_message_bytes
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared.token_areas import AreasByPhase, TokenArea
from epsim.protocol import Buffer


def placed_sets(job: V1Job, slot_by_copy: Ints) -> list[AreasByPhase]:
    """`slot_by_copy` counts, for each copy, the earlier ones from the same rank to the same expert."""
    shape, copies, experts = job.workload, job.routing.per_selection, job.routing.topk_idx.ravel()
    signal_bytes, send_bytes, receive_bytes = low_latency_area_bytes(shape.max_tokens, shape.hidden, shape.experts)
    heap, num_slots = Buffer("the RDMA buffer", size_bytes=job.options.num_rdma_bytes), shape.experts * shape.max_tokens
    tokens = copies.ids // shape.topk % shape.tokens
    on_expert_rank = (experts % shape.local_experts * shape.ep + copies.source) * shape.max_tokens + slot_by_copy

    def area(phase: str, name: str, offset_bytes: int, num_slots: int, slots: Ints) -> TokenArea:
        slot_bytes = low_latency_message_bytes(job, phase)
        buffer = Buffer(
            f"{phase} {name}", num_slots=num_slots, slot_bytes=slot_bytes, within=heap, offset_bytes=offset_bytes
        )
        return TokenArea(buffer, slots)

    def one_set(n: int) -> AreasByPhase:
        send_at, receive_at = 2 * signal_bytes + n * send_bytes, 2 * (signal_bytes + send_bytes) + n * receive_bytes
        receive = {
            "dispatch": area("dispatch", f"receive area {n}", receive_at, num_slots, on_expert_rank),
            "combine": area("combine", f"receive area {n}", receive_at, num_slots, experts * shape.max_tokens + tokens),
        }
        send = {
            "dispatch": area("dispatch", f"send area {n}", send_at, shape.max_tokens, tokens),
            "combine": area("combine", f"send area {n}", send_at, num_slots, on_expert_rank),
        }
        return AreasByPhase(receive, send)

    return [one_set(0), one_set(1)]
