"""`epsim.run`, which answers a scenario on either backend."""

import re

from epsim._util.errors import InputError, did_you_mean
from epsim.backends.sim.predict import predict
from epsim.formats.result import Result
from epsim.formats.scenario import PROTOCOL_NAME, Scenario
from epsim.inputs.resolve import resolve
from epsim.libraries.library import ProtocolFactory

BACKENDS = ("sim", "gpu")


def run(
    scenario: Scenario, backend: str = "sim", *, protocol: ProtocolFactory | None = None, kernels: str | type = "epsim"
) -> Result:
    """Simulates a scenario, or with `backend="gpu"` runs it on this machine and compares it with the prediction.

    A `protocol` of your own takes the place of the library and its rules; see `epsim.protocol`.
    On the GPU, `kernels` is "epsim" for epsim's own, "installed" for the scenario's library itself, or an adapter of
    your own, as its class or as "package.module:Name"; see `epsim.adapter`.
    Raises `InputError` for a scenario that makes no sense, and `UnavailableError` if this machine cannot run it.
    """
    check_arguments(scenario, protocol)
    if parse_backend(backend) == "sim":
        if kernels != "epsim":
            raise InputError("--kernels chooses what runs on the GPU, so it needs --backend gpu")
        return predict(resolve(scenario), protocol=protocol)
    if protocol:
        raise InputError("a protocol of your own runs only on the simulator")
    from epsim.backends.run_and_compare import run_and_compare_all

    return run_and_compare_all([scenario], kernels)[0]


def check_arguments(scenario: object, protocol: object = None) -> None:
    """Raises `InputError` if either is of the wrong type, or if the scenario needs a protocol and has none."""
    if not isinstance(scenario, Scenario):
        raise InputError(
            f"scenario = {scenario!r:.80}: expected an epsim.Scenario. Pass epsim.load(path) for a file, or"
            " epsim.Scenario.parse(keys) for a dictionary"
        )
    if protocol is not None and not callable(protocol):
        raise InputError(
            f"protocol = {protocol!r:.80}: expected a function of (job, world). Import yours, and pass it uncalled"
        )
    if protocol is None and (name := needed_protocol(scenario)):
        raise InputError(
            f"this scenario needs a protocol of your own. Add --protocol {name} to `epsim run` or `epsim explore`, or"
            " pass that function as `protocol` in Python"
        )


def needed_protocol(scenario: Scenario) -> str | None:
    """Returns the protocol that a replay file was written for. Older files name it only in their title."""
    in_title = re.search(rf", with --protocol ({PROTOCOL_NAME})$", scenario.title)
    return scenario.needs_protocol or (in_title[1] if in_title else None)


def parse_backend(name: str) -> str:
    """Returns the backend's name in lower case, or raises `InputError` if there is no such backend."""
    if str(name).lower() not in BACKENDS:
        raise InputError(f"backend {name!r} is not known. {did_you_mean(str(name), BACKENDS)}")
    return name.lower()
