"""The pipelines of NCCL EP's high-throughput kernels (`device/hybrid_ep.cuh`).

They are hybrid-ep's kernels on GIN, and use its fitted SM rates. A token crosses the network once per domain, along its
rail. An SM takes whole chunks of 64 tokens, so a batch of fewer than 64 tokens per SM leaves some SMs idle.
"""

import math

import numpy as np

from epsim._util.units_and_rounding import ceil_div
from epsim.job.workload.token_copies import TokenCopies
from epsim.libraries.hybrid_ep.dispatch_combine import SM_RATE
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.buffer_sizes import probability_bytes
from epsim.libraries.nccl_ep.kernel_config import CHUNK_TOKENS
from epsim.libraries.nccl_ep.options_and_features import NcclEpJob
from epsim.libraries.shared import nccl_gin
from epsim.libraries.shared.rail_routes import RailRoutes, direct_routes, forwarded_routes
from epsim.libraries.shared.token_areas import TokenArea
from epsim.protocol import Buffer, Legs, Limit, Pipeline, Stage, Work

_COMBINE_TOKENS_PER_PUT = 8
_COMBINE_GROUP_TOKENS = 4
"""Within one domain, combine deals its tokens to the SMs in groups of this many."""


def dispatch_pipeline(job: NcclEpJob, output: TokenArea, copies: TokenCopies) -> Pipeline:
    """Returns the pipeline that writes tokens into `output` on their experts' ranks."""
    shape, routes, spans_domains = job.workload, _routes(job), kernel_config.num_domains(job) > 1
    token_bytes = shape.hidden_bytes + shape.scale_bytes + probability_bytes(job)
    legs = routes.scale_up_legs if spans_domains else routes.scale_out_legs
    stores = Work(_sm_limit(job, "dispatch", CHUNK_TOKENS), token_bytes)
    stages = [Stage(legs, token_bytes, chunk=1, sender=stores)]
    if spans_domains:
        # A token's values, its probabilities and its scales are separate puts.
        puts_per_token = 3 if shape.scale_bytes else 2
        stages.insert(0, _gin_stage(job, routes.scale_out_legs, token_bytes, puts_per_token))
    return Pipeline("dispatch", stages, channels=_num_channels(job), cargo=routes.dispatch_payload(output, copies))


def combine_pipeline(job: NcclEpJob, copies: TokenCopies) -> Pipeline:
    """Returns the pipeline that sums a token's copies in each domain, and then on the token's own rank."""
    shape, routes, num_domains = job.workload, _routes(job), kernel_config.num_domains(job)
    token_bytes = 2 * shape.hidden
    if num_domains == 1:
        loads = Work(_sm_limit(job, "combine", _COMBINE_GROUP_TOKENS), token_bytes)
        stages = [Stage(routes.scale_out_legs.reversed(), token_bytes, chunk=1, receiver=loads)]
    else:
        # The chunks of all the other domains are dealt to the SMs together.
        limit = _sm_limit(job, "combine", CHUNK_TOKENS, num_batches=num_domains - 1)
        # A put carries a run of consecutive tokens, which ends at a token that the domain does not have.
        share = _share_per_domain(job, routes.scale_out_legs)
        puts_per_token = 1 / sum(share**length for length in range(_COMBINE_TOKENS_PER_PUT))
        stages = [
            Stage(routes.scale_up_legs.reversed(), token_bytes, chunk=1, receiver=Work(limit, token_bytes)),
            _gin_stage(job, routes.scale_out_legs.reversed(), token_bytes, puts_per_token),
        ]
    payload = routes.combine_payload(TokenArea(Buffer("combine")), copies)
    return Pipeline("combine", stages, channels=_num_channels(job), cargo=payload)


def _routes(job: NcclEpJob) -> RailRoutes:
    if kernel_config.num_domains(job) == 1:
        return direct_routes(job.routing)
    return forwarded_routes(job.routing, kernel_config.domain_size(job))


def _num_channels(job: NcclEpJob) -> int:
    return min(job.options.num_sms, ceil_div(job.workload.tokens, CHUNK_TOKENS))


def _sm_limit(job: NcclEpJob, phase: str, piece_tokens: int, *, num_batches: int = 1) -> Limit:
    """Returns the rate of SMs that take a batch's tokens in whole pieces, and so wait for the one with the most."""
    tokens = job.workload.tokens
    num_rounds = ceil_div(num_batches * ceil_div(tokens, piece_tokens), job.options.num_sms)
    busiest_tokens = min(num_rounds * piece_tokens, ceil_div(num_batches, job.options.num_sms) * tokens)
    return Limit("SMs", num_batches * tokens / busiest_tokens * job.constant(SM_RATE[phase]))


def _share_per_domain(job: NcclEpJob, legs: Legs) -> float:
    """Returns the mean fraction of a rank's tokens that go to one domain."""
    return float(legs.tokens.mean()) / job.workload.tokens


def _gin_stage(job: NcclEpJob, legs: Legs, token_bytes: int, puts_per_token: float) -> Stage:
    """Returns the stage that crosses the network. Every chunk that the kernel is compiled for has a signal."""
    shape = job.workload
    chunk = math.ceil(min(shape.tokens, CHUNK_TOKENS) * _share_per_domain(job, legs))
    num_messages = puts_per_token * legs.tokens.mean() + ceil_div(kernel_config.compiled_max_tokens(job), CHUNK_TOKENS)
    num_rings = np.minimum(legs.tokens, _num_channels(job))
    num_chunks = (num_rings * np.ceil(legs.tokens / num_rings / chunk)).mean()
    return Stage(
        legs,
        token_bytes,
        chunk=chunk,
        via_nic=True,
        messages_per_chunk=float(num_messages / num_chunks),
        **nccl_gin.transport(job, num_contexts=job.options.num_qp_per_rank),
    )
