// The ranks, their symmetric buffer, and the three ways to reach a peer's copy of it: stores, the software NIC,
// and the transport that is linked in.
#pragma once

#include <cstddef>

#include "abi.cuh"
#include "software_nic.cuh"

namespace epsim {

// Peers that are not mapped. A file in transports/ defines these; no kernel knows which.
// Addresses are those of this rank's own buffer.
namespace remote {
__device__ void warp_put(void* dst, const void* src, size_t size_bytes, int dst_rank);
__device__ void fence();  // Earlier puts arrive before later signals.
__device__ void signal(Signal* dst, Signal value, int dst_rank);
}  // namespace remote

// Device times of one call. The caller zeroes them.
struct Stamps {
    unsigned long long start_ns, sent_ns, end_ns;
};

__device__ inline void stamp_start(Stamps* stamps) {
    if (stamps && blockIdx.x == 0 && threadIdx.x == 0) stamps->start_ns = now_ns();
}

// For a whole block.
__device__ inline void stamp_end(Stamps* stamps) {
    __syncthreads();
    if (stamps && threadIdx.x == 0) atomicMax(&stamps->end_ns, now_ns());
}

// The buffer starts with a word for each rank, which the barrier uses, and one for the results of fetch-adds.
struct World {
    char* buffer;
    char* const* peer_buffers;  // By rank; null where the peer is not mapped.
    Watchdog watchdog;
    SoftwareNic nic;            // Its keys are ranks, and each peer has an equal share of its QPs.
    Signal* num_blocks_left;    // Zero between kernels.
    int rank;
    int num_ranks;
    int num_sms;  // Without the NIC's.
    int has_remote_peers;

    // Neighbouring indices are in different blocks, so that a few items still use every SM.
    __device__ int grid_warp_idx() const { return warp_idx() * num_sms + blockIdx.x; }
    __device__ int num_grid_warps() const { return kNumWarps * num_sms; }

    // Where `local` is in a peer's buffer, or null if that peer is not mapped.
    template <typename T>
    __device__ T* mapped(T* local, int peer) const {
        char* base = peer_buffers[peer];
        return base ? reinterpret_cast<T*>(base + offset(local)) : nullptr;
    }

    // For a whole warp, to a peer that is not mapped. The caller has fenced its stores to `src`.
    __device__ void warp_put(void* dst, const void* src, uint32_t size_bytes, int peer, int qp) const {
        if (!nic.qps) return remote::warp_put(dst, src, size_bytes, peer);
        if (lane_idx() == 0) post({mlx5::Opcode::kWrite, at(rank, src), at(peer, dst), size_bytes}, peer, qp);
        __syncwarp();
    }

    // Puts so far arrive before later signals on the same QP.
    __device__ void order_puts() const {
        if (!nic.qps) remote::fence();
    }

    // Moves a peer's word from `previous` to `value`. The caller fences first.
    // A mapped peer gets a plain store, because PCIe peers may have no atomics.
    template <bool kHasRemote>
    __device__ void signal(Signal* local, Signal value, int peer, int qp = 0, Signal previous = 0) const {
        if (Signal* dst = mapped(local, peer)) {
            asm volatile("st.relaxed.sys.global.s64 [%0], %1;" ::"l"(dst), "l"(value) : "memory");
        } else if constexpr (kHasRemote) {
            if (!nic.qps) return remote::signal(local, value, peer);
            const mlx5::Address sink = at(rank, buffer + num_ranks * sizeof(Signal));
            post({mlx5::Opcode::kFetchAdd, sink, at(peer, local), sizeof(Signal), value - previous}, peer, qp);
        }
    }

    // A kernel's whole body. The first `num_sms` blocks do `work`, and any others are the NIC until those end.
    template <bool kHasRemote, typename Work>
    __device__ void run(Work work) const {
        if (!kHasRemote || blockIdx.x < num_sms) work();
        else nic.serve(blockIdx.x - num_sms, watchdog, [&] { return load_acquire(num_blocks_left) >= num_sms; });
        if (kHasRemote && nic.qps && block_leaves(num_blocks_left) == gridDim.x) *num_blocks_left = 0;
    }

    // One block an SM, for this rank's work and its NIC.
    template <typename Args>
    const char* launch(void (*kernel)(Args), const Args* args, size_t args_bytes, size_t shared_bytes,
                       cudaStream_t stream) const {
        return epsim::launch(kernel, args, args_bytes, num_sms + nic.num_sms, kNumThreads, shared_bytes, stream);
    }

private:
    __device__ uint64_t offset(const void* local) const { return static_cast<const char*>(local) - buffer; }
    __device__ mlx5::Address at(uint32_t key, const void* local) const { return {key, offset(local)}; }

    __device__ void post(const mlx5::Request& request, int peer, int qp) const {
        const int qps_per_peer = nic.num_qps / num_ranks;
        nic.post(peer * qps_per_peer + qp % qps_per_peer, request, watchdog);
    }
};

}  // namespace epsim
