"""Runs the installed DeepEP V1 in a rank process, in either mode. None of DeepEP's code is changed or replaced."""

import ctypes
import inspect
import traceback
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from epsim._util.errors import UnavailableError
from epsim._util.units_and_rounding import ceil_div
from epsim.adapter import Adapter, Dispatched, Setup, Tokens
from epsim.libraries.deepep_v1.installed import HOW_TO_INSTALL, locate
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE

_BUFFER_ARGUMENTS = (
    *("num_nvl_bytes", "num_rdma_bytes", "low_latency_mode", "num_qps_per_rank", "allow_nvlink_for_low_latency_mode"),
    *("allow_mnnvl", "use_fabric", "enable_shrink"),
)
_KEPT_BUFFER: dict[tuple[tuple[str, Any], ...], Any] = {}
"""The last `Buffer` whose rails started in turn, by its arguments. That takes seconds, so the next job may reuse it."""


class DeepEpV1(Adapter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        deep_ep, options = _import_deep_ep(), setup.options
        self.index_dtype = str(getattr(deep_ep, "topk_idx_t", torch.int64)).removeprefix("torch.")
        self._is_low_latency = setup.mode == "low_latency"
        self._last: tuple[Tokens, Dispatched] | None = None
        self.note = f"the installed {_describe_install()}"
        if self._is_low_latency:
            self._waits_before_hook = setup.ranks_per_gpu > 1 and _largest_low_latency_grid(setup) > setup.max_sms
            if self._waits_before_hook:
                self.why_untimed = (
                    "DeepEP's grids for all ranks do not fit on one GPU together, so the ranks met on the host between"
                    " sending and receiving"
                )
        else:
            deep_ep.Buffer.set_num_sms(options["num_sms"])
            self._configs = {phase: _config(deep_ep, setup, phase) for phase in options["chunks"]}
            self._has_combined = False
            self.note += f", on {options['num_sms']} SMs per rank"
        uses_nvshmem = options["num_rdma_bytes"] > 0 and options["nvshmem"]
        if uses_nvshmem:
            self.note += f", over NVSHMEM {_check_loaded_nvshmem(options['nvshmem'])}"
        self._buffer = _create_buffer(deep_ep, setup)
        if uses_nvshmem:
            self._attach_nic()

    def dispatch(self, tokens: Tokens) -> Dispatched:
        return self._low_latency_dispatch(tokens) if self._is_low_latency else self._normal_dispatch(tokens)

    def combine(self, y: torch.Tensor, dispatched: Dispatched, tokens: Tokens) -> torch.Tensor:
        if self._is_low_latency:
            combined, event, hook = self._buffer.low_latency_combine(
                y, tokens.topk_idx, tokens.topk_weights, dispatched.handle, **self._low_latency_arguments()
            )
            self._finish(event, hook)
        else:
            # The first call also sends the weights, as a backward pass does, so that the buffer must hold them.
            weights, self._has_combined = None if self._has_combined else dispatched.topk_weights, True
            config, async_finish = self._configs["combine"], self.setup.options["async_finish"]
            combined, _, event = self._buffer.combine(
                y, dispatched.handle, weights, config=config, async_finish=async_finish
            )
            self._finish(event)
        return combined

    def close(self) -> None:
        if not _starts_rails_in_turn(self.setup):
            self._buffer.destroy()

    def _normal_dispatch(self, tokens: Tokens) -> Dispatched:
        setup, buffer, sent = self.setup, self._buffer, tokens.fp8 or tokens.x
        common = {"config": self._configs["dispatch"], "async_finish": setup.options["async_finish"]}
        if setup.cached_handle and self._last and self._last[0] is tokens:
            earlier = self._last[1]
            received, *_, event = buffer.dispatch(sent, handle=earlier.handle, **common)
            self._finish(event)
            x, scales = _data_and_scales(received)
            return Dispatched(x, earlier.topk_idx, earlier.topk_weights, scales, earlier.handle)
        per_rank, per_node, per_expert, is_token_in_rank, _ = buffer.get_dispatch_layout(tokens.topk_idx, setup.experts)
        received, local_idx, weights, _, handle, event = buffer.dispatch(
            sent,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=is_token_in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=tokens.topk_idx,
            topk_weights=tokens.topk_weights,
            num_worst_tokens=setup.options["num_worst_tokens"],
            **common,
        )
        self._finish(event)
        x, scales = _data_and_scales(received)
        first_expert = setup.rank * setup.local_experts
        dispatched = Dispatched(
            x, lambda: (local_idx + first_expert).where(local_idx >= 0, -1), weights, scales, handle
        )
        if setup.cached_handle:
            self._last = tokens, dispatched
        return dispatched

    def _low_latency_dispatch(self, tokens: Tokens) -> Dispatched:
        setup = self.setup
        received, counts, handle, event, hook = self._buffer.low_latency_dispatch(
            tokens.x,
            tokens.topk_idx,
            setup.max_tokens,
            setup.experts,
            use_fp8=setup.use_fp8,
            round_scale=setup.options["round_scale"],
            use_ue8m0=setup.options["use_ue8m0"],
            **self._low_latency_arguments(),
        )
        self._finish(event, hook)
        x, scales = _data_and_scales(received)
        return Dispatched(
            x, lambda: setup.experts_of_padded_rows(counts, x.shape[1]), None, lambda: _as_fp32(scales), handle
        )

    def _low_latency_arguments(self) -> dict[str, bool]:
        options = self.setup.options
        async_finish, hook = options["async_finish"], options["return_recv_hook"]
        if self._waits_before_hook and not hook:
            async_finish, hook = False, True  # DeepEP refuses the two together.
        return {"async_finish": async_finish, "return_recv_hook": hook}

    def _finish(self, event: Any, hook: Any = None) -> None:
        if event.event is not None:
            event.current_stream_wait()
        if hook:
            if self._waits_before_hook:
                self.setup.barrier()  # A receiver holds its SMs until all ranks have sent, so they must send first.
            hook()

    def _attach_nic(self) -> None:
        setup, options = self.setup, self.setup.options
        if not setup.nic:
            return
        own_group = setup.p2p_groups[setup.rank]
        setup.nic.attach_nvshmem(
            locate()[1],
            qps_per_peer=options["num_qps_per_rank"],
            qp_depth=options["qp_depth"],
            rank_by_pe=range(setup.ep) if options["low_latency_mode"] else _rail_ranks(setup),
            # The normal kernels never ask for a P2P pointer, and their barrier between nodes is NVSHMEM's own.
            unmapped_pes=[
                pe for pe, group in enumerate(setup.p2p_groups) if group != own_group and self._is_low_latency
            ],
        )


class _OneRailAtATime:
    """A communicator for `Buffer` that lets the rails of one host start NVSHMEM in turn. Together, they fail.

    `Buffer` starts NVSHMEM after its third all-gather, which is that of the unique ids.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._num_gathers, self._rail = setup, 0, setup.rank % RANKS_PER_NODE

    def Get_rank(self) -> int:  # noqa: N802
        return self._setup.rank

    def Get_size(self) -> int:  # noqa: N802
        return self._setup.ep

    def allgather(self, value: object) -> list[object]:
        values: list[object] = [None] * self._setup.ep
        dist.all_gather_object(values, value, self._setup.group)
        self._num_gathers += 1
        if self._num_gathers == 3 and self._rail > 0:
            dist.recv(torch.zeros(1), self._setup.rank - 1, self._setup.group)
        return values

    def start_next_rail(self) -> None:
        if self._rail < RANKS_PER_NODE - 1:
            dist.send(torch.zeros(1), self._setup.rank + 1, self._setup.group)


def _config(deep_ep: Any, setup: Setup, phase: str) -> Any:
    if chunks := setup.options["chunks"][phase]:
        return deep_ep.Config(setup.options["num_sms"], *chunks)
    return getattr(deep_ep.Buffer, f"get_{phase}_config")(setup.ep)


def _create_buffer(deep_ep: Any, setup: Setup) -> Any:
    known = inspect.signature(deep_ep.Buffer).parameters
    # An option that is set is passed even to a build that lacks it, which then fails as it would for the user.
    arguments = {name: setup.options[name] for name in _BUFFER_ARGUMENTS if name in known or setup.options[name]}
    if setup.nic:
        # The software NIC writes through NVSHMEM's mappings, and then hides those that the kernels must not use.
        arguments["allow_nvlink_for_low_latency_mode"] = True
    if (key := tuple(arguments.items())) in _KEPT_BUFFER and _starts_rails_in_turn(setup):
        return _KEPT_BUFFER[key]
    if _KEPT_BUFFER:
        _KEPT_BUFFER.popitem()[1].destroy()
    if not _starts_rails_in_turn(setup):
        return deep_ep.Buffer(setup.group, explicitly_destroy=True, **arguments)
    rails = _OneRailAtATime(setup)
    _KEPT_BUFFER[key] = deep_ep.Buffer(None, comm=rails, explicitly_destroy=True, **arguments)
    rails.start_next_rail()
    return _KEPT_BUFFER[key]


def _starts_rails_in_turn(setup: Setup) -> bool:
    return bool(setup.nic) and setup.ep > RANKS_PER_NODE and not setup.options["low_latency_mode"]


def _import_deep_ep() -> Any:
    try:
        import deep_ep
    except (ImportError, OSError, AssertionError) as error:
        cause = str(error) or f"`{traceback.extract_tb(error.__traceback__)[-1].line}` failed"
        raise UnavailableError(
            f"The installed DeepEP does not load with torch {torch.__version__}: {cause}. {HOW_TO_INSTALL} "
            "From 2.0 on, it also needs nvcc on PATH, or CUDA_HOME."
        ) from error
    return deep_ep


def _describe_install() -> str:
    for name in ("sgl-deep-ep", "deep_ep"):
        for distribution in metadata.distributions(name=name):
            return f"{name} {distribution.version}"
    return f"DeepEP in {locate()[0]}"


def _check_loaded_nvshmem(expected: str) -> str:
    """Returns the version of the NVSHMEM in this process, or raises `UnavailableError` if it is not `expected`."""
    numbers = [ctypes.c_int() for _ in range(3)]
    # A shared library finds the symbols of those that it links to.
    ctypes.CDLL(str(locate()[1])).nvshmemx_vendor_get_version_info(*map(ctypes.byref, numbers))
    if (loaded := ".".join(str(number.value) for number in numbers)) != expected:
        raise UnavailableError(
            f"DeepEP runs with NVSHMEM {loaded} here, and the scenario has {expected}. Set stack.nvshmem = {loaded!r}, "
            f"or install NVSHMEM {expected} and a DeepEP that was built against it."
        )
    return loaded


def _largest_low_latency_grid(setup: Setup) -> int:
    """Returns the number of blocks of combine's kernel, which DeepEP sizes for a whole GPU (`internode_ll.cu`)."""
    num_sms = torch.cuda.get_device_properties(setup.device).multi_processor_count
    by_experts = ceil_div(setup.experts, ceil_div(setup.experts, num_sms))
    return max(by_experts, min(setup.max_tokens, num_sms))


def _rail_ranks(setup: Setup) -> range:
    return range(setup.rank % RANKS_PER_NODE, setup.ep, RANKS_PER_NODE)


def _data_and_scales(received: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    return received if isinstance(received, tuple) else (received, None)


def _as_fp32(scales: torch.Tensor) -> torch.Tensor:
    """Unpacks UE8M0 scales, which are exponents of one byte, four to an integer."""
    if scales.dtype == torch.float32:
        return scales
    return (scales.contiguous().view(torch.uint8).int() << 23).view(torch.float32)
