"""The reference against hand arithmetic, and the checks against outputs that are wrong in one place."""

import pytest

from epsim.backends.gpu.buffer_layout import LowLatencyLayout, NormalLayout

torch = pytest.importorskip("torch")

from epsim.backends.gpu.rank import torch_reference  # noqa: E402
from epsim.backends.gpu.rank.low_latency_buffer import Packed  # noqa: E402
from epsim.backends.gpu.rank.normal_buffer import Received  # noqa: E402

CPU = torch.device("cpu")
ROUTES = [[[0, 3], [1, 0], [-1, 2]], [[2, 0]], []]


def test_fp8_scales_each_128_channels_to_448():
    x = torch.zeros((1, 384), dtype=torch.bfloat16)
    x[0, [0, 1, 2, 128]] = torch.tensor([-7.0, 1.0, 1.0625, 896.0], dtype=torch.bfloat16)
    data, scales = torch_reference.encode(x, use_fp8=True)
    # 1.0625 x 64 = 68 is halfway between 64 and 72, and rounds to the even one.
    assert data.float()[0, [0, 1, 2, 128, 256]].tolist() == [-448, 64, 64, 448, 0]
    assert scales[0].tolist() == pytest.approx([1 / 64, 2, 1e-4 / 448])


@pytest.fixture(params=[True, False], ids=["fp8", "bf16"])
def received(request):
    """What rank 0 must hold for ROUTES, laid out by hand, with expert 0's first two tokens out of order."""
    shape = LowLatencyLayout(ep=3, max_tokens=3, hidden=128, experts=6, topk=2, use_fp8=request.param)
    inputs = [torch_reference.Inputs.random(shape, routes, seed=i, device=CPU) for i, routes in enumerate(ROUTES)]
    packed = Packed.empty(shape, CPU)
    torch_reference.poison(packed.x, packed.scales, packed.src_idx)
    packed.offsets.copy_(torch.tensor([0, 2, 3, 3, 4, 4, 4]))
    for local, row, rank, token in [(0, 0, 0, 1), (0, 1, 0, 0), (0, 2, 1, 0), (1, 0, 0, 1)]:
        data, scales = torch_reference.encode(inputs[rank].x, use_fp8=shape.use_fp8)
        packed.x[local, row], packed.scales[local, row] = data[token], scales[token]
        packed.src_idx[local, row] = token
    return shape, 0, inputs, packed


def test_a_right_dispatch_passes(received):
    assert torch_reference.dispatch_error(*received) is None


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda p: p.offsets[1].sub_(1), "expert 0 counted 1 tokens from rank 0, not 2"),
        (lambda p: p.src_idx[0, 1].fill_(1), "expert 0 did not get token 0 of rank 0"),
        (lambda p: p.x.view(torch.uint8)[0, 2, 100].bitwise_xor_(1), "wrong data in row 2"),
        (lambda p: p.x.view(torch.uint8)[1, 8, 0].zero_(), "wrong data in row 8"),
    ],
    ids=["count", "duplicate", "one bit", "beyond the count"],
)
def test_a_wrong_dispatch_is_named(received, spoil, error):
    spoil(received[-1])
    assert error in torch_reference.dispatch_error(*received)


@pytest.mark.parametrize("received", [True], indirect=True)
def test_a_wrong_scale_is_named(received):
    received[-1].scales[1, 0] *= 2
    assert torch_reference.dispatch_error(*received) == "expert 1, which has 1 tokens, has wrong scales in row 0"


@pytest.mark.parametrize(("value", "is_right"), [(10.0, True), (10.0625, False), (float("nan"), False)])
def test_combine_allows_only_rounding(value, is_right):
    shape = LowLatencyLayout(ep=1, max_tokens=1, hidden=8, experts=2, topk=3, use_fp8=False)
    x = torch.full((1, 8), 64.0, dtype=torch.bfloat16)
    inputs = torch_reference.Inputs(x, torch.tensor([[0, -1, 1]]), torch.tensor([[0.5, 9.0, 0.25]]))
    # Experts 0 and 1 have gains of 1/64 and 38/64: 0.5 x 1 + 0.25 x 38 = 10.
    combined = torch.full_like(x, 10.0)
    combined[0, 5] = value
    error = torch_reference.combine_error(shape, inputs, combined)
    assert error is None if is_right else error.startswith("token 0, channel 5")


@pytest.fixture(params=[True, False], ids=["fp8", "bf16"])
def received_once(request):
    """What rank 0 must hold for ROUTES in normal mode: tokens 0 and 1 of its own, and token 0 of rank 1."""
    sizes = {"ep": 3, "max_tokens": 3, "hidden": 128, "experts": 6, "topk": 2, "use_fp8": request.param}
    shape = NormalLayout(**sizes, num_channels=1, chunk_tokens=4, num_stages=1)
    inputs = [torch_reference.Inputs.random(shape, routes, seed=i, device=CPU) for i, routes in enumerate(ROUTES)]
    received = Received.empty(shape, CPU)
    torch_reference.poison(*received.rows)
    received.offsets.copy_(torch.tensor([[0, 2], [0, 1], [0, 0]]))
    for row, (rank, token) in enumerate([(0, 0), (0, 1), (1, 0)]):
        for output, sent in zip(received.rows, inputs[rank].rows(shape), strict=True):
            output[row] = sent[token]
    return shape, 0, inputs, received


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda r: None, None),
        (lambda r: r.offsets[0, 1].add_(1), "it counted 3 tokens from rank 0, not 2"),
        (lambda r: r.rows.x.view(torch.uint8)[2, 9].add_(1), "token 0 of rank 1 has wrong x, the first of 1"),
        (lambda r: r.rows.topk_weights[1].zero_(), "token 1 of rank 0 has wrong topk_weights, the first of 1"),
        (lambda r: r.rows.topk_idx[3].zero_(), "topk_idx was written beyond its 3 rows"),
    ],
    ids=["right", "count", "one byte", "weights", "beyond the count"],
)
def test_normal_dispatch_is_checked_bit_for_bit(received_once, spoil, error):
    spoil(received_once[-1])
    assert torch_reference.normal_dispatch_error(*received_once) == error


def test_normal_combine_counts_a_rank_once(received_once):
    shape, _, inputs, _ = received_once
    assert inputs[0].by_rank(shape).topk_idx.tolist() == [[0, 1, -1], [0, -1, -1], [-1, 1, -1]]
