"""Tests the reader of Hugging Face `config.json` files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim

CONFIG = {"hidden_size": 512, "num_hidden_layers": 8, "num_experts": 16, "num_experts_per_tok": 2}


@given(
    st.sampled_from(["n_routed_experts", "num_experts", "num_local_experts"]),
    st.integers(2, 512),
    st.integers(0, 7),
    st.booleans(),
    st.data(),
)
def test_a_config_is_read_when_complete_and_refused_when_truncated(inspect, key, experts, dense, is_nested, data):
    config = CONFIG | {"num_experts": None, key: experts, "first_k_dense_replace": dense}
    config = dict(data.draw(st.permutations(list(config.items()))))
    text = json.dumps({"vision_config": {"hidden_size": 64}, "text_config": config} if is_nested else config, indent=1)
    assert inspect(text).items() >= {"hidden": 512, "experts": experts, "topk": 2, "moe_layers": 8 - dense}.items()
    with pytest.raises(epsim.InputError):
        inspect(text[: data.draw(st.integers(0, len(text) - 1))])


def test_the_error_names_a_trailing_comma(inspect):
    with pytest.raises(epsim.InputError, match=r"line 1: not valid JSON: .*comma"):
        inspect(json.dumps(CONFIG)[:-1] + ",}")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"hidden_size": 64, "language_config": CONFIG}, {"hidden": 512, "experts": 16, "moe_layers": 8}),
        ({"thinker_config": {"text_config": CONFIG}}, {"hidden": 512, "experts": 16}),
        (CONFIG | {"expert_layer_period": 3, "expert_layer_offset": 2}, {"moe_layers": 2}),
        (CONFIG | {"num_dense_layers": 2}, {"moe_layers": 6}),
        (CONFIG | {"moe_latent_size": 128}, {"hidden": 512, "moe_latent_size": 128}),
    ],
)
def test_sizes_are_read_from_each_config_layout(inspect, config, expected):
    assert inspect(json.dumps(config)).items() >= expected.items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 17}, "line 5: num_experts_per_tok = 17: a token has only 16"),
        ({"n_group": 16, "topk_group": 1}, "line 5: num_experts_per_tok = 2: a token has only 1 "),
        ({"n_group": 3}, "line 6: n_group = 3: it must divide the 16"),
        ({"n_group": 4, "topk_group": 5}, "line 7: topk_group = 5: there are only 4"),
        ({"num_local_experts": 8}, "line 6: num_local_experts = 8: num_experts is 16"),
        ({"num_experts": 16385}, "line 4: num_experts = 16385: the limit"),
        ({"first_k_dense_replace": 8}, "line 3: num_hidden_layers = 8: .* dense"),
        ({"num_experts": None}, "the config states a top-k, but no number of experts"),
    ],
)
def test_a_contradictory_config_is_refused_with_its_line(inspect, changes, message):
    with pytest.raises(epsim.InputError, match=message):
        inspect(json.dumps(CONFIG | changes, indent=1))
