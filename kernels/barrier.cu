// A barrier of all ranks on the CUDA stream, which gives timed calls a common start. NVSHMEM's own barrier is not used,
// because it has no deadline.

#include "rank_context.cuh"

namespace epsim {

struct BarrierArgs {
    RankContext ctx;
    Signal* epochs;  // [num_ranks], in the symmetric buffer: the last barrier that each rank has reached.
    Signal epoch;
    uint64_t hold_ns;       // How long to keep the stream busy first, so that the host can queue what follows.
    uint64_t* released_ns;  // Receives the time at which this rank left the barrier. It may be null.
};

namespace {

template <bool kHasRemote>
__global__ void barrier(const __grid_constant__ BarrierArgs args) {
    const RankContext& ctx = args.ctx;
    if (ctx.watchdog.block_sees_stall()) return;
    for (const uint64_t start_ns = now_ns(); now_ns() - start_ns < args.hold_ns;) __nanosleep(1000);

    if constexpr (kHasRemote) ctx.warp_order_puts();  // An epoch must not overtake the one before it.
    for (int peer = threadIdx.x; peer < ctx.num_ranks; peer += kWarpSize)
        ctx.signal<kHasRemote>(args.epochs + ctx.rank, args.epoch, peer);
    for (int peer = threadIdx.x; peer < ctx.num_ranks; peer += kWarpSize)
        ctx.watchdog.wait_for_count(args.epochs + peer, args.epoch, {WaitKind::kBarrier, -1, peer});
    __syncwarp();
    if (args.released_ns && threadIdx.x == 0) *args.released_ns = now_ns();
}

}  // namespace

EPSIM_API epsim_barrier(const BarrierArgs* args, size_t args_bytes, cudaStream_t stream) {
    const auto kernel = args->ctx.has_remote_peers ? barrier<true> : barrier<false>;
    return launch(kernel, args, args_bytes, 1, kWarpSize, 0, stream);
}

}  // namespace epsim
