"""Failures from public reports. Each log is written for this test, with the error lines that the report describes."""

import re

import pytest

NVSHMEM = "/build/nvshmem/src"
IBGDA_FAILED = f"{NVSHMEM}/host/transport/transport.cpp:nvshmemi_transport_init:280: init failed for transport: IBGDA\n"
BAD_ACCESS = "[rank9]: RuntimeError: CUDA error: an illegal memory access was encountered\n"


def words(cause):
    return f"{cause.id} {cause.message} {cause.check} {cause.fix}"


def test_a_bad_access_after_a_dispatch_timeout_points_to_the_qp_table(diagnose_text):
    """NVIDIA-NeMo/RL issue 4027: an old DeepEP ran on NVSHMEM 3.7.2."""
    diagnosis = diagnose_text("[rank9]: RuntimeError: DeepEP error: timeout (dispatch CPU)\n" + BAD_ACCESS)
    assert (diagnosis.causes[0].id, diagnosis.tied_causes) == ("qp-miswired", ())


def test_a_failed_address_handle_may_be_nvshmems_own_bug(diagnose_text):
    """llm-d PR 407: NVSHMEM up to 3.4.5 leaves a field of the address uninitialised."""
    text = f"{NVSHMEM}/modules/transport/ibgda/ibgda.cpp:2200: NULL value Unable to create ah.\n"
    for banner, is_offered in (("", True), ("NVSHMEM v3.7.2\n", False)):
        causes = diagnose_text(banner + text).causes
        assert any("uninitialised" in words(cause) for cause in causes) == is_offered
        assert any("GID" in words(cause) for cause in causes)


def test_a_failed_topology_detection_points_to_rdma_core(diagnose_text):
    """llm-d PR 675: the EFA installer left libraries of two rdma-core versions in the image."""
    text = f"{NVSHMEM}/host/init/init.cu:1000: non-zero status: 28 nvshmem detect topo failed\n"
    assert "rdma-core" in words(diagnose_text(text + "Traceback (most recent call last):\n").causes[0])


def test_a_refused_allocation_points_to_imex_despite_earlier_noise(diagnose_text):
    """SGLang issue 12533: a GB200 container had no IMEX channel, and its UAR lines were harmless."""
    text = (
        f"{NVSHMEM}/modules/transport/ibgda/ibgda.cpp:1800: NULL value cannot allocate mlx5dv_devx_uar\n{IBGDA_FAILED}"
        f"{NVSHMEM}/host/mem/mem_heap.cpp:1500: non-zero status: 800 cuMemCreate failed\n"
    )
    assert "IMEX" in words(diagnose_text(text).causes[0])


def test_a_nic_of_another_vendor_cannot_have_ibgda(diagnose_text):
    """DeepEP issue 202: the NIC was Alibaba's eRDMA."""
    diagnosis = diagnose_text("WARN: device erdma_1 is not enumerated as an mlx5 device. Skipping...\n" + IBGDA_FAILED)
    assert re.search("(not|needs) an mlx5", words(diagnosis.warnings[0]))


def test_an_invalid_argument_in_the_constructor_may_be_a_lack_of_memory(diagnose_text):
    """SGLang issue 29942: the low-latency buffer was larger than the memory that the KV cache had left."""
    error = "Failed: CUDA error /build/DeepEP/csrc/deep_ep.cpp:200 'invalid argument'\n"
    diagnosis = diagnose_text(f"RuntimeError: {error}Exception: Capture cuda graph failed: {error}")
    assert diagnosis.causes[0].id == "rdma-buffer-not-allocated"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        # DeepEP issue 756: a kernel read a pinned count that the allocator had reused.
        (
            '[rank9]:   File "/opt/deep_ep/hybrid_ep_buffer.py", line 300, in dispatch_with_permute\n' + BAD_ACCESS,
            "hybrid-pinned-count-reused",
        ),
        # DeepEP PR 715: the barrier of V2's direct mode lacked a release.
        (
            "DeepEP Gin barrier timeout, tag: 6, scaleout: 1, scaleup: 3/16, signal: 20, target: 21\n",
            "direct-barrier-not-fenced",
        ),
    ],
    ids=["pinned-count", "missing-fence"],
)
def test_a_known_bug_is_among_the_hypotheses_of_its_own_library_only(diagnose_text, text, cause):
    assert cause in [each.id for each in diagnose_text(text).causes]
    other_library = "RuntimeError: DeepEP error: CPU recv timeout\n" + BAD_ACCESS
    assert cause not in [each.id for each in diagnose_text(other_library).causes]
