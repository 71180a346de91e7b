"""The settings that benchmarks/deepep_limits.py draws, and how it reports a disagreement."""

from itertools import groupby
from pathlib import Path

import pytest

from epsim import libraries
from epsim.inputs.resolve import resolve
from epsim.libraries.rule import check_all

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import deepep_limits as sweep
    from deepep_limit_settings import buffer_arguments


def test_the_sweep_is_seeded_and_covers_both_sides_and_two_nodes():
    draws = [draw for name in sweep.GROUPS for draw in sweep.draw_group(name, 0)]
    assert len(draws) >= 200
    assert 0.25 < sum(draw.beyond for draw in draws) / len(draws) < 0.45
    assert sum(draw.settings["ep"] == 16 for draw in draws) >= 50
    assert all(draw.settings.get("num_sms", 0) * draw.settings["ep"] <= 128 for draw in draws)
    assert (
        sweep.draw_group("internode-16", 0)
        == sweep.draw_group("internode-16", 0)
        != sweep.draw_group("internode-16", 1)
    )


@pytest.mark.parametrize(("name", "num_buffers"), [("internode-16", 1), ("low-latency-2", 2), ("low-latency-2x2", 1)])
def test_groups_that_start_nvshmem_reuse_their_buffer(name, num_buffers):
    assert len(list(groupby(sweep.draw_group(name, 0), buffer_arguments))) == num_buffers


@pytest.mark.parametrize("name", sweep.GROUPS)
def test_the_rules_refuse_the_settings_beyond_a_limit_and_only_the_last_on_the_device(name):
    draws = sweep.draw_group(name, 0)
    for index, draw in enumerate(draws):
        job = resolve(sweep.scenario_of(draw, index).override(sweep.DRY_RUN_STACK))
        findings = check_all(libraries.find("deepep-v1").rules, job)
        assert bool(findings) == draw.beyond, draw
        assert draw is draws[-1] or not (findings and findings[0].signature.startswith("Assertion failed")), draw


def test_a_disagreement_is_printed_with_its_settings_and_line_and_fails_the_sweep(capsys):
    agreeing = {
        "group": "g",
        "limit": "topk",
        "side": "within",
        "settings": '{"topk": 11}',
        "predicted": "ok",
        "rule": "",
        "predicted_line": "",
        "observed": "ok",
        "observed_line": "",
        "agrees": True,
        "disagreements": "",
    }
    assert sweep.report([agreeing]) == 0
    assert (
        sweep.report([agreeing, agreeing | {"observed": "abort", "observed_line": "'num_topk <= 9'", "agrees": False}])
        == 1
    )
    printed = capsys.readouterr().out
    assert '{"topk": 11}' in printed
    assert "abort 'num_topk <= 9'" in printed
    assert "1 of 2 settings" in printed
