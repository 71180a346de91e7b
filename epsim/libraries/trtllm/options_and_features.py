"""The options and features of TensorRT-LLM's one-sided all-to-all. epsim models none."""

from epsim.formats.validation import StrictModel
from epsim.job.job import Job


class Options(StrictModel):
    pass


class Features(StrictModel):
    pass


TrtllmJob = Job[Options, Features]
