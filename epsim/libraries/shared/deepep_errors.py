"""How DeepEP and its branches print a failed check. File names and lines change with every build."""

from epsim.job.job import AnyJob


def host_assert(job: AnyJob, condition: str) -> str:
    return _exception(job, "Assertion", condition)


def cuda_error(job: AnyJob, description: str) -> str:
    return _exception(job, "CUDA" if _is_before_v2(job) else "CUDA runtime", description)


def cuda_driver_error(job: AnyJob, description: str) -> str:
    return _exception(job, "CUDA" if _is_before_v2(job) else "CUDA driver", description)


def device_assert(job: AnyJob, condition: str) -> str:
    return f"Assertion failed: <file>:<line>, condition: {condition}"


def python_assert(job: AnyJob, message: str) -> str:
    return f"AssertionError: {message}" if message else "AssertionError"


def static_assert(job: AnyJob, static_assertion: str) -> str:
    return f"NVCC compilation failed: ... {static_assertion}"


def _exception(job: AnyJob, kind: str, text: str) -> str:
    if _is_before_v2(job):
        return f"RuntimeError: Failed: {kind} error <file>:<line> '{text}'"
    return f"RuntimeError: {kind} exception (<file>:<line>): {text}"


def _is_before_v2(job: AnyJob) -> bool:
    """The PCIe path exists only in the hybrid-ep branch, which prints as 1.2.1 does."""
    return job.stack.version.major < 2 or not getattr(job.options, "allow_nvlink_for_normal_mode", True)
