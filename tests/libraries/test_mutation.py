"""Each doorbell, wait, barrier and reset in the shipped programs is needed, or `cases/` says why it is not.

A mutant is "equivalent" only in the simulator. A real kernel may need the step for something that is not modelled.
"""

import pytest

from tests.helpers import job
from tests.libraries.cases import EQUIVALENT, SMALL_JOBS
from tests.libraries.mutants import find_sites, is_caught

SCHEDULES_PER_MUTANT = 10


@pytest.mark.parametrize("programs", EQUIVALENT, ids=lambda programs: programs[-1])
def test_each_mutant_is_caught_or_equivalent(programs):
    jobs = [job(**SMALL_JOBS[program]) for program in programs]
    sites = [find_sites(one_job) for one_job in jobs]
    survivors = set().union(*sites)
    for one_job, job_sites in zip(jobs, sites, strict=True):
        for site in survivors & set(job_sites):
            if is_caught(one_job, site, SCHEDULES_PER_MUTANT):
                survivors.remove(site)
    assert survivors == EQUIVALENT[programs].keys()


def test_every_program_is_mutated():
    assert {program for programs in EQUIVALENT for program in programs} == SMALL_JOBS.keys()
