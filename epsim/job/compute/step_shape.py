"""What one forward pass computes on each GPU."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from epsim._util.units_and_rounding import ceil_div
from epsim.job.compute.attention import AttentionBatch
from epsim.job.compute.number_formats import BF16, FP8, NumberFormat

StepPhase = Literal["decode", "prefill", "training"]
MAX_CONTEXT = 2**24
MAX_DRAFT_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class StepShape:
    phase: StepPhase
    batch: int
    """The number of requests per GPU in decode, and otherwise the number of tokens per GPU."""
    context: int
    """The mean number of cached tokens per request in decode, and otherwise the length of a prompt."""
    weights: NumberFormat = FP8
    """The format of the experts and the dense layers."""
    kv: NumberFormat = BF16
    attention_tp: int = 1
    """The number of GPUs that pool their requests and split the attention heads."""
    draft_tokens: int = 0
    """The number of tokens that multi-token prediction drafts per request and decode step."""
    accepted_tokens: float = 1.0
    """The mean number of tokens that a request gains per decode step, which includes the ordinary one."""

    @property
    def drafts(self) -> int:
        """The number of draft passes per step."""
        return self.draft_tokens if self.phase == "decode" else 0

    @property
    def rows(self) -> int:
        """The number of tokens per GPU that pass through each layer."""
        return self.batch * (1 + self.drafts)

    @property
    def requests(self) -> float:
        """The number of requests per GPU, which is a fraction if a step prefills only a part of a prompt."""
        return self.batch if self.phase == "decode" else self.batch / self.context

    @property
    def tokens_per_step(self) -> float:
        """The number of tokens per GPU that count towards the throughput."""
        return self.batch * (self.accepted_tokens if self.phase == "decode" else 1)

    @property
    def steps_per_token(self) -> float:
        """The steps that a request takes per token, which is below 1 if drafts are accepted."""
        return self.batch / self.tokens_per_step

    @property
    def attention_batch(self) -> AttentionBatch:
        return AttentionBatch(
            is_prefill=self.phase != "decode",
            tokens=self.rows * self.attention_tp,
            context=self.context,
            queries_per_request=1 + self.drafts,
            kv=self.kv,
        )

    def halved(self) -> Self:
        return replace(self, batch=ceil_div(self.batch, 2))
