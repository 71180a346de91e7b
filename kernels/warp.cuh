// The launch shape, and warp-level helpers that copy vectors and compute prefix sums.
#pragma once

#include <cstdint>

namespace epsim {

// Kernels run one block per SM, so that a grid of `num_sms` blocks is resident all at once.
constexpr int kNumThreads = 1024;
constexpr int kWarpSize = 32;
constexpr int kNumWarps = kNumThreads / kWarpSize;
constexpr unsigned kAllLanes = 0xffffffff;

// Payloads move as 16-byte vectors. A strip is one vector per lane. A piece is what a warp loads before its first
// store: 2 KiB per warp keeps enough bytes in flight to cover the latency of HBM.
using Vec = int4;
constexpr int kVecBytes = sizeof(Vec);
constexpr int kVecsPerLane = 4;
constexpr int kPieceVecs = kVecsPerLane * kWarpSize;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ inline int lane_idx() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_idx() { return threadIdx.x / kWarpSize; }

// Holds one lane's vectors of the piece of `src` that starts at `begin` and stops before `end`.
struct Piece {
    Vec values[kVecsPerLane];
    int first, end;

    // Every source is read once, so loads are streaming.
    __device__ Piece(const Vec* src, int begin, int end) : first(begin + lane_idx()), end(end) {
#pragma unroll
        for (int j = 0; j < kVecsPerLane; ++j)
            if (const int i = first + j * kWarpSize; i < end) values[j] = __ldcs(src + i);
    }

    // Calls `store(i, src[i])` for each of this lane's vectors.
    template <typename Store>
    __device__ void store(Store store) const {
#pragma unroll
        for (int j = 0; j < kVecsPerLane; ++j)
            if (const int i = first + j * kWarpSize; i < end) store(i, values[j]);
    }
};

// Calls `store(i, src[i])` for each i in [begin, end).
template <typename Store>
__device__ inline void warp_copy(const Vec* src, int begin, int end, Store store) {
    for (; begin < end; begin += kPieceVecs) Piece(src, begin, end).store(store);
}

// Replaces `values[0..n)` by their running totals.
__device__ inline void warp_prefix_sum(int* values, int n) {
    int carry = 0;
    for (int first = 0; first < n; first += kWarpSize) {
        const int i = first + lane_idx();
        int total = i < n ? values[i] : 0;
#pragma unroll
        for (int step = 1; step < kWarpSize; step *= 2) {
            const int below = __shfl_up_sync(kAllLanes, total, step);
            if (lane_idx() >= step) total += below;
        }
        if (i < n) values[i] = carry + total;
        carry += __shfl_sync(kAllLanes, total, kWarpSize - 1);
    }
}

// Returns the i in [0, n) for which offsets[i] <= position < offsets[i + 1].
__device__ inline int find_range(const int* offsets, int n, int position) {
    int low = 0, high = n;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (offsets[middle] <= position) low = middle;
        else high = middle;
    }
    return low;
}

}  // namespace epsim
