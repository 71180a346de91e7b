"""Compares what epsim reads from public files with model-labelled values. The files are beside the checkout."""

import json
import re

import pytest

import epsim
from epsim._util.pasted_output import read_pasted_output
from epsim.inputs.load_topology import read_cluster_description
from epsim.inputs.readers.cluster_listings import read_listings
from epsim.inputs.readers.expert_load_and_placement import read_expert_load
from epsim.studies.diagnose import diagnose
from epsim.studies.inspect_files import inspect_files
from tests.helpers import run, scenario
from tests.inputs.readers.samples import WRAPPINGS

XML_WITHOUT_GPUS, DENSE_MODEL = "aws-p5-no-gpus.xml", "llama-3.1-8b-dense.json"
LARGE_FILE_BYTES = 10_000


def labelled_files(shared, *folders):
    """Yields (path, expected values) for each file in the folders."""
    for folder in (shared / "inputs" / name for name in folders):
        for name, entry in json.loads((folder / "expected.json").read_text())["files"].items():
            yield folder / name, entry["expected"]


def restrict_to_common_keys(facts, expected):
    """Returns both dictionaries with only the keys that they share. They must share at least one."""
    keys = facts.keys() & expected.keys()
    assert keys
    return json.loads(json.dumps({key: facts[key] for key in keys})), {key: expected[key] for key in keys}


def test_nvidia_smi_matrices_match_their_labels(shared):
    for path, expected in labelled_files(shared, "topo-matrix"):
        host, facts = read_listings(read_pasted_output(path)).host, inspect_files([path])
        numa = {gpu.numa for gpu in host.gpus} - {None}
        facts |= {"nvlink_links": host.nvlinks, "cpu_affinity": [gpu.cpus for gpu in host.gpus]}
        facts["numa_nodes_with_gpus"] = len(numa) or None
        assert {key: facts[key] for key in expected} == expected, path.name


def test_nccl_topologies_match_their_labels(shared):
    for path, expected in labelled_files(shared, "nccl-xml"):
        if path.name == XML_WITHOUT_GPUS:
            with pytest.raises(epsim.InputError, match="lists no GPUs"):
                inspect_files([path])
            continue
        host = read_listings(read_pasted_output(path)).host
        assert (len(host.nics), host.nvlinks, host.sm_version) == tuple(
            expected[key] for key in ("nic_pci_functions", "nvlink_links_per_gpu", "sm")
        )
        assert {
            gpu.label: (gpu.numa, [host.nics[nic].label for nic in gpu.nearest_nics], min(gpu.nics).level)
            for gpu in host.gpus
        } == {
            gpu["busid"]: (gpu["numa"], gpu["nearest_nic_busids"], gpu["nearest_nic_via"])
            for gpu in expected["per_gpu"]
        }
        ports = [(port.device, 1000 * port.gbit) for nic in host.nics for port in nic.ports if port.device]
        nets = zip(expected["net_names"], expected["net_speed_mbps"], strict=True)
        assert ports == [net for net in nets if not net[0].startswith(("br-", "veth"))]


def test_port_and_fabric_listings_match_their_labels(shared):
    names = {"device": "name", "gbit": "rate_gbps", "part_id": "vendor_part_id"}
    for path, expected in labelled_files(shared, "fabric"):
        facts = inspect_files([path])
        if "ports" not in expected:
            actual, labels = restrict_to_common_keys(facts | {"link_gbps": facts.get("link_gbit")}, expected)
            assert actual == labels
            assert expected.keys() - facts.keys() <= {
                "link_gbps",
                "link_type",
                "peers_without_record",
                "ca_records_by_description",
            }
            continue
        for port, labels in zip(facts["ports"], expected["ports"], strict=True):
            assert {names.get(key, key): value for key, value in port.items()}.items() >= labels.items()
        cards = len({port["card"] for port in facts["ports"]})
        assert (facts["nics"], facts["active_ports"], cards) == (
            expected["devices"],
            expected["active"],
            expected.get("cards", cards),
        )


def test_every_topology_gives_a_prediction(shared):
    for path, _ in labelled_files(shared, "topo-matrix", "nccl-xml", "fabric"):
        if path.name != XML_WITHOUT_GPUS:
            layout = read_cluster_description(scenario(topology=path).cluster)
            nodes = 2 if layout.nics_per_node and layout.gpudirect_rdma else 1
            result = run(topology=path, library="nccl", ep=nodes * layout.gpus_per_node, tokens=16)
            assert result.phases["dispatch"].time_us > 0, path.name


def test_model_configs_match_their_labels(shared):
    for path, expected in labelled_files(shared, "model-config"):
        if expected["is_moe"]:
            actual, labels = restrict_to_common_keys(
                inspect_files([path]), expected | {"experts": expected["routed_experts"]}
            )
            assert actual == labels, path.name


def test_expert_loads_match_their_labels(shared):
    for path, expected in labelled_files(shared, "expert-load"):
        facts = inspect_files([path])
        if "counts_all" in expected:
            assert read_expert_load(path).counts[0].tolist() == expected["counts_without_leading_identical"]
            facts |= {
                "leading_identical_records": facts["warm_up_tokens"],
                "tokens": facts["tokens"] + facts["warm_up_tokens"],
            }
        elif first := expected.get("first_nonzero_layer"):
            counts = read_expert_load(path).counts[first["layer"]]
            assert (counts.argmax(), counts.max()) == (first["hottest_expert"], first["count"])
            assert facts.pop("max_over_mean") == pytest.approx(expected["max_over_mean"], abs=1e-4)
        actual, labels = restrict_to_common_keys(facts, expected)
        assert actual == labels


def test_benchmark_logs_match_their_labels(shared):
    for path, expected in labelled_files(shared, "bench-log"):
        facts = inspect_files([path])
        results, labels = {result["name"]: result for result in facts["results"]}, {}
        assert (facts["test"], facts["ranks"]) == (expected["test"], expected.get("ranks_reported", []))
        assert facts["layout_us"] == (pytest.approx(1000 * expected["layout_ms"]) if "layout_ms" in expected else None)
        config = {
            key.removeprefix("num_").removeprefix("max_"): value for key, value in expected.get("config", {}).items()
        }
        assert (
            facts["settings"].items() >= {key: value for key, value in config.items() if key != "fp8_dispatch"}.items()
        )
        for name, figures in (expected.get("best", {}) | expected.get("phases", {})).items():
            name = name.replace("_fp8", " (fp8)").replace("_bf16", " (bf16)")
            if name.endswith("dispatch"):
                name += " (fp8)"
            for key, value in figures.items():
                key = (
                    "time_us"
                    if (expected["test"], key) == ("intranode", "kernel_us")
                    else key.replace("GBps", "gbytes_s")
                )
                labels |= {(name, key): value} if key != "sms" else {}
        for key, value in expected.items():
            name, _, rest = key.replace("dispatch_plus_combine", "dispatch + combine").partition("_")
            if key.endswith("_us"):
                total_key = "time_us" if "+" in name else "kernel_us"
                labels[name, total_key if rest == "us" else rest.replace("plus", "and")] = value
        for (name, key), value in labels.items():
            stats = value if value is None or isinstance(value, dict) else dict.fromkeys(("min", "mean", "max"), value)
            assert results.get(name, {}).get(key) == (stats and pytest.approx(stats, abs=0.001)), (path.name, key)


def test_each_failure_diagnosis_cites_the_labelled_key_line(shared):
    for path, expected in labelled_files(shared, "failure-log"):
        diagnosis = diagnose([path])
        assert any(expected["key_line"] in cause.signature for cause in diagnosis.causes[:2]), path.name
        assert "unknown-error" not in [cause.id for cause in diagnosis.causes], path.name
        assert set(diagnosis.complaining_ranks) <= set(expected.get("ranks_named", diagnosis.complaining_ranks))


def test_every_file_reads_the_same_when_wrapped(shared, tmp_path):
    folders = [folder.name for folder in (shared / "inputs").iterdir() if folder.is_dir()]
    for path, _ in labelled_files(shared, *folders):
        if path.name not in (XML_WITHOUT_GPUS, DENSE_MODEL):
            plain = _without_line_numbers(inspect_files([path]))
            for style, wrap in (
                WRAPPINGS if path.stat().st_size < LARGE_FILE_BYTES else {"all": _wrap_in_every_style}
            ).items():
                (copy := tmp_path / path.name).write_bytes(wrap(path.read_text()))
                assert _without_line_numbers(inspect_files([copy])) == plain, (path.name, style)


def _wrap_in_every_style(text):
    for style in "fence", "prompt", "colour":
        text = WRAPPINGS[style](text).decode()
    return WRAPPINGS["utf-16"](text)


def _without_line_numbers(facts):
    return re.sub(r"\.log:\d+", "", json.dumps(facts))
