// What a machine's calibration measures: plain streams of bytes, and signals between two ranks.

#include "world.cuh"

namespace epsim {

struct StreamArgs {
    World world;
    Stamps* stamps;
    const Vec* src;  // Null only writes.
    Vec* dst;
    int num_vecs;
    int only_reads;
};

struct PingPongArgs {
    World world;
    Stamps* stamps;
    Signal* ball;  // In the symmetric buffer.
    Signal first_turn;
    int num_turns;
};

namespace {

__global__ void __launch_bounds__(kNumThreads, 1) stream_bytes(const __grid_constant__ StreamArgs args) {
    const World& world = args.world;
    stamp_start(args.stamps);
    int parity = 0;
    for (int begin = world.grid_warp_idx() * kPieceVecs; begin < args.num_vecs;
         begin += world.num_grid_warps() * kPieceVecs) {
        const int end = min(begin + kPieceVecs, args.num_vecs);
        if (!args.src)
            for (int i = begin + lane_idx(); i < end; i += kWarpSize) args.dst[i] = {i, begin, i * begin, ~i};
        else if (args.only_reads)
            warp_copy(args.src, begin, end, [&](int, Vec value) { parity ^= value.x ^ value.y ^ value.z ^ value.w; });
        else
            warp_copy(args.src, begin, end, [&](int i, Vec value) { args.dst[i] = value; });
    }
    if (parity == 1) args.dst->x = parity;  // Keeps the loads.
    stamp_end(args.stamps);
}

// In each turn, neighbouring ranks fence, signal each other and wait.
__global__ void ping_pong(const __grid_constant__ PingPongArgs args) {
    const World& world = args.world;
    const int peer = min(world.rank ^ 1, world.num_ranks - 1);
    stamp_start(args.stamps);
    for (Signal turn = args.first_turn; turn < args.first_turn + args.num_turns; ++turn) {
        fence_system();
        world.signal<false>(args.ball, turn, peer);
        if (!world.watchdog.wait_for_count(args.ball, turn, {Phase::kBarrier, -1, peer})) return;
    }
    stamp_end(args.stamps);
}

}  // namespace

EPSIM_API epsim_stream_bytes(const StreamArgs* args, size_t args_bytes, cudaStream_t stream) {
    return args->world.launch(stream_bytes, args, args_bytes, 0, stream);
}

EPSIM_API epsim_ping_pong(const PingPongArgs* args, size_t args_bytes, cudaStream_t stream) {
    return launch(ping_pong, args, args_bytes, 1, 1, 0, stream);
}

}  // namespace epsim
