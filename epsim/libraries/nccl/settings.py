"""The options and features of a plain NCCL all-to-all. epsim models none."""

from epsim.job.job import Job
from epsim.libraries.documented_model import DocumentedModel


class Options(DocumentedModel):
    pass


class Features(DocumentedModel):
    pass


NcclJob = Job[Options, Features]
