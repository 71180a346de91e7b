"""Tests how a library's or an adapter's outcome, and the NICs' bytes, are held to the prediction."""

import numpy as np
import pytest

from epsim.backends.comparison import Comparison
from epsim.formats.result import Finding, Result

LINE = "Assertion error <file>:<line> 'num_topk <= 11'"
PRINTED = "RuntimeError: Failed: Assertion error /src/ll.cu:502 'num_topk <= 11'"


def result(outcome, cause=None, *, message="It failed.", signature=""):
    findings = (Finding(id=cause, message=message, signature=signature),) if cause else ()
    return Result(outcome=outcome, evidence="measured", findings=findings)


def compare(method, observed, predicted):
    comparison = Comparison()
    method(comparison, observed, predicted)
    return comparison


@pytest.mark.parametrize(
    ("observed", "compared", "disagreements"),
    [
        (result("abort", "gpu-rank-failed", signature=PRINTED), ["outcome", "cause"], []),
        (result("abort", "gpu-rank-failed", message=f"The ranks printed:\n{PRINTED}"), ["outcome", "cause"], []),
        (
            result("abort", "gpu-rank-failed", signature=PRINTED.replace("11", "9")),
            ["outcome", "cause"],
            [f"predicted the cause topk-too-large, and its line was not printed: {LINE}"],
        ),
        (result("timeout", "gpu-wait-timeout", signature=PRINTED), ["outcome"], ["predicted abort, measured timeout"]),
        (result("ok"), ["outcome"], ["predicted abort, measured ok"]),
    ],
)
def test_a_library_must_print_the_predicted_line(observed, compared, disagreements):
    predicted = result("abort", "topk-too-large", signature=LINE)
    assert compare(Comparison.compare_library_outcomes, observed, predicted) == Comparison(compared, disagreements)


def test_a_library_that_passes_has_no_cause_to_compare():
    assert compare(Comparison.compare_library_outcomes, result("ok"), result("ok")) == Comparison(["outcome"])


def test_a_silent_cause_is_confirmed_only_by_the_same_finding():
    predicted, method = result("hang", "doorbell-not-rung"), Comparison.compare_library_outcomes
    assert compare(method, predicted, predicted) == Comparison(["outcome", "cause"])
    assert compare(method, result("hang", "gpu-rank-stuck"), predicted) == Comparison(
        ["outcome"], [], ["The predicted cause, doorbell-not-rung, prints nothing, so the run cannot confirm it."]
    )


@pytest.mark.parametrize(
    ("method", "observed", "predicted", "agrees"),
    [
        (Comparison.compare_library_outcomes, "hang", "timeout", False),
        (Comparison.compare_adapter_outcomes, "hang", "timeout", True),
        (Comparison.compare_adapter_outcomes, "timeout", "hang", True),
        (Comparison.compare_adapter_outcomes, "ok", "ok", True),
        (Comparison.compare_adapter_outcomes, "corrupt", "ok", False),
        (Comparison.compare_adapter_outcomes, "ok", "hang", False),
    ],
)
def test_only_for_an_adapter_are_a_hang_and_a_timeout_alike(method, observed, predicted, agrees):
    assert (not compare(method, result(observed), result(predicted)).disagreements) == agrees


def compare_bytes(combine):
    carried = {"dispatch": np.array([[0, 500], [300, 0]]), "combine": np.array([[0, 1000], [2000, 0]])}
    return compare(Comparison.compare_nic_bytes, carried, carried | {"combine": np.array(combine)})


def test_bytes_within_one_percent_agree():
    assert compare_bytes([[0, 1010], [1990, 0]]) == Comparison(
        ["traffic"],
        [],
        ["The NICs carried 3,800 bytes. The prediction for each call and pair of ranks is within 1.00%."],
    )


@pytest.mark.parametrize(
    ("predicted", "words"),
    [
        ([[0, 1000], [1979, 0]], "1979 bytes from rank 1 to rank 0, and the NIC carried 2000; 1 pairs"),
        ([[0, 2000], [1000, 0]], "2000 bytes from rank 0 to rank 1, and the NIC carried 1000; 2 pairs"),
        ([[4, 1000], [2000, 0]], "4 bytes from rank 0 to rank 0, and the NIC carried 0; 1 pairs"),
    ],
    ids=["just over", "the same total", "none carried"],
)
def test_any_pair_beyond_one_percent_disagrees(predicted, words):
    assert compare_bytes(predicted).disagreements == [f"combine was predicted to send {words} differ by over 1%"]
