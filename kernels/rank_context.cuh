// What every kernel knows about its rank and the symmetric buffer, and the three ways to write to a peer's buffer:
// plain stores, the software NIC, and the transport that is linked in.
#pragma once

#include <cstddef>

#include "abi.cuh"
#include "software_nic.cuh"
#include "warp.cuh"

namespace epsim {

// These functions reach peers whose memory is not mapped. One file in transports/ defines them, so the kernels do not
// depend on the transport. Addresses are those of this rank's own buffer.
namespace remote {
__device__ void warp_put(void* dst, const void* src, size_t size_bytes, int dst_rank);
__device__ void warp_quiet();  // Waits until the puts and signals that any thread has issued have arrived.
__device__ void signal(Signal* dst, Signal value, int dst_rank);
__device__ void acquire(Signal* any_signal);  // Makes visible the puts that came before the signals seen so far.
}  // namespace remote

// The GPU's clock at the start of a kernel and at its end. Each call replaces those of an earlier one.
struct Timestamps {
    unsigned long long start_ns, end_ns;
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
    SendQueues nic;        // Each peer has an equal share of the QPs.
    int* num_blocks_done;  // Zero between kernels.
    int rank;
    int num_ranks;
    int num_sms;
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
        if (!nic.doorbells) return remote::warp_put(dst, src, size_bytes, peer);
        if (lane_idx() == 0)
            post({mlx5::Opcode::kWrite, nic_address(rank, src), nic_address(peer, dst), size_bytes}, peer, qp);
        __syncwarp();
    }

    // Makes the puts so far, of all threads that this warp has synchronized with, arrive before later signals on the
    // same QP. All lanes of a warp must call this. With IBGDA it visits every QP, so call it once per round of signals.
    __device__ void warp_order_puts() const {
        __syncwarp();
        if (!nic.doorbells) remote::warp_quiet();
    }

    // Ends a wait for signals, and returns whether all threads saw theirs. If so, the data that came before the signals
    // can be read. All threads of a block must call this.
    template <bool kHasRemote>
    __device__ bool finish_waiting(bool arrived) const {
        if (!__syncthreads_and(arrived)) return false;
        if (kHasRemote && !nic.doorbells) {
            if (threadIdx.x == 0) remote::acquire(reinterpret_cast<Signal*>(buffer));
            __syncthreads();
        }
        return true;
    }

    // Changes a peer's word from `previous` to `value`. The same thread must fence first. A mapped peer gets a plain
    // store, because PCIe peers may have no atomics.
    template <bool kHasRemote>
    __device__ void signal(Signal* local, Signal value, int peer, int qp = 0, Signal previous = 0) const {
        if (Signal* dst = mapped(local, peer)) {
            asm volatile("st.relaxed.sys.global.s64 [%0], %1;" ::"l"(dst), "l"(value) : "memory");
        } else if constexpr (kHasRemote) {
            if (!nic.doorbells) return remote::signal(local, value, peer);
            const NicAddress sink = nic_address(rank, buffer + num_ranks * sizeof(Signal));
            post({mlx5::Opcode::kFetchAdd, sink, nic_address(peer, local), sizeof(Signal), value - previous}, peer, qp);
        }
    }

    // Launches one block per SM.
    template <typename Args>
    const char* launch(void (*kernel)(Args), const Args* args, size_t args_bytes, size_t shared_bytes,
                       cudaStream_t stream) const {
        return epsim::launch(kernel, args, args_bytes, num_sms, kNumThreads, shared_bytes, stream);
    }

private:
    __device__ uint64_t offset(const void* local) const { return static_cast<const char*>(local) - buffer; }
    __device__ NicAddress nic_address(uint32_t key, const void* local) const { return {key, offset(local)}; }

    __device__ void post(const NicRequest& request, int peer, int qp) const {
        const int qps_per_peer = nic.num_qps / num_ranks;
        QpPoster(nic, peer * qps_per_peer + qp % qps_per_peer).post(request, watchdog);
    }
};

}  // namespace epsim
