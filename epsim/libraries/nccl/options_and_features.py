"""The options and features of a plain NCCL all-to-all. epsim models none."""

from epsim.formats.validation import StrictModel
from epsim.job.job import Job


class Options(StrictModel):
    pass


class Features(StrictModel):
    pass


NcclJob = Job[Options, Features]
