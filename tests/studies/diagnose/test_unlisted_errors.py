"""Telling whose line an error is, and what an assertion without an entry requires."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsim.studies.diagnose.condition_words import describe_condition
from epsim.studies.diagnose.line_recognition import recognise

FRAME = 'Traceback (most recent call last):\n  File "/opt/deep_ep/buffer.py", line 9, in dispatch\n    {}\n'
ASSERTION = "RuntimeError: Failed: Assertion error {}:12 'num_experts > limit'"


@pytest.mark.parametrize(
    ("text", "kind", "software"),
    [
        (ASSERTION.format("/src/DeepEP/csrc/a.cpp"), "assertion", "DeepEP"),
        (ASSERTION.format("/src/uccl/ep/src/a.cc"), "assertion", "UCCL-EP"),
        ("py: /src/DeepEP/csrc/hybrid_ep/a.cu:3: void f(): Assertion `a > b' failed.", "assertion", "hybrid-ep"),
        ("py: /src/other/a.cu:3: void f(): Assertion `a > b' failed.", "unknown", ""),
        (FRAME.format("assert a > b") + "AssertionError", "assertion", "DeepEP"),
        (FRAME.format("f()") + '  File "/app/mine.py", line 1, in f\n    assert a\nAssertionError', "unknown", ""),
        (FRAME.format("f()") + "KeyError: 3", "attributed", "DeepEP"),
        (FRAME.format("f()") + "ValueError: Either 'group' or 'comm' must be provided.", "error", "DeepEP"),
        ("ValueError: Either 'group' or 'comm' must be provided.", "unknown", ""),
        ("DeepEP hybrid dispatch (forwarding) timeout, scale-out: 1, scale-up: 3", "timeout", "deepep-v2"),
        # Each of these has a part of the text of a rule that is about something else.
        ("Assertion exception (/DeepEP/a.hpp:1): x.size(0) == topk_idx.size(0) and y > 1", "assertion", "DeepEP"),
        ("CU error encountered at: file=hybrid_ep/a.cu line=1, call='f()' Reason=odd.", "attributed", "hybrid-ep"),
        ("RuntimeError: CUDA error: invalid resource handle", "error", "CUDA"),
    ],
    ids=range(13),
)
def test_a_line_is_given_to_the_software_that_printed_it(text, kind, software):
    recognition = recognise(text)
    assert (recognition.kind, recognition.software) == (kind, software)


def test_an_assertion_is_explained_with_its_file_and_terms(diagnose_text):
    cause = diagnose_text(ASSERTION.format("/src/DeepEP/csrc/a.cpp")).causes[0]
    assert cause.message == (
        "an assertion of DeepEP in a.cpp failed."
        " It requires that the number of experts (`num_experts`) is more than `limit`."
    )


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("a.cpp:1: non-zero status: 800 cuOddCall failed", "CUDA status 800 means: operation not permitted"),
        ("a.cpp:1: non-zero status: 7 an odd call failed, errno 12", "errno 12 means: ENOMEM"),
    ],
)
def test_an_unlisted_line_is_decoded_but_gets_no_cause(diagnose_text, text, meaning):
    diagnosis = diagnose_text(text)
    assert (diagnosis.verdict, diagnosis.causes) == ("unknown", ())
    assert "it comes from NVSHMEM" in diagnosis.summary
    assert meaning in diagnosis.summary


def test_a_programs_own_status_number_is_not_decoded(diagnose_text):
    assert "means" not in diagnose_text("a.cpp:1: non-zero status: 2 an odd call failed").summary


@pytest.mark.parametrize(
    ("condition", "requirement"),
    [
        ("n % 4 == 0 && !x->is_cuda()", "the count (`n`) is a multiple of 4, and `x` is not on a GPU."),
        ("x.size(1) <= static_cast<int>(2 * n)", "dimension 1 of `x` is at most `2 * n`. Here `n` is the count."),
        ("a or (b and p != nullptr)", "`a` is true, or (`b` is true, and `p` differs from null)."),
        ("0 <= a < 8, 'why'", "0 is at most `a`, and `a` is less than 8."),
        ("not (a and b)", "it is not so that `a` is true, and `b` is true."),
        ('a and "use b && c"', '`a` is true. Its own words are "use b && c".'),
        ("a ? n : 1", "`a ? n : 1` holds. Here `n` is the count."),
    ],
    ids=range(7),
)
def test_a_condition_is_put_into_words(condition, requirement):
    assert describe_condition(condition, {"n": "the count"}) == f"It requires that {requirement}"


@given(st.lists(st.sampled_from(["(", ")", "a", ".size(0)", " and ", "!", "<", '"', ",", "1"]) | st.text(max_size=2)))
def test_any_condition_is_described(pieces):
    assert describe_condition("".join(pieces), {}).endswith(".")
