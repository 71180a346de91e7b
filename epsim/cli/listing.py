"""`epsim list`."""

from epsim.cli.options import Json, print_json


def list_all(as_json: Json = False) -> None:
    """List the topologies, models, libraries and scenarios that come with epsim."""
    from epsim.report.catalogue import catalogue, print_catalogue

    if as_json:
        print_json(catalogue())
    else:
        print_catalogue()
