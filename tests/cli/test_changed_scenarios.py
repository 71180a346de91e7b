"""Tests what `--set` says about a wrong key or value, and about a file's expectation."""

import json

import pytest

HANG = "doorbell/nccl_versions", "--case", "nccl_2.32.3"


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("features.ring_last_get=true", "Did you mean 'stack.features.ring_last_get'?"),
        ("options.num_sms=8", "Did you mean 'stack.options.num_sms'?"),
        ("env.NCCL_GIN_TYPE=2", "Did you mean 'stack.env.NCCL_GIN_TYPE'?"),
        ("NCCL_GDAKI_FORCE_MCST=1", "Did you mean 'stack.env.NCCL_GDAKI_FORCE_MCST'?"),
        ("stack.NCCL_GDAKI_FORCE_MCST=1", "Did you mean 'stack.env.NCCL_GDAKI_FORCE_MCST'?"),
        ("ring_last_get=true", "or stack.features.ring_last_get."),
        ("EP=2", "Did you mean 'workload.ep'?"),
        ("workload.calls=dispatch,combine", 'it should be a list, such as ["dispatch", "combine"]'),
        ("workload.calls=[dispatch,combine]", 'such as ["dispatch", "combine"]. In a shell, put single quotes'),
        ("fault.kind=hold", "it should be a list of tables"),
    ],
)
def test_an_error_shows_what_to_type(epsim, setting, words):
    status, _, error = epsim("run", *HANG, "--set", setting)
    assert (status, words in error) == (2, True)


@pytest.mark.parametrize("cure", ["stack.features.ring_last_get=true", "stack.env.NCCL_GDAKI_FORCE_MCST=1"])
def test_the_keys_of_a_fix_cure_the_hang_and_nothing_is_called_failed(epsim, cure):
    assert cure in json.loads(epsim("run", *HANG, "--json")[1])["cases"][0]["findings"][0]["fix"]
    status, out, _ = epsim("run", *HANG, "--set", cure)
    assert (status, "ok, it runs" in out, "FAILED" in out) == (1, True, False)
    assert "written for the unchanged scenario" in out
    assert "expected hang, got ok" in json.loads(epsim("run", *HANG, "--set", cure, "--json")[1])["cases"][0]["unmet"]


def test_an_expectation_still_fails_if_the_run_is_as_written_or_the_user_stated_it(epsim, tmp_path):
    assert "FAILED: expected ok, got hang" in epsim("run", *HANG, "--set", "expect.outcome=ok")[1]
    (path := tmp_path / "wrong.toml").write_text(
        'cluster.topology = "h100-ib"\nworkload = { model = "deepseek-v3", ep = 2 }\nexpect.outcome = "hang"'
    )
    assert "FAILED: expected hang, got ok" in epsim("run", path, "--ep", 2)[1]
