"""Tests the readers of expert counts, routes and placements, in JSON and in `torch.save` files."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.inputs.readers.expert_load_and_placement import read_expert_load, read_expert_placement
from tests.inputs.readers.samples import WRAPPINGS

COUNTS = json.dumps({"logical_count": [[0, 0, 0], [6, 2, 1]]}, indent=1)
ROUTES = '{"num_experts": 8, "top_k": 2}\n{"topk_ids": [0, 1]}\n{"topk_ids": [4, 1]}\n'


def ascend_expert_map(*devices):
    """Returns a vLLM Ascend expert map of one layer. It lists the devices in reverse, so the reader must sort them."""
    listed = [{"device_id": number, "device_expert": experts} for number, experts in enumerate(devices)]
    return json.dumps({"moe_layer_count": 1, "layer_list": [{"layer_id": 0, "device_list": listed[::-1]}]})


@given(st.lists(st.lists(st.integers(1, 10**9), min_size=4, max_size=4), min_size=1, max_size=4), st.integers(0, 3))
def test_any_counts_read_back(saved, rows, steps):
    load = read_expert_load(saved(json.dumps({"logical_count": [rows] * steps} if steps else rows)))
    assert [counts.tolist() for counts in load.counts.values()] == (np.array(rows) * max(steps, 1)).tolist()


@given(st.lists(st.lists(st.integers(2, 7), min_size=2, max_size=2, unique=True), min_size=1), st.sampled_from([0, 64]))
def test_any_routes_read_back_without_their_warm_up(saved, routes, warm_up):
    text = "".join(json.dumps({"layer": 5, "topk_ids": route}) + "\n" for route in [[0, 1]] * warm_up + routes)
    load = read_expert_load(saved(text))
    assert (load.routes[5].tolist(), load.warm_up_tokens) == (routes, warm_up)


@given(st.permutations([0, 1, 2, 3, 3, 0]))
def test_any_placement_reads_back(saved, slots):
    placement = read_expert_placement(saved(ascend_expert_map(slots[:3], slots[3:])))
    assert (placement.slots, placement.devices, placement.experts) == ({0: tuple(slots)}, 2, 4)


_ANY_JSON = st.recursive(
    st.none() | st.integers(-1, 9) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["device_list", "device_expert", "layer_id", "device_id"]), inner)
    ),
)


@given(st.sampled_from(["logical_count", "physical_to_logical_map", "layer_list", "topk_ids"]), _ANY_JSON)
def test_any_json_is_read_or_refused(inspect, key, value):
    try:
        assert inspect(json.dumps({key: value}))["experts"] > 0
    except epsim.InputError as error:
        assert "pasted" in str(error)  # noqa: PT017


@pytest.mark.parametrize("text", [COUNTS, "[[3, 1], [2, 2]]", ROUTES, ascend_expert_map([0, 1], [2, 0])])
def test_a_paste_reads_the_same_however_it_is_wrapped(inspect, text):
    assert {way: inspect(wrap(text)) for way, wrap in WRAPPINGS.items()} == dict.fromkeys(WRAPPINGS, inspect(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COUNTS[:-12], "line 10: not valid JSON: it is cut short"),
        (ROUTES[:-6], "line 3: not valid JSON: it is cut short"),
        (ROUTES + '{"top', "line 4: not valid JSON: it is cut short"),
        (ROUTES + '{"topk_ids": [8, 1]}', "line 4: topk_ids should list expert numbers below 8"),
        (ROUTES + '{"topk_ids": [1, 1]}', "line 4: .* 2 different experts"),
        ("[[1, 2], [3]]", "rows of unequal length"),
        ("[[1, -2]]", "none of them negative"),
        ("[[0, 0]]", "nothing was recorded"),
        (ascend_expert_map([0, 1], [3, 0]), "has no slot for expert 2"),
        (ascend_expert_map([0, 1], [2, 0]), "holds no counts"),
    ],
    ids=range(10),
)
def test_a_file_that_is_not_a_valid_load_is_refused(saved, text, message):
    with pytest.raises(epsim.InputError, match=message):
        read_expert_load(saved(text))


def test_numbers_may_have_a_decimal_point_or_quotes(saved):
    assert read_expert_load(saved('{"topk_ids": [2.0, 0.0]}')).routes[0].tolist() == [[2, 0]]
    assert read_expert_load(saved('{"logical_count": [["3", "1.5"]]}')).counts[0].tolist() == [3, 1.5]


def torch_file(pickled, data=b""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("saved/data.pkl", pickled)
        archive.writestr("saved/data/0", data)
    return buffer.getvalue()


def tensor_pickle(offset=0):
    """Returns what `torch.save` writes for a dictionary with one 2 x 1 x 3 tensor, in pickle's text protocol."""
    storage = "(Vstorage\nctorch\nIntStorage\nV0\nVcpu\nI6\ntQ"
    arguments = f"({storage}I{offset}\n(I2\nI1\nI3\nt(I3\nI3\nI1\ntI00\nccollections\nOrderedDict\n)Rt"
    return f"(Vlogical_count\nctorch._utils\n_rebuild_tensor_v2\n{arguments}Rd.".encode()


def test_a_torch_file_is_read_without_torch(saved):
    data = np.arange(6, dtype="<i4").tobytes()
    assert read_expert_load(saved(torch_file(tensor_pickle(), data))).counts[0].tolist() == [3, 5, 7]
    with pytest.raises(epsim.InputError, match="damaged"):
        read_expert_load(saved(torch_file(tensor_pickle(offset=1), data)))


def test_a_pickle_cannot_call_anything(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    for content in (torch_file(pickle.dumps(Payload())), pickle.dumps(Payload())):
        with pytest.raises(epsim.InputError, match=r"only plain tensors|binary"):
            read_expert_load(saved(content))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"}r\x00\x00\x00\x01.", "its memo is larger than the pickle"),
        (pickle.dumps({"logical_count": [[[1] * 99] * 99] * 99}), "no dictionary of tensors"),
    ],
    ids=["memo", "shared rows"],
)
def test_a_small_pickle_cannot_take_much_memory(saved, pickled, message):
    with pytest.raises(epsim.InputError, match=message):
        read_expert_load(saved(torch_file(pickled)))


@pytest.mark.parametrize("cell", ["NaN", "null", "-1", '"n/a"'])
def test_a_bad_count_is_reported_with_its_index(inspect, cell):
    with pytest.raises(epsim.InputError, match=r"and \[1\]\[0\] is "):
        inspect(f'{{"logical_count": [[1, 2], [{cell}, 4]]}}')
