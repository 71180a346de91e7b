"""The check that comes before every library's own rules: whether it runs on that vendor's GPUs at all."""

from collections.abc import Collection

from epsim import libraries
from epsim.formats.result import Finding, first_fatal
from epsim.job.job import AnyJob
from epsim.libraries.rule import check_all


def check_vendor_and_rules(job: AnyJob, unchecked: Collection[str] = ()) -> list[Finding]:
    """Returns the findings of the rules that the job breaks, or only that its library needs another vendor's GPU."""
    library, gpu = libraries.find(job.stack.library), job.topology.gpu
    if gpu.vendor in library.vendors:
        return check_all((rule for rule in library.rules if rule.id not in unchecked), job)
    needed = " or ".join(vendor.upper() for vendor in library.vendors)
    others = [other.name for other in libraries.find_all() if gpu.vendor in other.vendors]
    message = f"{library.name} needs {needed} hardware, and the {gpu.name} is made by {gpu.vendor.upper()}"
    return [Finding(id="wrong-vendor", message=message, fix=f"Use one of: {', '.join(others)}.")]


def broken_rule(job: AnyJob) -> Finding | None:
    """Returns the first fatal rule that the job breaks, without simulating it."""
    return first_fatal(check_vendor_and_rules(job, job.stated.stack.unchecked))
