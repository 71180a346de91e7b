"""Tests the model sizes that are read from a `config.json`, and that the presets agree with the public configs."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.inputs.readers.model_config import read_model
from epsim.job.workload.model_presets import MODEL_PRESETS, MoeModel

CONFIG = {"hidden_size": 512, "n_routed_experts": 16, "num_experts_per_tok": 2, "num_hidden_layers": 6}


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (
            CONFIG | {"first_k_dense_replace": 2, "n_group": 4, "topk_group": 2},
            {"moe_layers": 4, "groups": 4, "topk_groups": 2},
        ),
        (
            {"text_config": CONFIG | {"interleave_moe_layer_step": 2}, "vision_config": {"hidden_size": 9}},
            {"moe_layers": 3},
        ),
        (CONFIG | {"moe_latent_size": 128, "hybrid_override_pattern": "MEM*EM"}, {"hidden": 128, "moe_layers": 2}),
        ({"d_model": 512, "n_layers": 6, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 2}}, {}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_sizes_are_read_from_each_config_layout(tmp_path, config, changes, encoding):
    (tmp_path / "config.json").write_text(f"SomeConfig {json.dumps(config, indent=2)}", encoding, newline="\r\n")
    expected = replace(MoeModel(hidden=512, experts=16, topk=2, moe_layers=6, num_layers=6), **changes)
    assert read_model(tmp_path).routing_sizes == expected.routing_sizes


@given(st.sampled_from(sorted(CONFIG)), st.none() | st.text() | st.floats() | st.integers() | st.lists(st.integers()))
def test_a_config_with_any_value_is_read_or_rejected(tmp_path_factory, key, value):
    (path := tmp_path_factory.mktemp("model") / "config.json").write_text(json.dumps(CONFIG | {key: value}))
    try:
        model = read_model(path)
    except epsim.InputError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert min(model.hidden, model.experts, model.topk) > 0


def test_public_configs_match_their_expected_sizes_and_the_presets(shared):
    folder = shared / "inputs/model-config"
    for name, entry in json.loads((folder / "expected.json").read_text())["files"].items():
        expected = entry["expected"]
        if not expected["is_moe"]:
            with pytest.raises(epsim.InputError, match="dense model"):
                read_model(folder / name)
            continue
        model = MoeModel(
            hidden=expected.get("moe_latent_size", expected["hidden"]),
            experts=expected["routed_experts"],
            topk=expected["topk"],
            moe_layers=expected["moe_layers"],
            groups=expected["n_group"] or 1,
            topk_groups=expected["topk_group"] or 1,
            num_layers=expected["num_layers"],
            moe_intermediate_size=expected["moe_intermediate_size"],
            shared_experts=expected["shared_experts"],
        )
        assert (read := read_model(folder / name)).routing_sizes == model.routing_sizes
        assert read == MODEL_PRESETS.get(name.removesuffix(".json"), read)


PRICED = CONFIG | {"num_attention_heads": 8, "moe_intermediate_size": 64, "vocab_size": 100}


@pytest.mark.parametrize(
    ("keys", "attention"),
    [
        ({}, {"kv_heads": 8, "head_dim": 64}),
        ({"num_key_value_heads": 2, "head_dim": 128}, {"kv_heads": 2, "head_dim": 128, "window": 0}),
        ({"sliding_window": 99, "use_sliding_window": False}, {"window": 0}),
        ({"sliding_window": 99}, {"window": 99, "window_share": 1}),
        ({"sliding_window": 99, "layer_types": ["sliding_attention", "full_attention"] * 3}, {"window_share": 0.5}),
        ({"attention_chunk_size": 99}, {"window": 99, "window_share": 0.75}),
    ],
)
def test_the_attention_is_read(tmp_path, keys, attention):
    (tmp_path / "config.json").write_text(json.dumps(PRICED | keys))
    assert vars(read_model(tmp_path).architecture.attention).items() >= attention.items()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"vocab_size": None}, "its config lacks vocab_size"),
        ({"kv_lora_rank": 512}, "its config lacks qk_nope_head_dim"),
        ({"first_k_dense_replace": 1}, "intermediate_size"),
        ({"head_dim": "wide"}, "head_dim = 'wide'"),
        ({"mamba_num_heads": 4}, "Mamba layers"),
        ({"layer_types": ["full_attention", "conv"]}, "'conv' layers"),
    ],
)
def test_a_config_whose_compute_cannot_be_priced_is_still_read_and_says_why(tmp_path, keys, reason):
    (tmp_path / "config.json").write_text(json.dumps(PRICED | keys))
    model = read_model(tmp_path)
    assert (model.experts, model.architecture, reason in model.why_no_architecture) == (16, None, True)


def test_only_the_public_configs_with_other_kinds_of_layer_cannot_be_priced(shared):
    paths = (
        path
        for path in (shared / "inputs/model-config").iterdir()
        if path.stem not in ("expected", "llama-3.1-8b-dense")
    )
    unpriced = {path.stem for path in paths if not read_model(path).architecture}
    assert unpriced == {"deepseek-v4-flash", "nemotron-3-super-latent", "qwen3.5-397b-a17b"}
