import json

import pytest

import epsim

CONFIG = {"hidden_size": 512, "num_hidden_layers": 8, "num_experts": 16, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("config", "read"),
    [
        ({"hidden_size": 64, "language_config": CONFIG}, {"hidden": 512, "experts": 16, "moe_layers": 8}),
        ({"thinker_config": {"text_config": CONFIG}}, {"hidden": 512, "experts": 16}),
        (CONFIG | {"expert_layer_period": 3, "expert_layer_offset": 2}, {"moe_layers": 2}),
        (CONFIG | {"num_dense_layers": 2}, {"moe_layers": 6}),
        (CONFIG | {"moe_latent_size": 128}, {"hidden": 512, "moe_latent_size": 128}),
    ],
)
def test_a_layout_is_shown_by_its_sizes(inspect, config, read):
    assert inspect(json.dumps(config)).items() >= read.items()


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
        ({"num_experts": None}, "it states a top-k, but no number of experts"),
    ],
)
def test_a_contradictory_config_is_refused_with_its_line(inspect, changes, message):
    with pytest.raises(epsim.InputError, match=message):
        inspect(json.dumps(CONFIG | changes, indent=1))
