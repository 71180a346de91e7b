"""Matching a predicted signature against printed lines."""

import pytest

from epsim.backends.signature_match import prints_signature


def quoted(condition, where="<file>:<line>"):
    return f"RuntimeError: Failed: Assertion error {where} '{condition}'"


def unquoted(condition, where="<file>:<line>"):
    return f"RuntimeError: Assertion exception ({where}): {condition}"


def on_device(condition, where="<file>:<line>"):
    return f"Assertion failed: {where}, condition: {condition}"


FORMATS = [quoted, unquoted, on_device]


@pytest.mark.parametrize("line_of", FORMATS)
def test_the_file_the_line_and_a_launchers_prefix_may_differ(line_of):
    printed = "[rank3]: " + line_of("hidden % 512 == 0", "/my files/a.cu:1602") + " \n"
    assert prints_signature(line_of("hidden % 512 == 0"), ["Traceback (most recent call last):", printed, "exit"])


@pytest.mark.parametrize("line_of", FORMATS)
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("round_scale", 'round_scale and "UE8M0 SF requires `round_scale=True`"'),
        ("low_latency_mode", "num_ranks > NUM_MAX_NVL_PEERS or low_latency_mode"),
        ("num_topk <= 32", "num_topk <= 320"),
        ("num_ranks <= 8", "num_ranks <= 16"),
        ("rdma_rank == 0", "rdma_rank == 1"),
        ("hidden % 512 == 0", "hidden % 128 == 0"),
        ("x", "x.is_contiguous()"),
        ("a < std::numeric_limits<int>::max()", "a < std::numeric_limits<long>::max()"),
        ("n <= NUM_MAX_NVL_PEERS", "n <= NUM_MAX_RDMA_PEERS"),
    ],
)
def test_one_assertion_never_matches_another(line_of, one, other):
    assert not prints_signature(line_of(one), [line_of(other, "a.cu:1")])
    assert not prints_signature(line_of(other), [line_of(one, "a.cu:1")])


def test_a_host_assertion_is_not_a_device_assertion():
    assert not prints_signature(on_device("num_topk <= 32"), [quoted("num_topk <= 32", "a.cu:1")])


def test_dots_stand_for_anything_within_a_line():
    assert prints_signature(quoted("a + ... <= n"), [quoted("a + b * c + d <= n", "a.cu:1")])
    assert not prints_signature("a + ... <= n", ["a + b", "c <= n"])


def test_a_macro_may_have_a_prefix():
    assert prints_signature(unquoted("n > NUM_MAX_NVL_PEERS"), [unquoted("n > LEGACY_NUM_MAX_NVL_PEERS", "a.hpp:1")])


def test_the_numbers_of_ranks_channels_and_experts_may_differ_and_others_may_not():
    signature = "timeout for dispatch, rank 0, local_expert_idx 1, channel: 0, thread = 1, value = 1024"
    printed = "timeout for dispatch, rank 12, local_expert_idx 30, channel: 4, thread = 7, value = 1024"
    assert prints_signature(signature, [printed])
    assert not prints_signature(signature, [printed.replace("1024", "0")])
    assert not prints_signature(signature, [printed.replace("dispatch", "combine")])


def test_a_signature_of_two_lines_needs_both_in_order():
    signature, source = "assert depth >= 2\nAssertionError", "    assert depth >= 2"
    assert prints_signature(signature, [source, "           ^^^^^^^^^^", "AssertionError"])
    assert prints_signature(signature, [f"{source}\nAssertionError\n"])
    assert not prints_signature(signature, [source, "NameError: name 'depth' is not defined"])
    assert not prints_signature(signature, ["    assert depth > 0", "AssertionError"])
    assert not prints_signature(signature, ["AssertionError", source])


def test_a_message_may_be_followed_by_another_sentence():
    assert prints_signature("is not working", ["WARN MNNVL is not working. Check the IMEX channel."])


@pytest.mark.parametrize(("signature", "lines"), [("", ["anything"]), (" \n", [""]), ("failed", [])])
def test_nothing_is_shown_without_a_signature_or_without_lines(signature, lines):
    assert not prints_signature(signature, lines)
