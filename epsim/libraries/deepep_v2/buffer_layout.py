"""Where DeepEP V2's kernels put each token (`BufferLayout` in `impls/`). Dispatch and combine share one buffer."""

from collections.abc import Mapping

from epsim._util.arrays import Ints, sequence_numbers
from epsim.job.workload.token_copies import TokenCopies
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared.token_areas import AreasByPhase, TokenArea, first_selections, selections_of
from epsim.protocol import Buffer


def unplaced_layout() -> AreasByPhase:
    return AreasByPhase({phase: TokenArea(Buffer(phase)) for phase in ("dispatch", "combine")}, {})


def placed_layout(job: V2Job, copies: Mapping[str, TokenCopies]) -> AreasByPhase:
    shape, heap = job.workload, Buffer("the elastic buffer", size_bytes=job.options.num_bytes)
    max_tokens, reduces = shape.max_tokens, job.options.allow_multiple_reduction
    num_scale_up_ranks, num_domains = kernel_config.num_scale_up_ranks(job), kernel_config.num_scale_out_ranks(job)
    slot_bytes = {
        "dispatch": kernel_config.dispatch_token_bytes(job),
        "combine": kernel_config.combine_token_bytes(job),
    }
    selections = {phase: selections_of(copies[phase], job.routing) for phase in slot_bytes}
    tokens = {phase: selections[phase] // shape.topk % shape.tokens for phase in slot_bytes}

    def area(phase: str, name: str, first_slot: int, num_slots: int, slots: Ints) -> TokenArea:
        size = slot_bytes[phase]
        buffer = Buffer(
            f"{phase} {name}", num_slots=num_slots, slot_bytes=size, within=heap, offset_bytes=first_slot * size
        )
        return TokenArea(buffer, slots)

    # A dispatched token gets the next slot of its last sender, which is a forwarder in the hybrid kernels.
    sent, senders = copies["dispatch"], copies["dispatch"].source % num_scale_up_ranks
    dispatch_slots = senders * num_domains * max_tokens + sequence_numbers(senders * shape.ep + sent.target)

    # The hybrid kernels return one sum per domain, which lands behind the slots that the forwarders sum from.
    returned, ranks_per_peer = copies["combine"], num_scale_up_ranks if num_domains > 1 else 1
    num_peers, rows = shape.ep // ranks_per_peer, selections["combine"] % shape.topk
    if reduces and num_peers <= shape.topk:
        rows = returned.target // ranks_per_peer
    elif reduces:
        rows = first_selections(job.routing, ranks_per_peer)[selections["combine"]]
    forwarder_rows = kernel_config.combine_rows(job, num_scale_up_ranks, shape.topk)
    first_slot = forwarder_rows * num_domains * max_tokens if num_domains > 1 else 0
    num_combine_slots = kernel_config.combine_rows(job, num_peers, shape.topk) * max_tokens
    receive = {
        "dispatch": area("dispatch", "receive area", 0, shape.ep * max_tokens, dispatch_slots),
        "combine": area(
            "combine", "receive area", first_slot, num_combine_slots, rows * max_tokens + tokens["combine"]
        ),
    }
    if num_domains > 1 or kernel_config.domain_size(job) == shape.ep:
        return AreasByPhase(receive, {})
    staged, per_token = returned.source * max_tokens + tokens["combine"], 1
    if job.options.do_expand and not reduces:
        staged, per_token = staged * shape.topk + rows, shape.topk
    send = {
        "dispatch": area("dispatch", "send area", shape.ep * max_tokens, max_tokens, tokens["dispatch"]),
        "combine": area("combine", "send area", num_combine_slots, shape.ep * max_tokens * per_token, staged),
    }
    return AreasByPhase(receive, send)
