"""A plain NCCL all-to-all has no arguments or build switches that epsim models."""

from epsim.formats.validation import StrictModel
from epsim.job.job import Job


class Options(StrictModel):
    pass


class Features(StrictModel):
    pass


NcclJob = Job[Options, Features]
