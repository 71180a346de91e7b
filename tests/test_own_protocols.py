import re
from pathlib import Path

import numpy as np
import pytest

import epsim
from epsim.protocol import Call, Protocol, Put
from tests.helpers import scenario

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/protocols.md").read_text(), re.S)[1]


def test_the_manuals_example_passes_and_its_hang_is_reported(pytester):
    unrung = EXAMPLE.replace("words=rank)", "words=rank, ring=False)").partition("def test_one_buffer")[0]
    pytester.makepyfile(test_right=EXAMPLE, test_unrung=unrung)
    outcome = pytester.runpytest_subprocess("-p", "no:cacheprovider")
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["hang in program order", "doorbell-not-rung: rank 8, QP 0 to rank 0: *"])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda qps: Put(qps, np.array([2]), 8), "beyond the 2 ranks"),
        (lambda qps: Put(qps, 1, 8, qp=1), "1 QPs each"),
        (lambda qps: "put", "not a verb"),
    ],
)
def test_a_mistaken_program_is_refused(step, message):
    def protocol(job, world):
        qps = world.queue_pairs()
        return Protocol([Call("call", lambda rank: iter([step(qps)]))])

    with pytest.raises(epsim.InputError, match=message):
        epsim.run(scenario(ep=2), protocol=protocol)
