"""Reading the settings of an installed DeepEP from its files, which are made up here of the telling parts."""

import pytest

import epsim
from epsim.libraries.deepep_v1 import installed
from epsim.libraries.deepep_v1.buffer_sizes import low_latency_message_bytes
from epsim.libraries.deepep_v1.installed_features import installed_settings
from tests.helpers import fatal, job, scenario

SM90 = "cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_size) == cudaSuccess"
NVSHMEM = "nvshmemi_ibgda_device_state_d"
NEW_BUFFER = "def __init__(self, use_fabric: bool = False, enable_shrink: bool = False): ..."


def combine_kernels(hidden_sizes, topk):
    return [f"_ZN7deep_ep12internode_ll7combineILb0ELi{hidden}ELi{topk}ELi4EEEvPv" for hidden in hidden_sizes]


def settings_of(folder, sources, strings):
    for name, text in ({"__init__.py": ""} | sources).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "extension.so").write_text("\0".join(strings))
    return installed_settings(folder, folder / "extension.so")


def features(**values):
    return {f"stack.features.{name}": value for name, value in values.items()}


def test_the_tag_1_2_1_has_none_of_the_later_features(tmp_path):
    settings = settings_of(tmp_path, {"buffer.py": ""}, [SM90, NVSHMEM, *combine_kernels([2048, 7168], 11)])
    assert settings == {"stack.version": "1.2.1"} | features(
        built_with_sm90=True,
        built_with_nvshmem=True,
        low_latency_timeout=False,
        has_use_fabric=False,
        has_hidden_3072=False,
        max_topk=11,
    )


def test_a_later_commit_is_1_2_1_with_its_features(tmp_path):
    settings = settings_of(tmp_path, {"buffer.py": NEW_BUFFER}, [SM90, NVSHMEM, *combine_kernels([3072], 11)])
    assert settings["stack.version"] == "1.2.1"
    asked = scenario(ep=8, mode="low_latency", hidden=3072, tokens=4, options={"enable_shrink": True})
    assert fatal(epsim.run(asked.override(settings))) == []


def test_version_2_is_read_from_the_package_and_the_topk_from_the_kernels(tmp_path):
    sources = {"__init__.py": "__version__ = '2.1.0'\n", "buffers/legacy.py": "enable_shrink: bool = False"}
    settings = settings_of(tmp_path, sources, [SM90, NVSHMEM, *combine_kernels([3072], 16)])
    assert settings.items() >= ({"stack.version": "2.1.0"} | features(max_topk=16, has_use_fabric=True)).items()


def test_an_ampere_build_shows_nothing_about_low_latency_kernels(tmp_path):
    settings = settings_of(tmp_path, {"buffer.py": ""}, ["NVSHMEM is disabled during compilation"])
    assert settings.items() >= features(built_with_sm90=False, built_with_nvshmem=False).items()
    assert not settings.keys() & features(max_topk=None, has_hidden_3072=None).keys()


@pytest.mark.parametrize(("mangled_type", "bits"), [("l", None), ("i", "32")])
def test_32_bit_expert_indices_are_read_from_a_kernels_parameters(tmp_path, mangled_type, bits):
    kernel = f"_ZN7deep_ep6layout19get_dispatch_layoutILi256ELi4ELi8EEEvPK{mangled_type}PiS4_"
    assert settings_of(tmp_path, {"buffer.py": ""}, [kernel]).get("stack.env.TOPK_IDX_BITS") == bits


@pytest.mark.parametrize(
    ("sources", "strings", "message"), [({}, [SM90], "has no V1 Buffer"), ({"buffer.py": ""}, [], "Reinstall it")]
)
def test_a_package_without_v1_or_with_an_empty_extension_is_refused(tmp_path, sources, strings, message):
    with pytest.raises(epsim.UnavailableError, match=message):
        settings_of(tmp_path, sources, strings)


@pytest.mark.parametrize("is_sglangs", [True, False])
def test_sglangs_wheel_is_told_from_2_1_0_by_its_kernels(tmp_path, is_sglangs):
    sources = {"__init__.py": "__version__ = '2.1.0'\n", "buffers/legacy.py": "enable_shrink: bool = False"}
    kernels = ["use_nvfp4", *combine_kernels([3072, 3584], 16)] if is_sglangs else combine_kernels([3072], 11)
    asked = scenario(ep=8, mode="low_latency", tokens=4, hidden=3584, topk=16, dispatch_dtype="nvfp4")
    result = epsim.run(asked.override(settings_of(tmp_path, sources, [SM90, NVSHMEM, *kernels])))
    assert fatal(result) == ([] if is_sglangs else ["unsupported-dtype", "topk-too-large", "unsupported-hidden"])


def test_an_nvfp4_message_has_a_header_half_a_byte_per_value_and_a_scale_per_16():
    wheel = job(ep=8, tokens=4, dispatch_dtype="nvfp4", features={"sglang_wheel": True})
    assert low_latency_message_bytes(wheel, "dispatch") == 16 + 3584 + 448
    assert "no measurement has this library's cast to NVFP4" in epsim.run(wheel.stated).evidence_notes


def test_the_wheel_of_deepep_2_5_is_named_as_having_no_v1(monkeypatch):
    monkeypatch.setattr(installed, "find_spec", lambda name: name == "deep_ep_v25")
    with pytest.raises(epsim.UnavailableError, match="Only sgl-deep-ep-v25 is installed"):
        installed.locate()
