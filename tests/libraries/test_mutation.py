"""Each ring, wait, barrier and reset of the shipped programs is needed, or is listed here with why it is not.

"Equivalent" is said of the model. A real kernel may need a step for something that the model does not hold.
"""

import pytest

from tests.helpers import job
from tests.libraries.mutants import PROGRAMS, is_caught, sites_of

RUNG_LATER = "a later request on the same QP rings"
LANES_ENDED = "a rank leaves a stream only when its lanes have ended, so nothing of the last call is on its way"
NEXT_MEETING = "the same ranks meet again before anything that it guards is used"
ALREADY_DRAINED = "since the first flush the rank has posted only what its peers wait for"

# Programs that share their code, cheapest first. A step is needed if any of them needs it.
EQUIVALENT = {
    ("v1-low-latency",): {},
    ("v1-intranode", "v1-pcie-path", "v1-internode"): {
        "dispatch: barrier the NVLink barrier #1": NEXT_MEETING,
        "dispatch: barrier the NVLink barrier #2": NEXT_MEETING,
        "dispatch: barrier the rail barrier #1": NEXT_MEETING,
        "dispatch: flush #2": ALREADY_DRAINED,
        "combine: barrier the NVLink barrier #1": LANES_ENDED,
        "combine: reset the channel offsets #1": "only dispatch uses them, and it resets them itself",
        "combine: flush #2": ALREADY_DRAINED,
    },
    ("v2-direct",): {"dispatch: ring of signal the notify counts #1": RUNG_LATER},
    ("v2-hybrid",): {"dispatch: barrier tag 7 #1": LANES_ENDED},
    ("v2-engram",): {},
    ("v2-engram-with-dump",): {},
    ("hybrid-ep-cached", "hybrid-ep"): {
        "dispatch: barrier the routing map's all-gather #1": "the last call's sync followed every read of the maps",
        "dispatch: ring of put #1": RUNG_LATER,
    },
    ("trtllm",): {},
    ("nccl",): {
        "dispatch: barrier all_to_all #1": "the last call's second barrier followed every read of the counts",
        "dispatch: barrier all_to_all #2": "the count exchange before it follows every read of the last call",
        "dispatch: ring of put #1": RUNG_LATER,
        "dispatch: ring of put #2": RUNG_LATER,
        "combine: ring of put #1": RUNG_LATER,
    },
    ("nccl-cached",): {},
}


@pytest.mark.parametrize("programs", EQUIVALENT, ids=lambda programs: programs[-1])
def test_each_mutant_is_caught_or_equivalent(programs):
    jobs = [job(**PROGRAMS[program]) for program in programs]
    sites = [sites_of(each) for each in jobs]
    survivors = set().union(*sites)
    for each, own in zip(jobs, sites, strict=True):
        for site in survivors & set(own):
            if is_caught(each, site, schedules=2 if site in EQUIVALENT[programs] else 60):
                survivors.remove(site)
    assert survivors == EQUIVALENT[programs].keys()


def test_every_program_is_mutated():
    assert {program for programs in EQUIVALENT for program in programs} == PROGRAMS.keys()
