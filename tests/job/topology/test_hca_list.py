"""Tests which NICs NVSHMEM's variables leave, where the NICs' names are known and where they are not."""

import pytest

from epsim.job.topology.hca_list import select_nics
from tests.helpers import run

ALL = list(range(8))
BONDS = ",".join(f"mlx5_bond_{index}" for index in ALL)
EIGHT_OF_TWELVE = ",".join(f"mlx5_{index}:1" for index in (0, 3, 4, 5, 6, 9, 10, 11))
BY_BUS = ",".join(f"ibp{index}s0" for index in ALL)


def select(names, num_nics, env):
    return select_nics(names, num_nics, {f"NVSHMEM_HCA_{key}": value for key, value in env.items()})


@pytest.mark.parametrize(
    ("env", "indices", "doubt"),
    [
        ({}, [0, 1], None),
        ({"PREFIX": "bond"}, [1], None),  # NVSHMEM looks for it with strstr.
        ({"PREFIX": ""}, [0, 1, 2], None),
        ({"PREFIX": "roce"}, [], "NVSHMEM_HCA_PREFIX is 'roce', which matches none"),
        ({"LIST": "mlx5_0:1,mlx5_1"}, [0], "NVSHMEM_HCA_LIST has mlx5_1, which matches none"),
        ({"LIST": "^mlx5_0"}, [1], None),
        ({"LIST": "ibp24s0"}, [], None),
        ({"PE_MAPPING": "mlx5_bond_0:1:8"}, [1], None),
        ({"PE_MAPPING": "mlx5_bond_0:1:8", "LIST": "mlx5_0"}, [0], None),
    ],
    ids=str,
)
def test_known_names_are_matched_as_nvshmem_matches_them(env, indices, doubt):
    selection = select(["mlx5_0", "mlx5_bond_0", "ibp24s0"], 3, env)
    assert selection.indices == indices
    assert doubt in selection.doubt if doubt else selection.doubt is None


@pytest.mark.parametrize(
    ("env", "indices"),
    [
        ({"LIST": BY_BUS, "PREFIX": "ibp"}, ALL),
        ({"LIST": BY_BUS}, []),  # The default prefix is mlx5.
        ({"PREFIX": "ibp"}, ALL),
        ({"LIST": "^mlx5_1,mlx5_2,mlx5_7,mlx5_8"}, ALL),
        ({"LIST": "mlx5_bond_0,mlx5_bond_1"}, [0, 4]),
        ({"LIST": "mlx5_99"}, []),
        ({"LIST": "none"}, []),
    ],
    ids=str,
)
def test_unknown_names_are_taken_to_be_those_of_a_real_host(env, indices):
    selection = select([], 8, env)
    assert selection.indices == indices
    assert f"taken to use {len(indices)} of the 8 NICs" in selection.doubt


@pytest.mark.parametrize("hca_list", [BONDS, EIGHT_OF_TWELVE])
def test_a_real_list_on_a_preset_keeps_its_times_and_gets_a_warning(hca_list):
    plain, listed = (run(ep=16, tokens=16, env=env) for env in ({}, {"NVSHMEM_HCA_LIST": hca_list}))
    assert listed.phases == plain.phases
    assert [finding.id for finding in listed.findings] == ["nic-name-unmatched"]
