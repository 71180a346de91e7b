"""The lines that DeepEP and its branches print when a check fails.

Each public function is a rule's `Printer`. File names and line numbers differ between builds, so they are left as
`<file>:<line>`.
"""

from epsim.job.job import AnyJob


def host_assert(job: AnyJob, condition: str) -> str:
    return _runtime_error(job, "Assertion", condition)


def cuda_error(job: AnyJob, description: str) -> str:
    """From 2.0 on, the error's number and name come before its description."""
    if _uses_v1_format(job):
        return _runtime_error(job, "CUDA", description)
    return _runtime_error(job, "CUDA runtime", f"... (..., {description})")


def cuda_driver_error(job: AnyJob, description: str) -> str:
    """From 2.0 on, the form is "number (name, description)". `description` may already be in that form."""
    if _uses_v1_format(job):
        return _runtime_error(job, "CU", description)
    return _runtime_error(job, "CUDA driver", description if description[0].isdigit() else f"... (..., {description})")


def nccl_error(job: AnyJob, description: str) -> str:
    return _runtime_error(job, "NCCL", description)


def device_assert(job: AnyJob, condition: str) -> str:
    return f"Assertion failed: <file>:<line>, condition: {condition}"


def python_assert(job: AnyJob, message: str) -> str:
    return f"AssertionError: {message}" if message else "AssertionError"


def bare_python_assert(job: AnyJob, statement: str) -> str:
    """An `assert` with no message is known only by its line of source in the traceback."""
    return f"{statement}\nAssertionError"


def static_assert(job: AnyJob, static_assertion: str) -> str:
    return f"NVCC compilation failed: ... {static_assertion}"


def _runtime_error(job: AnyJob, kind: str, text: str) -> str:
    if _uses_v1_format(job):
        return f"RuntimeError: Failed: {kind} error <file>:<line> '{text}'"
    return f"RuntimeError: {kind} exception (<file>:<line>): {text}"


def _uses_v1_format(job: AnyJob) -> bool:
    """Returns whether errors look as they do in 1.2.1.

    The PCIe path exists only on the hybrid-ep branch, which prints them that way.
    """
    return job.stack.version.major < 2 or not getattr(job.options, "allow_nvlink_for_normal_mode", True)
