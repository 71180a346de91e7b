"""Which of DeepEP V1's times may be called calibrated."""

import json

import pytest

from epsim._util import shipped_paths
from epsim.formats.calibration import Calibration, shipped_calibration
from epsim.inputs.resolve.calibration_file import resolve_calibration
from tests.helpers import run

ONE_NODE = {"mode": "normal", "ep": 8, "tokens": 1024}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, None),
        ({"options": {"num_max_nvl_chunked_send_tokens": 12}}, None),
        ({"options": {"num_max_nvl_chunked_send_tokens": 1}}, "such chunks or rings"),
        ({"options": {"combine": {"num_max_nvl_chunked_recv_tokens": 32}}}, "such chunks or rings"),
        ({"options": {"num_max_nvl_chunked_send_tokens": 1}, "ranks_per_gpu": 8}, None),
        ({"ep": 16, "ranks_per_gpu": 16}, "only the kernels for one node"),
        ({"gpu": "gh200"}, "a GPU with this memory"),
    ],
)
def test_settings_that_no_measurement_has_are_extrapolated(keys, reason):
    result = run(**ONE_NODE | keys)
    assert result.evidence == ("extrapolated" if reason else "calibrated")
    assert not reason or reason in " ".join(result.evidence_notes)


def test_a_stored_fit_of_the_call_delay_still_applies_within_a_node_and_asks_for_a_refit(tmp_path):
    stored = Calibration.read(shipped_paths.WITHOUT_WARP_MODEL).constants
    stored["deepep-v1.normal.dispatch.call_us"] += 40
    (path := tmp_path / "old.json").write_text(json.dumps({"format": 1, "constants": stored}))
    key = "deepep-v1.intranode.dispatch.call_us"
    assert resolve_calibration(path).constants[key] == pytest.approx(shipped_calibration().constants[key] + 40)
    assert "run `epsim calibrate` again" in " ".join(run(**ONE_NODE, calibration=str(path)).evidence_notes)
