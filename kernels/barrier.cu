// A barrier on the stream, which gives timed calls a common start. NVSHMEM's own has no deadline.

#include "world.cuh"

namespace epsim {

struct BarrierArgs {
    World world;
    Signal* epochs;         // [num_ranks], in the symmetric buffer: the last barrier that each has reached.
    Signal epoch;
    uint64_t hold_ns;       // Keeps the stream busy first, so that the host can queue what follows.
    uint64_t* released_ns;  // When this rank left. May be null.
};

namespace {

template <bool kHasRemote>
__global__ void barrier(const __grid_constant__ BarrierArgs args) {
    const World& world = args.world;
    if (world.watchdog.block_sees_stall()) return;
    for (const uint64_t start_ns = now_ns(); now_ns() - start_ns < args.hold_ns;) __nanosleep(1000);

    if constexpr (kHasRemote) world.order_puts();  // An epoch must not overtake the one before it.
    for (int peer = threadIdx.x; peer < world.num_ranks; peer += kWarpSize)
        world.signal<kHasRemote>(args.epochs + world.rank, args.epoch, peer);
    for (int peer = threadIdx.x; peer < world.num_ranks; peer += kWarpSize)
        world.watchdog.wait_for_count(args.epochs + peer, args.epoch, {Phase::kBarrier, -1, peer});
    __syncwarp();
    if (args.released_ns && threadIdx.x == 0) *args.released_ns = now_ns();
}

}  // namespace

EPSIM_API epsim_barrier(const BarrierArgs* args, size_t args_bytes, cudaStream_t stream) {
    const auto kernel = args->world.has_remote_peers ? barrier<true> : barrier<false>;
    return launch(kernel, args, args_bytes, 1, kWarpSize, 0, stream);
}

}  // namespace epsim
