// The ranks, their symmetric buffer, and the two ways to reach a peer's copy of it.
#pragma once

#include <cstddef>

#include "watchdog.cuh"

namespace epsim {

// Peers that are not mapped. The transport that is linked in defines these; no kernel knows which it is.
// Addresses are those of this rank's own buffer.
namespace remote {
__device__ void warp_put(void* dst, const void* src, size_t size_bytes, int dst_rank);
__device__ void fence();  // Earlier puts arrive before later signals.
__device__ void signal(Signal* dst, Signal value, int dst_rank);
}  // namespace remote

struct World {
    char* buffer;
    char* const* peer_buffers;  // By rank; null where the peer is not mapped.
    Watchdog watchdog;
    int rank;
    int num_ranks;
    int num_sms;
    int has_remote_peers;

    // Where `local` is in a peer's buffer, or null if that peer is not mapped.
    template <typename T>
    __device__ T* mapped(T* local, int peer) const {
        char* base = peer_buffers[peer];
        return base ? reinterpret_cast<T*>(base + (reinterpret_cast<char*>(local) - buffer)) : nullptr;
    }

    // A plain store, because PCIe peers may have no atomics. The caller fences first.
    template <bool kHasRemote>
    __device__ void signal(Signal* local, Signal value, int peer) const {
        if (Signal* dst = mapped(local, peer))
            asm volatile("st.relaxed.sys.global.s64 [%0], %1;" ::"l"(dst), "l"(value) : "memory");
        else if constexpr (kHasRemote)
            remote::signal(local, value, peer);
    }
};

__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

}  // namespace epsim
