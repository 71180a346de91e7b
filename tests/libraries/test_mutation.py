"""Each doorbell, wait, barrier and reset in the shipped programs is needed, or is listed here with why it is not.

A mutant is "equivalent" only in the simulator. A real kernel may need the step for something that is not modelled.
"""

import pytest

from tests.helpers import job
from tests.libraries.mutants import PROGRAMS, find_sites, is_caught

SCHEDULES_PER_MUTANT = 10

RUNG_LATER = "a later request on the same QP rings the doorbell"
PIPELINE_DRAINED = "a rank leaves a pipeline only after its last token, so nothing from the last call is in flight"
LATER_BARRIER = "the same ranks pass another barrier before anything that this one guards is used"
ALREADY_DRAINED = "since the first flush the rank has posted only what its peers wait for"

# Each key lists programs that share their code, cheapest first. A step is needed if any of them needs it.
EQUIVALENT = {
    ("v1-low-latency",): {},
    ("v1-intranode", "v1-pcie-path", "v1-internode"): {
        "dispatch: barrier the NVLink barrier #1": LATER_BARRIER,
        "dispatch: barrier the NVLink barrier #2": LATER_BARRIER,
        "dispatch: barrier the rail barrier #1": LATER_BARRIER,
        "dispatch: flush #2": ALREADY_DRAINED,
        "combine: barrier the NVLink barrier #1": PIPELINE_DRAINED,
        "combine: reset the channel offsets #1": "only dispatch uses them, and it resets them itself",
        "combine: flush #2": ALREADY_DRAINED,
    },
    ("v2-direct",): {"dispatch: doorbell of signal the notify counts #1": RUNG_LATER},
    ("v2-hybrid",): {"dispatch: barrier tag 7 #1": PIPELINE_DRAINED},
    ("v2-engram",): {},
    ("v2-engram-with-dump",): {},
    ("hybrid-ep-cached", "hybrid-ep"): {
        "dispatch: barrier the routing map's all-gather #1": "the last call's sync followed every read of the maps",
        "dispatch: doorbell of put #1": RUNG_LATER,
    },
    ("trtllm",): {},
    ("nccl",): {
        "dispatch: barrier all_to_all #1": "the last call's second barrier followed every read of the counts",
        "dispatch: barrier all_to_all #2": "the count exchange before it follows every read of the last call",
        "dispatch: doorbell of put #1": RUNG_LATER,
        "dispatch: doorbell of put #2": RUNG_LATER,
        "combine: doorbell of put #1": RUNG_LATER,
    },
    ("nccl-cached",): {},
}


@pytest.mark.parametrize("programs", EQUIVALENT, ids=lambda programs: programs[-1])
def test_each_mutant_is_caught_or_equivalent(programs):
    jobs = [job(**PROGRAMS[program]) for program in programs]
    sites = [find_sites(one_job) for one_job in jobs]
    survivors = set().union(*sites)
    for one_job, job_sites in zip(jobs, sites, strict=True):
        for site in survivors & set(job_sites):
            if is_caught(one_job, site, SCHEDULES_PER_MUTANT):
                survivors.remove(site)
    assert survivors == EQUIVALENT[programs].keys()


def test_every_program_is_mutated():
    assert {program for programs in EQUIVALENT for program in programs} == PROGRAMS.keys()
