"""Tells which listings of a cluster a text holds, and reads them all."""

import re
from collections.abc import Iterable

from epsim.errors import InputError
from epsim.readers import adapters, ibnetdiscover, nccl_xml, slurm, topo_matrix
from epsim.readers.survey import Survey

_READERS = (
    (topo_matrix.HEADER, topo_matrix.read_matrix),
    (nccl_xml.START, nccl_xml.read_nccl_xml),
    (adapters.START, adapters.read_adapters),
    (ibnetdiscover.START, ibnetdiscover.read_ibnetdiscover),
    (slurm.START, slurm.read_slurm_topology),
)
_HEADINGS = ("CA '", "Infiniband device '", "hca_id:", "SwitchName", "BlockName")
_CUT_HEADING = "|".join(
    [*(word[:end] for word in _HEADINGS for end in range(1, len(word) + 1)), r"(?:CA|Infiniband device) '.*"]
)


def read_listings(text: str) -> Survey | None:
    """None if the text holds none. Raises `InputError`."""
    surveys = [read(text) for start, read in _READERS if start.search(text)]
    if not surveys:
        return None
    *earlier, last = text.rstrip().split("\n")
    if re.fullmatch(_CUT_HEADING, last.strip()):
        raise InputError(f"line {len(earlier) + 1}: it is cut short, at {last.strip()!r:.60}")
    return combined(surveys)


def combined(surveys: Iterable[Survey]) -> Survey:
    """A host, its ports and the fabric may each come from a listing of their own."""
    whole = Survey()
    for survey in surveys:
        for part in ("host", "ports", "fabric"):
            if getattr(whole, part) and getattr(survey, part):
                raise InputError(f"two listings describe the {part}, the second by {survey.formats[0]}; keep one")
        whole = Survey(
            formats=whole.formats + survey.formats,
            host=whole.host or survey.host,
            ports=whole.ports or survey.ports,
            fabric=whole.fabric or survey.fabric,
            notes=whole.notes + survey.notes,
        )
    return whole
