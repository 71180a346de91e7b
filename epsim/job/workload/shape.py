"""A workload with nothing left out."""

from dataclasses import dataclass

from epsim.job.workload.expert_load import LayerLoad


@dataclass(frozen=True, kw_only=True)
class WorkloadShape:
    mode: str
    ep: int
    tokens: int
    max_tokens: int
    hidden: int
    experts: int
    """The physical ones, with any replicas."""
    topk: int
    groups: int = 1
    topk_groups: int = 1
    dispatch_dtype: str = "bf16"
    routing: str = "uniform"
    skew: float = 0.0
    seed: int = 0
    entries_per_token: int = 0
    cached_handle: bool = False
    padding_tokens: int = 0
    redundant_experts: int = 0
    layer: int | None = None
    load: LayerLoad | None = None
    slots: tuple[int, ...] = ()
    """A given placement: the logical expert of each physical one."""
    balanced_over_nodes: int = 0
    """Where the experts are rebalanced, the number of NVLink domains that they are packed onto."""

    @property
    def logical_experts(self) -> int:
        return self.experts - self.redundant_experts

    @property
    def is_uneven(self) -> bool:
        """Whether anything but chance decides the ranks' loads."""
        return bool(self.skew or self.load or self.slots or self.balanced_over_nodes or self.padding_tokens)

    @property
    def local_experts(self) -> int:
        return self.experts // self.ep

    @property
    def hidden_bytes(self) -> int:
        """One dispatched token's values, without scales."""
        return {"bf16": 2 * self.hidden, "fp8": self.hidden, "nvfp4": self.hidden // 2}[self.dispatch_dtype]

    @property
    def scale_bytes(self) -> int:
        """FP8 has a float for 128 channels, and NVFP4 a byte for 16."""
        return {"bf16": 0, "fp8": 4 * (self.hidden // 128), "nvfp4": self.hidden // 16}[self.dispatch_dtype]
