// The micro-benchmarks that calibrate a GPU: plain copies, reads, writes and sums, and signals between ranks.

#include "bf16_fp8.cuh"
#include "rank_context.cuh"

namespace epsim {

struct BenchArgs {
    RankContext ctx;
    Timestamps* timestamps;
    const Vec* src;
    Vec* dst;
    Signal* words;  // [rank], in the symmetric buffer.
    Signal first_round;
    int num_vecs;
    int count;  // The number of terms of a sum, or of rounds of signals.

    // Calls `visit(begin, end)` with this warp's share of the vectors.
    template <typename Visit>
    __device__ void for_each_piece(Visit visit) const {
        for (int begin = ctx.grid_warp_idx() * kPieceVecs; begin < num_vecs;
             begin += ctx.num_grid_warps() * kPieceVecs)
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
    if (parity == 1) args.dst->x = parity;  // Stops the compiler from removing the loads.
}

__device__ void write(const BenchArgs& args) {
    args.for_each_piece([&](int begin, int end) {
        for (int i = begin + lane_idx(); i < end; i += kWarpSize) args.dst[i] = {i, begin, i * begin, ~i};
    });
}

// Adds the source's `count` equal parts.
__device__ void sum(const BenchArgs& args) {
    const RankContext& ctx = args.ctx;
    const int part_vecs = args.num_vecs / args.count;
    const int num_threads = ctx.num_grid_warps() * kWarpSize;
    for (int i = ctx.grid_warp_idx() * kWarpSize + lane_idx(); i < part_vecs; i += num_threads) {
        const auto term = [&](int k) { return args.src + k * part_vecs + i; };
        args.dst[i] = weighted_sum(args.count, term, [](int) { return 1.0f; });
    }
}

// In each round, neighbouring ranks fence, signal each other and wait.
__device__ void ping_pong(const BenchArgs& args) {
    const RankContext& ctx = args.ctx;
    const int peer = min(ctx.rank ^ 1, ctx.num_ranks - 1);
    for (Signal round_idx = args.first_round; threadIdx.x == 0 && round_idx < args.first_round + args.count;
         ++round_idx) {
        fence_system();
        ctx.signal<false>(args.words + ctx.rank, round_idx, peer);
        if (!ctx.watchdog.wait_for_count(args.words + peer, round_idx, {WaitKind::kBarrier, -1, peer})) return;
    }
}

// The last block of each rank signals every rank, and all blocks wait for all ranks.
__device__ void rendezvous(const BenchArgs& args) {
    const RankContext& ctx = args.ctx;
    const bool is_last = is_last_block(ctx.num_blocks_done, ctx.num_sms);
    if (const int peer = threadIdx.x; peer < ctx.num_ranks) {
        if (is_last) {
            fence_system();
            ctx.signal<false>(args.words + ctx.rank, args.first_round, peer);
        }
        ctx.watchdog.wait_for_count(args.words + peer, args.first_round, {WaitKind::kBarrier, -1, peer});
    }
}

}  // namespace bench

template <void (*kBench)(const BenchArgs&)>
__global__ void __launch_bounds__(kNumThreads, 1) run_timed(const __grid_constant__ BenchArgs args) {
    record_start_time(args.timestamps);
    kBench(args);
    record_end_time(args.timestamps);
}

#define EPSIM_BENCH(name)                                                                         \
    EPSIM_API epsim_bench_##name(const BenchArgs* args, size_t args_bytes, cudaStream_t stream) { \
        return args->ctx.launch(run_timed<bench::name>, args, args_bytes, 0, stream);               \
    }

EPSIM_BENCH(copy)
EPSIM_BENCH(read)
EPSIM_BENCH(write)
EPSIM_BENCH(sum)
EPSIM_BENCH(ping_pong)
EPSIM_BENCH(rendezvous)

}  // namespace epsim
