"""The options and features of a plain NCCL all-to-all."""

from epsim.formats.validation import StrictModel
from epsim.job.job import Job
from epsim.libraries.shared.nccl_transport import TransportFeatures


class Options(StrictModel):
    permute: bool = True
    """Whether kernels reorder the tokens before and after each all-to-all. nccl-tests times the call without them."""


class Features(TransportFeatures):
    has_work_fifo_fix: bool | None = None
    """Whether a hang of all-to-alls on over 80 ranks with multi-node NVLink is fixed. Default: from 2.26.5 on."""


NcclJob = Job[Options, Features]
