"""Tests the torch reference against a slow one in plain Python, and its checks against outputs with one fault."""

from dataclasses import replace

import pytest

from epsim._util.errors import InputError
from epsim.adapter import Dispatched, Tokens
from epsim.backends.gpu.rank_messages import TrialShape

torch = pytest.importorskip("torch")

from epsim.backends.gpu.rank import torch_reference  # noqa: E402

# Rank 0 holds experts 0 and 1, and so gets its own tokens 0 and 1, and token 0 of rank 1.
ROUTES = [[[0, 3], [1, 0], [-1, 2]], [[2, 0]], []]
HIDDEN = 256


class Job:
    """Dispatches token by token. A row is sent once per rank, with its weights, or once per expert."""

    def __init__(self, *, use_fp8, per_rank):
        self.shape = TrialShape(mode="normal", ep=3, max_tokens=3, hidden=HIDDEN, experts=6, topk=2, use_fp8=use_fp8)
        self.per_rank = per_rank
        self.tokens = [
            torch_reference.random_tokens(self.shape, torch.tensor(routes, dtype=torch.long).view(-1, 2), rank, rank)
            for rank, routes in enumerate(ROUTES)
        ]

    def rows(self, rank):
        """Returns the source rank, the token and the slots of each row that `rank` receives."""
        rows = []
        for src, routes in enumerate(ROUTES):
            for token, route in enumerate(routes):
                slots = [k for k, expert in enumerate(route) if expert in (2 * rank, 2 * rank + 1)]
                rows += [(src, token, [0, 1])] if slots and self.per_rank else [(src, token, [k]) for k in slots]
        return rows

    def dispatch(self, rows):
        def column(pick):
            return torch.stack([pick(self.tokens[src], token, slots) for src, token, slots in rows])

        return Dispatched(
            column(lambda sent, token, _: sent.fp8[0][token] if sent.fp8 else sent.x[token]),
            column(lambda sent, token, slots: sent.topk_idx[token, slots]),
            column(lambda sent, token, slots: sent.topk_weights[token, slots]) if self.per_rank else None,
            column(lambda sent, token, _: sent.fp8[1][token]) if self.shape.use_fp8 else None,
        )

    def select(self, dispatched, rank=0):
        return torch_reference.ReceivedRows.select(dispatched, self.shape, rank)

    def error(self, dispatched):
        return torch_reference.dispatch_error(self.select(dispatched), self.shape, 0, self.tokens.__getitem__)

    def terms(self):
        """Returns the terms of the sums of rank 0's tokens, each with its token."""
        terms = []
        for rank in (0, 1):
            rows = self.rows(rank)
            y = torch_reference.apply_experts(self.select(self.dispatch(rows), rank))
            for result, (src, token, slots) in zip(y, rows, strict=True):
                if src == 0:
                    weight = 1.0 if self.per_rank else self.tokens[0].topk_weights[token, slots[0]].item()
                    terms.append((token, result.double() * weight))
        return terms


def add_up(terms):
    combined = torch.zeros((3, HIDDEN), dtype=torch.float64)
    for token, term in terms:
        combined[token] += term
    return combined.bfloat16()


@pytest.fixture(params=["fp8 per rank", "fp8 per expert", "bf16 per rank", "bf16 per expert"])
def job(request):
    return Job(use_fp8="fp8" in request.param, per_rank="rank" in request.param)


@pytest.mark.parametrize("rounds_scales", [False, True])
def test_every_correct_fp8_cast_gives_the_same_values(rounds_scales):
    tokens = Job(use_fp8=True, per_rank=True).tokens[0]
    data, scales = tokens.fp8
    for token in range(3):
        for group in range(2):
            channels = slice(128 * group, 128 * (group + 1))
            x = tokens.x[token, channels].float()
            scale = x.abs().max() / 448
            scale = 2 ** scale.log2().ceil() if rounds_scales else scale
            assert scales[token, group] == scale
            assert data[token, channels].float().tolist() == (x / scale).to(torch.float8_e4m3fn).float().tolist()
    assert len(scales.unique()) > 1


def test_a_correct_dispatch_passes_in_any_order_and_in_any_number_of_steps(job, monkeypatch):
    assert job.error(job.dispatch(job.rows(0))) is None
    monkeypatch.setattr(torch_reference, "_ROWS_PER_STEP", 2)
    assert job.error(job.dispatch(job.rows(0)[::-1])) is None


def test_rows_for_no_expert_of_this_rank_are_ignored_and_become_nan(job):
    dispatched = job.dispatch([(0, 2, [0, 1] if job.per_rank else [1]), *job.rows(0)])
    assert job.error(dispatched) is None
    y = torch_reference.apply_experts(job.select(dispatched))
    assert (y[0].isnan().all(), y[1:].isnan().any()) == (True, False)


def test_padded_rows_and_functions_for_tensors_pass():
    job = Job(use_fp8=True, per_rank=False)
    padding = (0, 2, [0])
    flat = job.dispatch([(0, 1, [1]), (0, 0, [0]), (1, 0, [1]), (0, 1, [0]), padding, padding])
    experts, scales = flat.topk_idx.view(2, 3, 1), flat.scales.view(2, 3, 2)
    assert job.error(Dispatched(flat.x.view(2, 3, HIDDEN), lambda: experts, scales=lambda: scales)) is None


@pytest.mark.parametrize(
    "change",
    [lambda rows: rows[:-1], lambda rows: [*rows[:-1], rows[0]]],
    ids=["a lost row", "another row twice in its place"],
)
def test_a_missing_row_is_named(job, change):
    assert job.error(job.dispatch(change(job.rows(0)))) == (
        "expert 0 did not get token 0 of rank 1 intact; 1 of the 1 copies from that rank are missing or wrong"
    )


def test_a_row_too_many_is_reported(job):
    rows = job.rows(0)
    assert job.error(job.dispatch([*rows, rows[-1]])) == "its experts got 5 copies of tokens, and 4 were sent to them"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda row: row.view(torch.uint8)[100].bitwise_xor_(1),
        lambda row: row.view(torch.uint8)[-1].bitwise_xor_(0x80),
        lambda row: row.view(torch.uint8).copy_(row.view(torch.uint8).roll(16)),
    ],
    ids=["the lowest bit", "the last sign", "rotated channels"],
)
def test_wrong_data_are_reported(job, corrupt):
    dispatched = job.dispatch(job.rows(0))
    corrupt(dispatched.x[-1])
    assert job.error(dispatched).startswith("expert 0 did not get token 0 of rank 1 intact")


def test_a_row_at_the_wrong_expert_is_reported(job):
    dispatched = job.dispatch(job.rows(0))
    dispatched.topk_idx[-1, -1] = 1
    assert job.error(dispatched).startswith("expert 0 did not get token 0 of rank 1 intact")


@pytest.mark.parametrize(("column", "factor"), [("scales", 2), ("topk_weights", 1 + 2**-22)])
def test_a_wrong_scale_or_weight_is_reported(column, factor):
    job = Job(use_fp8=True, per_rank=True)
    dispatched = job.dispatch(job.rows(0))
    getattr(dispatched, column)[1, 1] *= factor
    assert " did not get token 1 of rank 0 intact" in job.error(dispatched)


def test_the_experts_and_a_correct_combine_give_the_slow_sum(job):
    tokens, combined = job.tokens[0], add_up(job.terms())
    assert torch_reference.combine_error(tokens, combined, 2**-7 + 2**-14) is None
    for token, route in enumerate(ROUTES[0]):
        x, weights = (tokens.fp8[0] if tokens.fp8 else tokens.x)[token].float().tolist(), tokens.topk_weights[token]
        expected = [
            x[channel]
            * (tokens.fp8[1][token, channel // 128].item() if tokens.fp8 else 1)
            * sum(
                weight * (1 + expert * 37 % 251 / 251) * (16 if channel % 31 == expert else 1)
                for expert, weight in zip(route, weights.tolist(), strict=True)
                if expert >= 0
            )
            for channel in range(HIDDEN)
        ]
        assert combined[token].tolist() == pytest.approx(expected, rel=2**-7)


def test_any_term_that_is_lost_or_doubled_is_reported(job):
    terms = job.terms()
    for index, (token, term) in enumerate(terms):
        others = terms[:index] + terms[index + 1 :]
        for wrong in (others, [*terms, (token, term)]):
            assert torch_reference.combine_error(job.tokens[0], add_up(wrong), 2**-5).startswith(f"token {token},")


@pytest.mark.parametrize(("value", "is_correct"), [(199.0, True), (200.0, True), (201.0, False), (float("nan"), False)])
def test_combine_allows_only_the_tolerance(value, is_correct):
    x = torch.zeros((1, 8), dtype=torch.bfloat16)
    x[0, 5] = 251
    # Experts 0 and 1 have gains of 1 and 288 / 251: 0.5 x 251 + 0.25 x 288 = 197.5, and 1/64 of that is 3.09.
    tokens = Tokens(x, torch.tensor([[0, -1, 1]]), torch.tensor([[0.5, float("nan"), 0.25]]), None)
    combined = torch.zeros_like(x)
    combined[0, 5] = value
    error = torch_reference.combine_error(tokens, combined, 1 / 64)
    assert error == (None if is_correct else f"token 0, channel 5 is {value:g}, not 197.5; 1 of 8 values are wrong")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: (d.x, d.topk_idx), "returned a tuple"),
        (lambda d: replace(d, x=d.x[:, :128]), r"\(3, 128\) for Dispatched.x"),
        (lambda d: replace(d, x=(d.x, d.scales)), "a tuple for Dispatched.x"),
        (lambda d: replace(d, topk_idx=d.topk_idx[:, 0]), r"topk_idx, which must be a tensor of the shape \(3, 1\)"),
        (lambda d: replace(d, topk_idx=d.topk_idx.tolist()), "a list for Dispatched.topk_idx"),
        (lambda d: replace(d, topk_weights=d.topk_weights[:2]), "for Dispatched.topk_weights"),
        (lambda d: replace(d, scales=d.scales.T), "for Dispatched.scales"),
        (lambda d: replace(d, scales=None), "with no scales"),
        (lambda d: replace(d, x=d.x.bfloat16()), "Set workload.dispatch_dtype"),
    ],
)
def test_malformed_tensors_are_bad_input(change, words):
    job = Job(use_fp8=True, per_rank=True)
    with pytest.raises(InputError, match=words):
        job.select(change(job.dispatch(job.rows(0))))
