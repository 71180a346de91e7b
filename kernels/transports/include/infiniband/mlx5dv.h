// Replaces rdma-core's header where that is not installed. NVSHMEM's IBGDA state holds address vectors, of which only
// the size matters here. NVSHMEM's own static_assert on the size of the state checks it.
#pragma once

#include <stdint.h>

struct mlx5_wqe_av {
    uint64_t opaque[6];
};
