"""Other people's files, each against its model-labelled reading. They are beside the checkout, not in it."""

import json
import re

import pytest

import epsim
from epsim._util.files import read_pasted
from epsim.inputs.cluster_graph import describe
from epsim.inputs.readers.cluster_listings import read_listings
from epsim.inputs.readers.expert_load import read_expert_load
from epsim.report.inspect_file import inspection
from epsim.studies.diagnose import diagnose
from tests.helpers import run, scenario
from tests.inputs.readers.samples import WRAPPINGS

NO_GPUS, DENSE = "aws-p5-no-gpus.xml", "llama-3.1-8b-dense.json"
LARGE_BYTES = 10_000


def labelled(shared, *folders):
    for folder in (shared / "inputs" / name for name in folders):
        for name, entry in json.loads((folder / "expected.json").read_text())["files"].items():
            yield folder / name, entry["expected"]


def within(facts, right):
    """The keys that both have. There must be some."""
    keys = facts.keys() & right.keys()
    assert keys
    return json.loads(json.dumps({key: facts[key] for key in keys})), {key: right[key] for key in keys}


def test_matrices(shared):
    for path, right in labelled(shared, "topo-matrix"):
        host, facts = read_listings(read_pasted(path)).host, inspection([path])
        numa = {gpu.numa for gpu in host.gpus} - {None}
        facts |= {"nvlink_links": host.nvlinks, "cpu_affinity": [gpu.cpus for gpu in host.gpus]}
        facts["numa_nodes_with_gpus"] = len(numa) or None
        assert {key: facts[key] for key in right} == right, path.name


def test_nccl_topologies(shared):
    for path, right in labelled(shared, "nccl-xml"):
        if path.name == NO_GPUS:
            with pytest.raises(epsim.InputError, match="lists no GPUs"):
                inspection([path])
            continue
        host = read_listings(read_pasted(path)).host
        assert (len(host.nics), host.nvlinks, host.sm_version) == tuple(
            right[key] for key in ("nic_pci_functions", "nvlink_links_per_gpu", "sm")
        )
        assert {
            gpu.label: (gpu.numa, [host.nics[nic].label for nic in gpu.nearest_nics], min(gpu.nics).level)
            for gpu in host.gpus
        } == {
            gpu["busid"]: (gpu["numa"], gpu["nearest_nic_busids"], gpu["nearest_nic_via"]) for gpu in right["per_gpu"]
        }
        ports = [(port.device, 1000 * port.gbit) for nic in host.nics for port in nic.ports if port.device]
        nets = zip(right["net_names"], right["net_speed_mbps"], strict=True)
        assert ports == [net for net in nets if not net[0].startswith(("br-", "veth"))]


def test_adapters_and_fabrics(shared):
    names = {"device": "name", "gbit": "rate_gbps", "part_id": "vendor_part_id"}
    for path, right in labelled(shared, "fabric"):
        facts = inspection([path])
        if "ports" not in right:
            read, wanted = within(facts | {"link_gbps": facts.get("link_gbit")}, right)
            assert read == wanted
            assert right.keys() - facts.keys() <= {
                "link_gbps",
                "link_type",
                "peers_without_record",
                "ca_records_by_description",
            }
            continue
        for port, wanted in zip(facts["ports"], right["ports"], strict=True):
            assert {names.get(key, key): value for key, value in port.items()}.items() >= wanted.items()
        cards = len({port["card"] for port in facts["ports"]})
        assert (facts["nics"], facts["active_ports"], cards) == (
            right["devices"],
            right["active"],
            right.get("cards", cards),
        )


def test_every_topology_goes_on_to_a_prediction(shared):
    for path, _ in labelled(shared, "topo-matrix", "nccl-xml", "fabric"):
        if path.name != NO_GPUS:
            layout = describe(scenario(topology=path).cluster)
            nodes = 2 if layout.nics_per_node and layout.gpudirect_rdma else 1
            result = run(topology=path, library="nccl", ep=nodes * layout.gpus_per_node, tokens=16)
            assert result.phases["dispatch"].time_us > 0, path.name


def test_models(shared):
    for path, right in labelled(shared, "model-config"):
        if right["is_moe"]:
            read, wanted = within(inspection([path]), right | {"experts": right["routed_experts"]})
            assert read == wanted, path.name


def test_expert_loads(shared):
    for path, right in labelled(shared, "expert-load"):
        facts = inspection([path])
        if "counts_all" in right:
            assert read_expert_load(path).counts[0].tolist() == right["counts_without_leading_identical"]
            facts |= {
                "leading_identical_records": facts["warm_up_tokens"],
                "tokens": facts["tokens"] + facts["warm_up_tokens"],
            }
        elif first := right.get("first_nonzero_layer"):
            counts = read_expert_load(path).counts[first["layer"]]
            assert (counts.argmax(), counts.max()) == (first["hottest_expert"], first["count"])
            assert facts.pop("max_over_mean") == pytest.approx(right["max_over_mean"], abs=1e-4)
        read, wanted = within(facts, right)
        assert read == wanted


def test_benchmark_logs(shared):
    for path, right in labelled(shared, "bench-log"):
        facts = inspection([path])
        results, wanted = {result["name"]: result for result in facts["results"]}, {}
        assert (facts["test"], facts["ranks"]) == (right["test"], right.get("ranks_reported", []))
        assert facts["layout_us"] == (pytest.approx(1000 * right["layout_ms"]) if "layout_ms" in right else None)
        config = {
            key.removeprefix("num_").removeprefix("max_"): value for key, value in right.get("config", {}).items()
        }
        assert (
            facts["settings"].items() >= {key: value for key, value in config.items() if key != "fp8_dispatch"}.items()
        )
        for name, figures in (right.get("best", {}) | right.get("phases", {})).items():
            name = name.replace("_fp8", " (fp8)").replace("_bf16", " (bf16)") + " (fp8)" * name.endswith("dispatch")
            for key, value in figures.items():
                key = (
                    "time_us" if (right["test"], key) == ("intranode", "kernel_us") else key.replace("GBps", "gbytes_s")
                )
                wanted |= {(name, key): value} if key != "sms" else {}
        for key, value in right.items():
            name, _, rest = key.replace("dispatch_plus_combine", "dispatch + combine").partition("_")
            if key.endswith("_us"):
                whole = "time_us" if "+" in name else "kernel_us"
                wanted[name, whole if rest == "us" else rest.replace("plus", "and")] = value
        for (name, key), value in wanted.items():
            spread = value if value is None or isinstance(value, dict) else dict.fromkeys(("min", "mean", "max"), value)
            assert results.get(name, {}).get(key) == (spread and pytest.approx(spread, abs=0.001)), (path.name, key)


def test_failure_logs_rest_on_their_key_line(shared):
    for path, right in labelled(shared, "failure-log"):
        diagnosis = diagnose([path])
        assert any(right["key_line"] in cause.signature for cause in diagnosis.causes[:2]), path.name
        assert "unknown-error" not in [cause.id for cause in diagnosis.causes], path.name
        assert set(diagnosis.complaining_ranks) <= set(right.get("ranks_named", diagnosis.complaining_ranks))


def test_every_file_reads_the_same_when_wrapped(shared, tmp_path):
    folders = [folder.name for folder in (shared / "inputs").iterdir() if folder.is_dir()]
    for path, _ in labelled(shared, *folders):
        if path.name not in (NO_GPUS, DENSE):
            plain = _without_line_numbers(inspection([path]))
            for way, wrap in (WRAPPINGS if path.stat().st_size < LARGE_BYTES else {"all": _wrapped_every_way}).items():
                (copy := tmp_path / path.name).write_bytes(wrap(path.read_text()))
                assert _without_line_numbers(inspection([copy])) == plain, (path.name, way)


def _wrapped_every_way(text):
    for way in "fence", "prompt", "colour":
        text = WRAPPINGS[way](text).decode()
    return WRAPPINGS["utf-16"](text)


def _without_line_numbers(facts):
    return re.sub(r"\.log:\d+", "", json.dumps(facts))
