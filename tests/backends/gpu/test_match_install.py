"""Tests that a scenario is made to describe the installed library, or is refused, with made-up installs."""

import pytest

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.match_install import with_installed_settings
from epsim.libraries.deepep_v1 import installed
from tests.backends.gpu.fake_machines import ONE_H100, gpu_job
from tests.helpers import scenario
from tests.libraries import fake_deep_ep


@pytest.fixture
def extension(tmp_path, monkeypatch):
    return fake_deep_ep.install(tmp_path, monkeypatch)


@pytest.fixture
def refusal(epsim, monkeypatch):
    """Returns a function that runs the installed library through the command, and returns why it exits 3."""
    monkeypatch.setattr("epsim.backends.gpu.detect", lambda: ONE_H100)

    def run(*arguments):
        status, _, error = epsim("run", "--backend=gpu", "--kernels=installed", "--model=deepseek-v3", *arguments)
        assert status == 3
        return " ".join(error.split())

    return run


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize("stated", [{}, {"version": "1.2.1"}, {"features": {"max_topk": 11, "has_use_fabric": False}}])
def test_the_prediction_is_for_the_install(stated):
    job = gpu_job(kernels="installed", topology=None, **stated).job
    assert (str(job.stack.version), job.features.max_topk, job.features.has_hidden_3072) == ("1.2.1", 11, False)


@pytest.mark.usefixtures("extension")
def test_a_feature_that_the_software_nic_acts_out_may_differ():
    matched, unverified = with_installed_settings(scenario(features={"atomic_signals": False}))
    assert (matched.stack.features["atomic_signals"], unverified) == (False, ())


@pytest.mark.usefixtures("extension")
def test_a_feature_that_the_files_do_not_show_is_believed_unless_the_scenario_has_expectations():
    patched = {"features": {"follows_qp_table_layout": True}}
    assert with_installed_settings(scenario(**patched))[1] == ("stack.features.follows_qp_table_layout",)
    with pytest.raises(UnavailableError, match="cannot tell whether the installed deepep-v1 matches"):
        with_installed_settings(scenario(**patched, expect={"outcome": "ok"}))


def test_a_missing_install_exits_3_and_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setattr(installed, "find_spec", lambda _: None)
    assert "DeepEP is not installed. Run `pip install sgl-deep-ep`" in refusal()


def test_an_install_that_was_not_compiled_exits_3(refusal, extension, monkeypatch):
    find_spec = installed.find_spec
    monkeypatch.setattr(installed, "find_spec", lambda name: None if name == "deep_ep_cpp" else find_spec(name))
    assert "has no compiled module. Run `pip install sgl-deep-ep`" in refusal()


@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("stack.version=2.1.0", "stack.version = '2.1.0', and the installed deepep-v1 has '1.2.1'. Install the one"),
        ("stack.features.max_topk=9", "stack.features.max_topk = 9, and the installed deepep-v1 has 11"),
        ("stack.features.built_with_sm90=false", "built_with_sm90 = False, and the installed deepep-v1 has True"),
        ("stack.options.use_logfmt=true", "the adapter does not pass use_logfmt"),
        ("stack.library=deepep-v2", "and not of deepep-v2. Write one, and pass it as --kernels package.module:Name"),
    ],
)
def test_a_scenario_that_is_not_the_install_exits_3(refusal, setting, words):
    assert words in refusal("--set", setting)


@pytest.mark.usefixtures("extension")
def test_an_install_that_would_change_the_scenarios_outcome_is_refused():
    with pytest.raises(UnavailableError, match=r"success as it is written, and in unsupported-hidden \(abort\) with"):
        gpu_job(kernels="installed", mode="low_latency", ep=2, hidden=3072, tokens=4, expect={"outcome": "ok"})


def test_the_nccl_version_is_that_of_the_installed_wheel(tmp_path, monkeypatch):
    (tmp_path / "nvidia_nccl_cu13-2.30.4.dist-info").mkdir()
    (tmp_path / "nvidia_nccl_cu13-2.30.4.dist-info/METADATA").write_text("Name: nvidia-nccl-cu13\nVersion: 2.30.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert with_installed_settings(scenario(library="nccl"))[0].stack.nccl == "2.30.4"
    with pytest.raises(UnavailableError, match=r"stack\.nccl = '2\.32\.3', and the installed nccl has '2\.30\.4'"):
        with_installed_settings(scenario(library="nccl", nccl="2.32.3"))
