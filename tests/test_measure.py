"""Which scenarios a machine may stand in for. The kernels are replaced by a record of what they were given."""

from types import SimpleNamespace

import pytest

import epsim
from tests.helpers import job, scenario

ONE_H100 = SimpleNamespace(
    gpu_name="NVIDIA H100 80GB HBM3",
    num_gpus=1,
    capability=(9, 0),
    num_sms=132,
    memory_bytes=80 * 2**30,
    nvlink=False,
    num_nics=0,
    nvshmem="3.4.5",
)


@pytest.fixture
def launched(monkeypatch):
    jobs = []
    monkeypatch.setattr("epsim.gpu.detect", lambda: ONE_H100)
    monkeypatch.setattr(
        "epsim.gpu.run", lambda job, _: jobs.append(job) or epsim.Result(outcome="ok", evidence="measured")
    )
    return jobs


@pytest.mark.parametrize("topology", [None, "h100-no-nic"])
def test_the_prediction_is_of_the_real_machine_with_the_same_routes(launched, topology):
    result = epsim.run(scenario(topology=topology, ep=8), "gpu")
    assert result.agrees
    assert result.predicted.phases["combine"].bottleneck == "node0/gpu0 HBM"
    assert launched[0].topology.num_sms == 16
    assert (launched[0].routing.topk_idx == job(ep=8).routing.topk_idx).all()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"ep": 16}, "2 nodes"),
        ({"gpu": "b200"}, "NVIDIA B200"),
        ({"topology": "h100-ib"}, "RDMA NICs"),
        ({"torch": "2.15.0"}, "NVSHMEM 3.7.2"),
        ({"mode": "engram"}, "kernels only for"),
        ({"hidden": 1024}, "unsupported-hidden"),
    ],
)
def test_what_the_machine_cannot_represent_is_refused(launched, keys, reason):
    with pytest.raises(epsim.UnavailableError, match=reason):
        epsim.run(scenario(**{"topology": "h100-no-nic", "ep": 2} | keys), "gpu")
    assert not launched
