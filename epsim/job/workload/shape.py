"""The workload of a job, with every default filled in."""

from dataclasses import dataclass

from epsim.job.workload.expert_load import LayerLoad


@dataclass(frozen=True, kw_only=True)
class WorkloadShape:
    """The sizes of the model and the batch, and everything that decides the token routing. This is `job.workload`."""

    mode: str
    """The kernels to run: `normal`, `low_latency` or `engram`."""
    ep: int
    """The EP size, which is the number of ranks."""
    tokens: int
    """The number of tokens per rank."""
    max_tokens: int
    """The number of tokens per rank that the buffers are sized for."""
    hidden: int
    """The hidden size, in elements per token."""
    experts: int
    """The number of physical experts, which includes the redundant ones. It is 0 in `engram` mode."""
    topk: int
    """The number of experts that each token selects. It is 0 in `engram` mode."""
    groups: int = 1
    """The number of equal groups that the logical experts are divided into."""
    topk_groups: int = 1
    """The largest number of groups in which one token may select experts."""
    dispatch_dtype: str = "bf16"
    """The data type of dispatched tokens: `bf16`, `fp8` or `nvfp4`."""
    routing: str = "uniform"
    """How tokens select experts: `uniform`, `balanced`, `group_limited`, `skewed` or `recorded`."""
    skew: float = 0.0
    """The exponent of the Zipf distribution of the experts' popularity. With 0 they are equally popular."""
    seed: int = 0
    """The seed of the token routing."""
    entries_per_token: int = 0
    """The number of entries that each token fetches in `engram` mode. It is 0 in the other modes."""
    cached_handle: bool = False
    """Whether dispatch reuses a handle, and so skips the layout, the count exchange and the CPU wait."""
    padding_tokens: int = 0
    """The number of tokens at the end of each rank's batch that are padding, and all select the first experts."""
    redundant_experts: int = 0
    """The number of physical experts that are extra replicas."""
    layer: int | None = None
    """The layer that `load` and `slots` were taken from, or None if the scenario names no such file."""
    load: LayerLoad | None = None
    """The recorded load that `recorded` routing follows."""
    slots: tuple[int, ...] = ()
    """The logical expert in each physical slot, if the scenario gives a placement."""
    balanced_over_nodes: int = 0
    """The number of NVLink domains that rebalancing packs the experts onto, or 0 if they are not rebalanced."""

    @property
    def logical_experts(self) -> int:
        """The number of the model's routed experts, without the redundant ones."""
        return self.experts - self.redundant_experts

    @property
    def is_uneven(self) -> bool:
        """Whether skew, a recorded load, a placement, rebalancing or padding affects the ranks' loads."""
        return bool(self.skew or self.load or self.slots or self.balanced_over_nodes or self.padding_tokens)

    @property
    def local_experts(self) -> int:
        """The number of physical experts per rank."""
        return self.experts // self.ep

    @property
    def hidden_bytes(self) -> int:
        """The size of one dispatched token's values in bytes, without its scales."""
        return {"bf16": 2 * self.hidden, "fp8": self.hidden, "nvfp4": self.hidden // 2}[self.dispatch_dtype]

    @property
    def scale_bytes(self) -> int:
        """The size of one dispatched token's scales: 4 bytes per 128 channels in FP8, and 1 per 16 in NVFP4."""
        return {"bf16": 0, "fp8": 4 * (self.hidden // 128), "nvfp4": self.hidden // 16}[self.dispatch_dtype]
