"""How DeepEP and its branches print a failed check. File names and lines change with every build."""

from epsim.job import AnyJob


def host(job: AnyJob, condition: str) -> str:
    if job.stack.version.major < 2:
        return f"RuntimeError: Failed: Assertion error <file>:<line> '{condition}'"
    return f"RuntimeError: Assertion exception (<file>:<line>): {condition}"


def device(job: AnyJob, condition: str) -> str:
    return f"Assertion failed: <file>:<line>, condition: {condition}"


def python(job: AnyJob, message: str) -> str:
    return f"AssertionError: {message}" if message else "AssertionError"
