"""Tests what the adapter asks of DeepEP V1, with a fake `deep_ep` that records its calls and moves no data."""

from types import SimpleNamespace

import pytest

from epsim._util.errors import UnavailableError
from epsim.adapter import Setup, Tokens
from epsim.backends.gpu.build_trial import build_trial
from tests.backends.gpu.fake_machines import gpu_job
from tests.libraries import fake_deep_ep

torch = pytest.importorskip("torch")

from epsim.libraries.deepep_v1 import adapter  # noqa: E402

TOKENS = Tokens(torch.zeros(1, 128), torch.tensor([[0, 5]]), torch.ones(1, 2), ("fp8 data", "fp8 scales"))
SIZES = {"ep": 2, "tokens": 4, "hidden": 2048, "experts": 4, "topk": 2}
ROWS, WEIGHTS = torch.zeros(2, 3, 128), torch.ones(1, 2)


class Calls(list):
    """The names of the calls in order. `arguments` holds each one's latest arguments."""

    def __init__(self):
        self.arguments = {}

    def add(self, name, arguments=()):
        self.append(name)
        self.arguments[name] = dict(arguments)


def fake_module(calls):
    """Its parameters have the names and the order of DeepEP 1.2.1's, whose `Buffer` has no `use_fabric`."""

    def event(async_finish):
        return SimpleNamespace(event="event" if async_finish else None, current_stream_wait=lambda: calls.add("wait"))

    def hook(return_recv_hook):
        return (lambda: calls.add("hook")) if return_recv_hook else None

    class Buffer:
        scales = torch.ones(2, 3, 1)

        def __init__(
            self,
            group,
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode,
            num_qps_per_rank,
            allow_nvlink_for_low_latency_mode,
            allow_mnnvl,
            explicitly_destroy,
            comm=None,
        ):
            calls.add("Buffer", locals())
            for value in ("device", "IPC handle", "unique id") if comm else ():
                comm.allgather(value)
            calls.add("started")

        @staticmethod
        def set_num_sms(num_sms):
            calls.add("set_num_sms", {"num_sms": num_sms})

        get_dispatch_config = staticmethod(lambda ep: f"dispatch's default for {ep}")
        get_combine_config = staticmethod(lambda ep: f"combine's default for {ep}")

        def get_dispatch_layout(self, topk_idx, num_experts):
            calls.add("layout", locals())
            return "per rank", "per node", "per expert", "in rank", event(False)

        def dispatch(self, x, handle=None, *, config, async_finish, **layout):
            calls.add("dispatch", {"x": x, "handle": handle, "config": config} | layout)
            return (ROWS, self.scales), torch.tensor([[-1, 1]]), WEIGHTS, [], "handle", event(async_finish)

        def combine(self, x, handle, topk_weights, *, config, async_finish):
            calls.add("combine", {"x": x, "handle": handle, "topk_weights": topk_weights, "config": config})
            return "combined", None, event(async_finish)

        def low_latency_dispatch(self, x, topk_idx, max_tokens, num_experts, *, async_finish, return_recv_hook, **fp8):
            calls.add("dispatch", locals())
            return (ROWS, self.scales), torch.tensor([2, 0]), "handle", event(async_finish), hook(return_recv_hook)

        def low_latency_combine(self, x, topk_idx, topk_weights, handle, *, async_finish, return_recv_hook):
            calls.add("combine", locals())
            return "combined", event(async_finish), hook(return_recv_hook)

        def destroy(self):
            calls.add("destroy")

    return SimpleNamespace(Buffer=Buffer, Config=lambda *values: values)


@pytest.fixture
def calls():
    return Calls()


@pytest.fixture
def deep_ep(calls, monkeypatch):
    module = fake_module(calls)
    monkeypatch.setattr(adapter, "_import_deep_ep", lambda: module)
    return module


@pytest.fixture
def extension(tmp_path, monkeypatch):
    return fake_deep_ep.install(tmp_path, monkeypatch, init="raise ImportError('undefined symbol: _ZN3c10')")


@pytest.fixture
def open_adapter(calls, extension, monkeypatch):
    """Returns a function that sets up one rank of a scenario on a shared H100, as the harness would."""
    monkeypatch.setattr(adapter, "_check_loaded_nvshmem", lambda expected: expected)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    fake_dist = SimpleNamespace(
        all_gather_object=lambda *_: calls.add("gather"),
        recv=lambda _tensor, peer, _group: calls.add(f"recv {peer}"),
        send=lambda _tensor, peer, _group: calls.add(f"send {peer}"),
    )
    monkeypatch.setattr(adapter, "dist", fake_dist)
    monkeypatch.setattr(adapter, "_KEPT_BUFFER", {})
    nic = SimpleNamespace(attach_nvshmem=lambda path, **keys: calls.add("attach", keys | {"extension": path}))

    def open_adapter(rank=1, **keys):
        keys = {"topology": None, "model": None, "mode": "low_latency"} | SIZES | keys
        trial = build_trial(gpu_job(kernels="installed", **keys))
        trial = trial.model_validate_json(trial.model_dump_json())
        setup = Setup(
            **dict(trial.shape),
            rank=rank,
            device="cuda",
            group="group",
            options=trial.options,
            ranks_per_gpu=trial.ep,
            max_sms=132 // trial.ep,
            p2p_groups=trial.p2p_groups,
            nic=nic if trial.nic else None,
            barrier=lambda: calls.add("barrier"),
        )
        return adapter.DeepEpV1(setup)

    return open_adapter


def round_trip(kernels, calls, tokens=TOKENS):
    calls.clear()
    dispatched = kernels.dispatch(tokens)
    assert kernels.combine("y", dispatched, tokens) == "combined"
    return dispatched


@pytest.mark.usefixtures("deep_ep")
def test_normal_mode_passes_the_scenarios_buffer_layout_and_chunks(open_adapter, calls):
    chunks = {"num_max_nvl_chunked_send_tokens": 5, "num_max_nvl_chunked_recv_tokens": 50}
    chunks |= {"num_max_rdma_chunked_send_tokens": 7, "num_max_rdma_chunked_recv_tokens": 70}
    options = {"num_sms": 12, "num_nvl_bytes": 2**30, "num_worst_tokens": 8, "dispatch": chunks}
    kernels = open_adapter(mode="normal", options=options)
    assert (calls, calls.arguments["set_num_sms"]) == (["set_num_sms", "Buffer", "started"], {"num_sms": 12})
    buffer = {"group": "group", "num_nvl_bytes": 2**30, "low_latency_mode": False, "explicitly_destroy": True}
    assert calls.arguments["Buffer"].items() >= buffer.items()
    dispatched = round_trip(kernels, calls)
    kernels.close()
    assert calls == ["layout", "dispatch", "combine", "destroy"]
    assert calls.arguments["dispatch"] == {
        "x": TOKENS.fp8,
        "handle": None,
        "config": (12, 5, 50, 7, 70),
        "num_tokens_per_rank": "per rank",
        "num_tokens_per_rdma_rank": "per node",
        "num_tokens_per_expert": "per expert",
        "is_token_in_rank": "in rank",
        "topk_idx": TOKENS.topk_idx,
        "topk_weights": TOKENS.topk_weights,
        "num_worst_tokens": 8,
    }
    combine = {"x": "y", "handle": "handle", "topk_weights": WEIGHTS, "config": "combine's default for 2"}
    assert calls.arguments["combine"] == combine
    assert dispatched.topk_idx().tolist() == [[-1, 3]]  # Rank 1's local expert 1 is expert 3.


@pytest.mark.usefixtures("deep_ep")
def test_a_cached_handle_is_reused_only_for_the_same_tokens(open_adapter, calls):
    kernels = open_adapter(mode="normal", cached_handle=True, options={"async_finish": True})
    first, second = round_trip(kernels, calls), round_trip(kernels, calls)
    assert calls == ["dispatch", "wait", "combine", "wait"]
    assert (calls.arguments["dispatch"]["handle"], second.topk_idx) == ("handle", first.topk_idx)
    assert calls.arguments["combine"]["topk_weights"] is None
    round_trip(kernels, calls, Tokens(**vars(TOKENS)))
    assert calls[0] == "layout"


def test_low_latency_mode_sends_bf16_and_unpacks_ue8m0_scales(open_adapter, calls, deep_ep):
    deep_ep.topk_idx_t = torch.int32
    deep_ep.Buffer.scales = torch.tensor([[0x7D_81_80_7F]], dtype=torch.int32)
    kernels = open_adapter(max_tokens=8, dispatch_dtype="fp8", options={"use_ue8m0": True})
    dispatched = round_trip(kernels, calls)
    arguments = calls.arguments["dispatch"]
    assert (arguments["x"], arguments["max_tokens"], arguments["num_experts"]) == (TOKENS.x, 8, 4)
    assert arguments["fp8"] == {"use_fp8": True, "round_scale": True, "use_ue8m0": True}
    assert calls.arguments["combine"]["topk_weights"] is TOKENS.topk_weights
    assert dispatched.scales().tolist() == [[1, 2, 4, 0.25]]
    assert dispatched.topk_idx().squeeze(2).tolist() == [[2, 2, -1], [-1, -1, -1]]
    assert kernels.index_dtype == "int32"


# Each of two ranks has 66 SMs. A grid has a block per expert, or for 256 experts one per two, and one per token.
@pytest.mark.usefixtures("deep_ep")
@pytest.mark.parametrize(
    ("keys", "after_each_call"),
    [
        ({"experts": 66}, []),
        ({"experts": 68}, ["barrier", "hook"]),
        ({"experts": 134}, ["barrier", "hook"]),
        ({"tokens": 66}, []),
        ({"tokens": 68}, ["barrier", "hook"]),
        ({"options": {"return_recv_hook": True}}, ["hook"]),
        ({"options": {"async_finish": True}}, ["wait"]),
        ({"experts": 256, "options": {"async_finish": True}}, ["barrier", "hook"]),
    ],
)
def test_ranks_meet_before_the_hook_only_if_their_grids_do_not_fit(open_adapter, calls, keys, after_each_call):
    kernels = open_adapter(**keys)
    round_trip(kernels, calls)
    assert calls == ["dispatch", *after_each_call, "combine", *after_each_call]
    assert bool(kernels.why_untimed) == ("barrier" in after_each_call)


@pytest.mark.usefixtures("deep_ep")
@pytest.mark.parametrize(("allow_nvlink", "unmapped_pes"), [(True, [2, 3]), (False, [0, 2, 3])])
def test_the_nic_hides_the_peers_that_low_latency_kernels_must_reach_by_rdma(
    open_adapter, calls, extension, allow_nvlink, unmapped_pes
):
    options = {"allow_nvlink_for_low_latency_mode": allow_nvlink, "num_qps_per_rank": 3}
    kernels = open_adapter(topology="h100-ib", ep=4, gpus_per_node=2, options=options, env={"NVSHMEM_QP_DEPTH": "256"})
    assert calls == ["Buffer", "started", "attach"]
    assert calls.arguments["Buffer"]["allow_nvlink_for_low_latency_mode"] is True
    queues = {"extension": extension, "qps_per_peer": 3, "qp_depth": 256}
    assert calls.arguments["attach"] == queues | {"rank_by_pe": range(4), "unmapped_pes": unmapped_pes}
    assert kernels.note.endswith("over NVSHMEM 3.4.5")


@pytest.mark.usefixtures("deep_ep")
@pytest.mark.parametrize(
    ("rank", "before", "after"), [(8, [], ["send 9"]), (3, ["recv 2"], ["send 4"]), (15, ["recv 14"], [])]
)
def test_rails_start_in_turn_and_each_nic_serves_its_own(open_adapter, calls, rank, before, after):
    open_adapter(rank, topology="h100-ib", mode="normal", ep=16, experts=16)
    assert calls == ["set_num_sms", "Buffer", *["gather"] * 3, *before, "started", *after, "attach"]
    attached = calls.arguments["attach"]
    assert (list(attached["rank_by_pe"]), attached["unmapped_pes"]) == ([rank % 8, rank % 8 + 8], [])
    assert calls.arguments["set_num_sms"] == {"num_sms": 8}  # 16 ranks share 132 SMs.


@pytest.mark.usefixtures("deep_ep")
def test_a_buffer_whose_rails_started_in_turn_is_kept_until_other_arguments_are_needed(open_adapter, calls):
    keys = {"topology": "h100-ib", "mode": "normal", "ep": 16, "experts": 16}
    for num_nvl_bytes in (2**30, 2**30, 2**29):
        open_adapter(options={"num_nvl_bytes": num_nvl_bytes}, **keys).close()
    steps = [name for name in calls if name in ("Buffer", "attach", "destroy")]
    assert steps == ["Buffer", "attach", "attach", "destroy", "Buffer", "attach"]


@pytest.mark.usefixtures("deep_ep")
@pytest.mark.parametrize("option", ["use_fabric", "enable_shrink"])
def test_an_option_that_the_build_lacks_is_not_dropped(open_adapter, option):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{option}'"):
        open_adapter(options={option: True})


def test_a_deepep_that_does_not_load_says_what_to_install(open_adapter):
    with pytest.raises(UnavailableError, match=r"does not load with torch .*undefined symbol.*pip install sgl-deep-ep"):
        open_adapter()


@pytest.mark.usefixtures("extension")
def test_the_loaded_nvshmem_must_be_the_scenarios(monkeypatch):
    def get_version(*numbers):
        for number, value in zip(numbers, (3, 8, 0), strict=True):
            number._obj.value = value

    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(nvshmemx_vendor_get_version_info=get_version))
    assert adapter._check_loaded_nvshmem("3.8.0") == "3.8.0"
    with pytest.raises(UnavailableError, match=r"NVSHMEM 3\.8\.0 here, and the scenario has 3\.4\.5\. Set stack\.nvs"):
        adapter._check_loaded_nvshmem("3.4.5")
