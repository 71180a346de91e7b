"""The options and features of TensorRT-LLM's one-sided all-to-all. epsim models none."""

from epsim.job.job import Job
from epsim.libraries.documented_model import DocumentedModel


class Options(DocumentedModel):
    pass


class Features(DocumentedModel):
    pass


TrtllmJob = Job[Options, Features]
