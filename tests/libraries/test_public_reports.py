"""Failures that users have reported in public, as scenarios. Each test names its report."""

import pytest

import epsim
from epsim import libraries
from epsim.libraries.vendor import broken_rule
from tests.helpers import job, run

# SGLang issue 29942. The buffer has 2 x 2 areas of 384 experts x 1024 tokens x 14560 bytes, which is 21.3 GiB.
KIMI_ON_B300 = {"topology": "b300-ib", "model": "kimi-k2", "version": "1.2.1", "ep": 8, "max_tokens": 1024}


def test_a_low_latency_buffer_beyond_the_free_memory_ends_in_invalid_argument():
    result = run(**KIMI_ON_B300, free_memory_gib=19.2)
    assert (result.outcome, result.findings[0].id) == ("abort", "out-of-gpu-memory")
    assert "take 21.3 GiB" in result.findings[0].message
    assert "19.2 GiB of free memory" in result.findings[0].message
    assert result.findings[0].signature.endswith("'invalid argument'")


def test_pytorch_fails_if_the_buffer_fits_and_the_tensors_do_not():
    # The experts' output takes another 384 x 1024 x 14336 bytes, which is 5.25 GiB.
    assert broken_rule(job(**KIMI_ON_B300, free_memory_gib=26.5)).signature.startswith("torch.OutOfMemoryError")
    assert broken_rule(job(**KIMI_ON_B300, free_memory_gib=26.6)) is None


@pytest.mark.parametrize("library", libraries.names())
def test_every_library_needs_free_memory(library):
    keys = {"library": library, "ep": 8, "topology": "mi300x-roce" if library == "mori" else "h100-ib"}
    assert broken_rule(job(**keys, free_memory_gib=0)).id == "out-of-gpu-memory"
    assert broken_rule(job(**keys, free_memory_gib=20)) is None


def test_more_free_memory_than_the_gpu_has_is_bad_input():
    with pytest.raises(epsim.InputError, match=r"free_memory_gib = 19200: the .* has only 80 GiB"):
        job(ep=8, free_memory_gib=19200)
