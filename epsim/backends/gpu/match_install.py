"""Makes a scenario describe the library that is installed here, so that the prediction is for what will run."""

from functools import reduce

from packaging.version import Version

from epsim import libraries
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.gpu_job import installed_library
from epsim.formats.scenario import Scenario


def with_installed_settings(scenario: Scenario) -> Scenario:
    """Raises `UnavailableError` if the library is missing, or is not what the scenario states."""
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
    for name, wanted in scenario.stack.features.items():
        is_known = f"stack.features.{name}" in settings or name in installed.emulated_features
        if not is_known and (field := library.features.model_fields.get(name)) and wanted != field.default:
            raise UnavailableError(
                f"The scenario has stack.features.{name} = {wanted!r}, and epsim cannot tell whether the installed "
                f"{library.name} does. Leave that key out, or use the simulator."
            )
    return scenario.override(settings)


def _is_same(wanted: object, found: object) -> bool:
    try:
        return Version(str(wanted)) == Version(str(found))
    except ValueError:
        return str(wanted).lower() == str(found).lower()
