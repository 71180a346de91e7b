"""The bytes that cross NICs, against the routing and the message sizes of `internode.cu` and `internode_ll.cu`."""

import numpy as np
import pytest

from epsim.backends.sim.nic_traffic import nic_bytes
from epsim.backends.sim.predict import predict
from epsim.engine.world import World
from tests.helpers import job


def simulated_nic_bytes(resolved):
    world = World(resolved)
    assert predict(resolved, world).outcome == "ok"
    return nic_bytes(world)


@pytest.mark.parametrize(
    ("dtype", "cached_handle", "message_bytes"),
    # The values, 224 bytes of FP8 scales, 8 of `SourceMeta` and 64 of top-k, rounded up to a multiple of 16.
    [("bf16", False, 14416), ("bf16", True, 14352), ("fp8", False, 7472), ("fp8", True, 7408)],
)
def test_normal_mode_sends_a_token_once_to_its_rail_on_the_other_node(dtype, cached_handle, message_bytes):
    resolved = job(ep=16, mode="normal", tokens=64, topk=8, dispatch_dtype=dtype, cached_handle=cached_handle)
    tokens = np.zeros((16, 16), int)
    for rank, experts in enumerate(resolved.routing.topk_idx):
        tokens[rank, rank ^ 8] = (experts // 128 != rank // 8).any(axis=1).sum()
    carried = simulated_nic_bytes(resolved)
    # Each of the 10 channels also sends 18 offsets. The counts are those of 8 ranks, 128 experts and the node.
    control_bytes = 4 * (10 * 18 + (0 if cached_handle else 8 + 128 + 1))
    assert (carried["dispatch"] == tokens * message_bytes + (tokens > 0) * control_bytes).all()
    assert (carried["combine"] == tokens.T * 14352).all()


@pytest.mark.parametrize(("dtype", "message_bytes"), [("bf16", 14352), ("fp8", 7408)])
def test_low_latency_mode_sends_one_message_per_selection_on_another_node(dtype, message_bytes):
    resolved = job(ep=4, gpus_per_node=2, nics_per_node=2, mode="low_latency", tokens=16, dispatch_dtype=dtype)
    selections = np.array([np.bincount(experts.ravel() // 64, minlength=4) for experts in resolved.routing.topk_idx])
    selections[:2, :2] = selections[2:, 2:] = 0
    carried = simulated_nic_bytes(resolved)
    assert (carried["dispatch"] == selections * message_bytes).all()
    assert (carried["combine"] == selections.T * 14336).all()
