"""The options of dispatch by all-gather and combine by reduce-scatter. The features are those of NCCL's transports."""

from typing import Literal

from epsim.formats.validation import StrictModel
from epsim.job.job import Job
from epsim.libraries.shared.nccl_transport import TransportFeatures


class Options(StrictModel):
    dp_padding_mode: Literal["max_len", "sum_len"] = "max_len"
    """With `max_len`, dispatch is an all-gather. With `sum_len`, which SGLang uses for prefill, it is an all-reduce of
    a tensor that is zero except for the rank's own rows."""
    use_reduce_scatter: bool | None = None
    """Whether combine is a reduce-scatter, and not an all-reduce of which a rank keeps its own rows. Default: true with
    `max_len`."""
    gather_topk: bool = True
    """Whether each token's experts and weights are gathered with it, as in vLLM. SGLang routes after the gather."""


AgRsJob = Job[Options, TransportFeatures]
