"""A plain NCCL all-to-all has no arguments or build switches that epsim models."""

from epsim.job import Job
from epsim.schema import Table


class Options(Table):
    pass


class Features(Table):
    pass


NcclJob = Job[Options, Features]
