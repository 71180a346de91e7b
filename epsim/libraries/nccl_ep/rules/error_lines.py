"""The lines that NCCL EP prints when a check fails. Each function is a rule's `Printer`."""

from epsim.job.job import AnyJob


def c_assert(job: AnyJob, condition: str) -> str:
    return f"<file>:<line>: <function>: Assertion `{condition}' failed."


def host_assert(job: AnyJob, condition: str) -> str:
    return f"Failed: Assertion error <file>:<line> '{condition}'"
