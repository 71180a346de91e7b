// What a machine's calibration measures: plain streams of bytes, and signals between ranks.

#include "formats.cuh"
#include "world.cuh"

namespace epsim {

struct BenchArgs {
    World world;
    Stamps* stamps;
    const Vec* src;
    Vec* dst;
    Signal* words;  // [rank], in the symmetric buffer.
    Signal first_turn;
    int num_vecs;
    int count;  // The terms of a sum, or the turns of signals.

    // Calls `visit(begin, end)` with this warp's share of the vectors.
    template <typename Visit>
    __device__ void for_each_piece(Visit visit) const {
        for (int begin = world.grid_warp_idx() * kPieceVecs; begin < num_vecs;
             begin += world.num_grid_warps() * kPieceVecs)
            visit(begin, min(begin + kPieceVecs, num_vecs));
    }
};

namespace bench {

__device__ void copy(const BenchArgs& args) {
    args.for_each_piece([&](int begin, int end) {
        warp_copy(args.src, begin, end, [&](int i, Vec value) { args.dst[i] = value; });
    });
}

__device__ void read(const BenchArgs& args) {
    int parity = 0;
    args.for_each_piece([&](int begin, int end) {
        warp_copy(args.src, begin, end, [&](int, Vec value) { parity ^= value.x ^ value.y ^ value.z ^ value.w; });
    });
    if (parity == 1) args.dst->x = parity;  // Keeps the loads.
}

__device__ void write(const BenchArgs& args) {
    args.for_each_piece([&](int begin, int end) {
        for (int i = begin + lane_idx(); i < end; i += kWarpSize) args.dst[i] = {i, begin, i * begin, ~i};
    });
}

// Adds the source's `count` equal parts.
__device__ void sum(const BenchArgs& args) {
    const World& world = args.world;
    const int part_vecs = args.num_vecs / args.count;
    const int num_threads = world.num_grid_warps() * kWarpSize;
    for (int i = world.grid_warp_idx() * kWarpSize + lane_idx(); i < part_vecs; i += num_threads) {
        const auto term = [&](int k) { return args.src + k * part_vecs + i; };
        args.dst[i] = weighted_sum(args.count, term, [](int) { return 1.0f; });
    }
}

// In each turn, neighbouring ranks fence, signal each other and wait.
__device__ void ping_pong(const BenchArgs& args) {
    const World& world = args.world;
    const int peer = min(world.rank ^ 1, world.num_ranks - 1);
    for (Signal turn = args.first_turn; threadIdx.x == 0 && turn < args.first_turn + args.count; ++turn) {
        fence_system();
        world.signal<false>(args.words + world.rank, turn, peer);
        if (!world.watchdog.wait_for_count(args.words + peer, turn, {Phase::kBarrier, -1, peer})) return;
    }
}

// The last block of each rank signals every rank, and all blocks wait for all ranks.
__device__ void rendezvous(const BenchArgs& args) {
    const World& world = args.world;
    const bool is_last = block_leaves(world.num_blocks_left) == world.num_sms;
    if (is_last) {
        *world.num_blocks_left = 0;
        fence_system();
    }
    const bool signals = __syncthreads_or(is_last);
    if (const int peer = threadIdx.x; peer < world.num_ranks) {
        if (signals) world.signal<false>(args.words + world.rank, args.first_turn, peer);
        world.watchdog.wait_for_count(args.words + peer, args.first_turn, {Phase::kBarrier, -1, peer});
    }
}

}  // namespace bench

template <void (*kBench)(const BenchArgs&)>
__global__ void __launch_bounds__(kNumThreads, 1) timed(const __grid_constant__ BenchArgs args) {
    stamp_start(args.stamps);
    kBench(args);
    stamp_end(args.stamps);
}

#define EPSIM_BENCH(name)                                                                         \
    EPSIM_API epsim_bench_##name(const BenchArgs* args, size_t args_bytes, cudaStream_t stream) { \
        return args->world.launch(timed<bench::name>, args, args_bytes, 0, stream);               \
    }

EPSIM_BENCH(copy)
EPSIM_BENCH(read)
EPSIM_BENCH(write)
EPSIM_BENCH(sum)
EPSIM_BENCH(ping_pong)
EPSIM_BENCH(rendezvous)

}  // namespace epsim
