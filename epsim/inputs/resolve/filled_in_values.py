"""Lists the values that epsim chose for a job, which a result reports as `filled_in`."""

from typing import Any

from epsim.formats.scenario import Workload
from epsim.job.job import AnyJob

# Zero is a real value for these keys. For the other keys it means that the setting is not in use.
_KEYS_SHOWN_WHEN_ZERO = ("seed", "layer")


def filled_in(job: AnyJob) -> dict[str, Any]:
    """Returns the job's values that its scenario did not state, by dotted key such as `workload.ep`."""
    versions = {key: str(value) for key, value in vars(job.stack).items() if key != "env"}
    options, features = (table.model_dump(exclude_unset=True) for table in (job.options, job.features))
    resolved = {
        "cluster": {"nodes": job.topology.num_nodes},
        "stack": versions | {"env": job.stack.env, "options": options, "features": features},
        "workload": {
            key: value
            for key, value in vars(job.workload).items()
            if key in Workload.model_fields and (value or (key in _KEYS_SHOWN_WHEN_ZERO and value == 0))
        },
    }
    stated = _flatten_keys(job.stated.model_dump(exclude_none=True, exclude={"cluster": {"topology"}}))
    return {key: value for key, value in _flatten_keys(resolved).items() if key not in stated}


def _flatten_keys(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
