"""The libraries' constants say whether they are empirical."""

import pytest

from epsim import libraries
from epsim.backends.sim.predict import predict
from tests.helpers import job
from tests.libraries.cases import SMALL_JOBS

# These are times per token, from which a program works out the rate limit of its SMs.
SM_TIMES = ("token_us", "scan_us", "intranode.dispatch.copy_us", "intranode.combine.copy_us", "chunk_us", "load_us")
# These are the times of a CPU proxy, and of one step of a ring.
DEVICE_TIMES = ("command_us", "arrival_us", "latency_us", "step_us")


@pytest.mark.parametrize("program", SMALL_JOBS)
def test_a_constant_is_empirical_exactly_if_it_is_a_delay_and_no_sm_time(program):
    resolved = job(**SMALL_JOBS[program])
    predict(resolved)
    for name, constant in resolved.constants_used.items():
        if name.split(".")[0] in libraries.names():
            is_delay = constant.unit == "us" and not any(sm_time in name for sm_time in SM_TIMES + DEVICE_TIMES)
            assert constant.empirical == (is_delay or name.endswith("write_share")), name
