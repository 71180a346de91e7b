"""Makes a scenario describe the library that is installed here, so that the prediction is for what will run."""

from functools import reduce

from packaging.version import Version

from epsim import libraries
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.gpu_job import installed_library
from epsim.formats.scenario import Scenario


def with_installed_settings(scenario: Scenario) -> tuple[Scenario, tuple[str, ...]]:
    """Returns the scenario, and the keys of the features that it claims and that the installed files do not show.

    Raises `UnavailableError` if the library is missing, or is not what the scenario states.
    """
    library = libraries.find(scenario.stack.library or libraries.default_name(scenario.workload.mode))
    installed = installed_library(library.name)
    settings, stated = dict(installed.find()), scenario.model_dump(exclude_unset=True, exclude_none=True)
    for key, found in settings.items():
        wanted = reduce(lambda table, name: table.get(name, {}), key.split("."), stated)
        if wanted != {} and not _is_same(wanted, found):
            raise UnavailableError(
                f"The scenario has {key} = {wanted!r}, and the installed {library.name} has {found!r}. "
                "Install the one that the scenario names, or leave that key out to run the installed one."
            )
    unverified = tuple(
        f"stack.features.{name}"
        for name, wanted in scenario.stack.features.items()
        if f"stack.features.{name}" not in settings
        and name not in installed.emulated_features
        and wanted != getattr(library.features.model_fields.get(name), "default", wanted)
    )
    # A scenario with expectations tests one particular build, which may well not be the installed one.
    if unverified and scenario.expect:
        raise UnavailableError(
            f"The scenario sets {unverified[0]}, and epsim cannot tell whether the installed {library.name} matches. "
            "Leave out that key, or leave out [expect] to run the scenario anyway."
        )
    return scenario.override(settings), unverified


def _is_same(wanted: object, found: object) -> bool:
    try:
        return Version(str(wanted)) == Version(str(found))
    except ValueError:
        return str(wanted).lower() == str(found).lower()
