"""Scenario in, result out, on either backend."""

from epsim.errors import InputError, suggestion
from epsim.resolve import resolve
from epsim.result import Result
from epsim.runner.predict import predict
from epsim.scenario import Scenario

BACKENDS = ("sim", "gpu")


def run(scenario: Scenario, backend: str = "sim") -> Result:
    """Simulates the scenario, or with `backend="gpu"` runs it on this machine beside its prediction.

    Raises `InputError` for a scenario that makes no sense, and `UnavailableError` if this machine cannot run it.
    """
    match backend.lower():
        case "sim":
            return predict(resolve(scenario))
        case "gpu":
            from epsim.runner.measure import measure

            return measure(scenario)
    raise InputError(f"backend {backend!r} is not known. {suggestion(backend, BACKENDS)}")
