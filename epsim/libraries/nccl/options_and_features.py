"""The options of a plain NCCL all-to-all. Its features are those of NCCL's transports."""

from epsim.formats.validation import StrictModel
from epsim.job.job import Job
from epsim.libraries.shared.nccl_transport import TransportFeatures


class Options(StrictModel):
    permute: bool = True
    """Whether kernels reorder the tokens before and after each all-to-all. nccl-tests times the call without them."""


NcclJob = Job[Options, TransportFeatures]
