"""Tests the torch reference against hand arithmetic, and its checks against outputs that are wrong in one place."""

import pytest

from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout, NormalLayout

torch = pytest.importorskip("torch")

from epsim.backends.gpu.rank import torch_reference  # noqa: E402
from epsim.backends.gpu.rank.low_latency_buffer import LowLatencyDispatchOutput  # noqa: E402
from epsim.backends.gpu.rank.normal_buffer import NormalDispatchOutput  # noqa: E402

CPU = torch.device("cpu")
ROUTES = [[[0, 3], [1, 0], [-1, 2]], [[2, 0]], []]


def test_fp8_scales_each_128_channels_to_448():
    x = torch.zeros((1, 384), dtype=torch.bfloat16)
    x[0, [0, 1, 2, 128]] = torch.tensor([-7.0, 1.0, 1.0625, 896.0], dtype=torch.bfloat16)
    data, scales = torch_reference.cast_for_dispatch(x, use_fp8=True)
    # 1.0625 x 64 = 68 is halfway between 64 and 72, and rounds to the even one.
    assert data.float()[0, [0, 1, 2, 128, 256]].tolist() == [-448, 64, 64, 448, 0]
    assert scales[0].tolist() == pytest.approx([1 / 64, 2, 1e-4 / 448])


@pytest.fixture(params=[True, False], ids=["fp8", "bf16"])
def low_latency_dispatch(request):
    """Builds by hand what rank 0 must receive for ROUTES, with expert 0's first two tokens out of order."""
    layout = LowLatencyLayout(ep=3, max_tokens=3, hidden=128, experts=6, topk=2, use_fp8=request.param)
    inputs = [torch_reference.RankInputs.random(layout, routes, seed=i, device=CPU) for i, routes in enumerate(ROUTES)]
    packed = LowLatencyDispatchOutput.empty(layout, CPU)
    torch_reference.poison(packed.x, packed.scales, packed.src_idx)
    packed.offsets.copy_(torch.tensor([0, 2, 3, 3, 4, 4, 4]))
    for local, row, rank, token in [(0, 0, 0, 1), (0, 1, 0, 0), (0, 2, 1, 0), (1, 0, 0, 1)]:
        data, scales = torch_reference.cast_for_dispatch(inputs[rank].x, use_fp8=layout.use_fp8)
        packed.x[local, row], packed.scales[local, row] = data[token], scales[token]
        packed.src_idx[local, row] = token
    return layout, 0, inputs, packed


def test_a_correct_dispatch_passes(low_latency_dispatch):
    assert torch_reference.low_latency_dispatch_error(*low_latency_dispatch) is None


@pytest.mark.parametrize(
    ("corrupt", "error"),
    [
        (lambda p: p.offsets[1].sub_(1), "expert 0 counted 1 tokens from rank 0, not 2"),
        (lambda p: p.src_idx[0, 1].fill_(1), "expert 0 did not get token 0 of rank 0"),
        (lambda p: p.x.view(torch.uint8)[0, 2, 100].bitwise_xor_(1), "wrong data in row 2"),
        (lambda p: p.x.view(torch.uint8)[1, 8, 0].zero_(), "wrong data in row 8"),
    ],
    ids=["count", "duplicate", "one bit", "beyond the count"],
)
def test_a_wrong_dispatch_is_reported(low_latency_dispatch, corrupt, error):
    corrupt(low_latency_dispatch[-1])
    assert error in torch_reference.low_latency_dispatch_error(*low_latency_dispatch)


@pytest.mark.parametrize("low_latency_dispatch", [True], indirect=True)
def test_a_wrong_scale_is_reported(low_latency_dispatch):
    low_latency_dispatch[-1].scales[1, 0] *= 2
    assert (
        torch_reference.low_latency_dispatch_error(*low_latency_dispatch)
        == "expert 1, which has 1 tokens, has wrong scales in row 0"
    )


@pytest.mark.parametrize(("value", "is_correct"), [(10.0, True), (10.0625, False), (float("nan"), False)])
def test_combine_allows_only_rounding(value, is_correct):
    layout = LowLatencyLayout(ep=1, max_tokens=1, hidden=8, experts=2, topk=3, use_fp8=False)
    x = torch.full((1, 8), 64.0, dtype=torch.bfloat16)
    inputs = torch_reference.RankInputs(x, torch.tensor([[0, -1, 1]]), torch.tensor([[0.5, 9.0, 0.25]]))
    # Experts 0 and 1 have gains of 1/64 and 38/64: 0.5 x 1 + 0.25 x 38 = 10.
    combined = torch.full_like(x, 10.0)
    combined[0, 5] = value
    error = torch_reference.combine_error(layout, inputs, combined)
    assert error is None if is_correct else error.startswith("token 0, channel 5")


@pytest.fixture(params=[True, False], ids=["fp8", "bf16"])
def normal_dispatch(request):
    """Builds what rank 0 must receive for ROUTES in normal mode: its own tokens 0 and 1, and token 0 of rank 1."""
    sizes = {"ep": 3, "max_tokens": 3, "hidden": 128, "experts": 6, "topk": 2, "use_fp8": request.param}
    layout = NormalLayout(**sizes, num_channels=1, chunk_tokens=4, num_stages=1)
    inputs = [torch_reference.RankInputs.random(layout, routes, seed=i, device=CPU) for i, routes in enumerate(ROUTES)]
    received = NormalDispatchOutput.empty(layout, CPU)
    torch_reference.poison(*received.rows)
    received.offsets.copy_(torch.tensor([[0, 2], [0, 1], [0, 0]]))
    for row, (rank, token) in enumerate([(0, 0), (0, 1), (1, 0)]):
        for output, sent in zip(received.rows, inputs[rank].rows(layout), strict=True):
            output[row] = sent[token]
    return layout, 0, inputs, received


@pytest.mark.parametrize(
    ("corrupt", "error"),
    [
        (lambda r: None, None),
        (lambda r: r.offsets[0, 1].add_(1), "it counted 3 tokens from rank 0, not 2"),
        (lambda r: r.rows.x.view(torch.uint8)[2, 9].add_(1), "token 0 of rank 1 has wrong x, the first of 1"),
        (lambda r: r.rows.topk_weights[1].zero_(), "token 1 of rank 0 has wrong topk_weights, the first of 1"),
        (lambda r: r.rows.topk_idx[3].zero_(), "topk_idx was written beyond its 3 rows"),
    ],
    ids=["correct", "count", "one byte", "weights", "beyond the count"],
)
def test_normal_dispatch_is_checked_bit_for_bit(normal_dispatch, corrupt, error):
    corrupt(normal_dispatch[-1])
    assert torch_reference.normal_dispatch_error(*normal_dispatch) == error


def test_normal_combine_counts_a_rank_once(normal_dispatch):
    layout, _, inputs, _ = normal_dispatch
    assert inputs[0].with_ranks_as_experts(layout).topk_idx.tolist() == [[0, 1, -1], [0, -1, -1], [-1, 1, -1]]
