// What every kernel knows about its rank and the symmetric buffer, and the three ways to write to a peer's buffer:
// plain stores, the software NIC, and the transport that is linked in.
#pragma once

#include <cstddef>

#include "abi.cuh"
#include "software_nic.cuh"

namespace epsim {

// These functions reach peers whose memory is not mapped. One file in transports/ defines them, so the kernels do not
// depend on the transport. Addresses are those of this rank's own buffer.
namespace remote {
__device__ void warp_put(void* dst, const void* src, size_t size_bytes, int dst_rank);
__device__ void fence();  // Earlier puts arrive before later signals.
__device__ void signal(Signal* dst, Signal value, int dst_rank);
}  // namespace remote

// The GPU's clock at the start of a call, after its last send, and at its end. The caller zeroes them.
struct Timestamps {
    unsigned long long start_ns, sent_ns, end_ns;
};

__device__ inline void record_start_time(Timestamps* timestamps) {
    if (timestamps && blockIdx.x == 0 && threadIdx.x == 0) timestamps->start_ns = now_ns();
}

// All threads of a block must call this.
__device__ inline void record_end_time(Timestamps* timestamps) {
    __syncthreads();
    if (timestamps && threadIdx.x == 0) atomicMax(&timestamps->end_ns, now_ns());
}

// The symmetric buffer starts with one word per rank, which the barrier uses, and one word that receives the results of
// fetch-adds.
struct RankContext {
    char* buffer;
    char* const* peer_buffers;  // [rank]; null where the peer is not mapped.
    Watchdog watchdog;
    SoftwareNic nic;          // Its memory keys are ranks, and each peer has an equal share of its QPs.
    Signal* num_blocks_done;  // Zero between kernels.
    int rank;
    int num_ranks;
    int num_sms;  // The SMs that do the rank's work, not counting the software NIC's.
    int has_remote_peers;

    // Neighbouring indices are in different blocks, so that even a few items are spread over the SMs.
    __device__ int grid_warp_idx() const { return warp_idx() * num_sms + blockIdx.x; }
    __device__ int num_grid_warps() const { return kNumWarps * num_sms; }

    // Returns the address of `local` in a peer's buffer, or null if that peer is not mapped.
    template <typename T>
    __device__ T* mapped(T* local, int peer) const {
        char* base = peer_buffers[peer];
        return base ? reinterpret_cast<T*>(base + offset(local)) : nullptr;
    }

    // Writes to a peer that is not mapped. All lanes of a warp must call this, after fencing their stores to `src`.
    __device__ void warp_put(void* dst, const void* src, uint32_t size_bytes, int peer, int qp) const {
        if (!nic.qps) return remote::warp_put(dst, src, size_bytes, peer);
        if (lane_idx() == 0)
            post({mlx5::Opcode::kWrite, nic_address(rank, src), nic_address(peer, dst), size_bytes}, peer, qp);
        __syncwarp();
    }

    // Makes the puts so far arrive before later signals on the same QP.
    __device__ void order_puts() const {
        if (!nic.qps) remote::fence();
    }

    // Changes a peer's word from `previous` to `value`. The caller must fence first. A mapped peer gets a plain store,
    // because PCIe peers may have no atomics.
    template <bool kHasRemote>
    __device__ void signal(Signal* local, Signal value, int peer, int qp = 0, Signal previous = 0) const {
        if (Signal* dst = mapped(local, peer)) {
            asm volatile("st.relaxed.sys.global.s64 [%0], %1;" ::"l"(dst), "l"(value) : "memory");
        } else if constexpr (kHasRemote) {
            if (!nic.qps) return remote::signal(local, value, peer);
            const mlx5::Address sink = nic_address(rank, buffer + num_ranks * sizeof(Signal));
            post({mlx5::Opcode::kFetchAdd, sink, nic_address(peer, local), sizeof(Signal), value - previous}, peer, qp);
        }
    }

    // Runs the body of a kernel. The first `num_sms` blocks call `work`, and any further blocks run the software NIC
    // until those have finished.
    template <bool kHasRemote, typename Work>
    __device__ void run(Work work) const {
        if (!kHasRemote || blockIdx.x < num_sms) work();
        else nic.serve(blockIdx.x - num_sms, watchdog, [&] { return load_acquire(num_blocks_done) >= num_sms; });
        if (kHasRemote && nic.qps && count_block_done(num_blocks_done) == gridDim.x) *num_blocks_done = 0;
    }

    // Launches one block per SM, for this rank's work and for its software NIC.
    template <typename Args>
    const char* launch(void (*kernel)(Args), const Args* args, size_t args_bytes, size_t shared_bytes,
                       cudaStream_t stream) const {
        return epsim::launch(kernel, args, args_bytes, num_sms + nic.num_sms, kNumThreads, shared_bytes, stream);
    }

private:
    __device__ uint64_t offset(const void* local) const { return static_cast<const char*>(local) - buffer; }
    __device__ mlx5::Address nic_address(uint32_t key, const void* local) const { return {key, offset(local)}; }

    __device__ void post(const mlx5::Request& request, int peer, int qp) const {
        const int qps_per_peer = nic.num_qps / num_ranks;
        nic.post(peer * qps_per_peer + qp % qps_per_peer, request, watchdog);
    }
};

}  // namespace epsim
