// The NVSHMEM transport: start-up, the symmetric buffer, and puts and signals to peers that are not mapped.

#include <nvshmem.h>
#include <nvshmemx.h>

#include <cstring>

#include "../rank_context.cuh"

namespace epsim {

__device__ void remote::warp_put(void* dst, const void* src, size_t size_bytes, int dst_rank) {
    nvshmemx_putmem_nbi_warp(dst, src, size_bytes, dst_rank);
}

// With IBGDA, `nvshmem_fence` and `nvshmem_quiet` make one thread wait for every QP in turn, and in 3.4.5 the fence
// misses the QPs of further ports. This shares the QPs among the lanes. It is what `nvshmemx_qp_quiet_warp` calls,
// which 3.4.5 does not have.
__device__ void remote::warp_quiet() {
#ifdef __CUDA_ARCH__
    nvshmemi_quiet<NVSHMEMI_THREADGROUP_WARP>();
#endif
}

__device__ void remote::signal(Signal* dst, Signal value, int dst_rank) {
    nvshmemx_signal_op(reinterpret_cast<uint64_t*>(dst), value, NVSHMEM_SIGNAL_SET, dst_rank);
}

// NVSHMEM's waits end with a step that some transports need before the data can be read. They have no deadline, so the
// kernels poll by themselves, and then take that step with a test that always succeeds.
__device__ void remote::acquire(Signal* any_signal) {
    nvshmem_uint64_test(reinterpret_cast<uint64_t*>(any_signal), NVSHMEM_CMP_GE, 0);
}

EPSIM_API epsim_require_rdma() { return nullptr; }

constexpr size_t kUniqueIdBytes = 128;
constexpr size_t kBufferAlignment = 128;
static_assert(sizeof(nvshmemx_uniqueid_t) == kUniqueIdBytes);

// One rank makes the id, and all ranks pass it to `epsim_init`.
EPSIM_API epsim_make_unique_id(char* id_bytes) {
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    if (nvshmemx_get_uniqueid(&id) != 0) return "nvshmemx_get_uniqueid failed";
    std::memcpy(id_bytes, &id, kUniqueIdBytes);
    return nullptr;
}

EPSIM_API epsim_init(const char* id_bytes, int rank, int num_ranks, int device) {
    // torch brings a host library of the same name, which must not have been loaded in place of ours.
    int major, minor, patch;
    nvshmemx_vendor_get_version_info(&major, &minor, &patch);
    if (major != NVSHMEM_VENDOR_MAJOR_VERSION || minor != NVSHMEM_VENDOR_MINOR_VERSION ||
        patch != NVSHMEM_VENDOR_PATCH_VERSION)
        return "the NVSHMEM that is loaded is not the one that the kernels were built against";
    EPSIM_TRY(cudaSetDevice(device));
    nvshmemx_uniqueid_t id;
    std::memcpy(&id, id_bytes, kUniqueIdBytes);
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    if (nvshmemx_set_attr_uniqueid_args(rank, num_ranks, &id, &attributes) != 0 ||
        nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) != 0)
        return "NVSHMEM did not start";
    return nullptr;
}

// Allocates a zeroed symmetric buffer, and gives the address of each rank's copy, or null for a rank that is not
// mapped. All ranks must call this.
EPSIM_API epsim_allocate(size_t size_bytes, void** peer_buffers) {
    void* buffer = nvshmem_align(kBufferAlignment, size_bytes);
    if (!buffer) return "NVSHMEM could not allocate the symmetric buffer";
    for (int rank = 0; rank < nvshmem_n_pes(); ++rank)
        peer_buffers[rank] = rank == nvshmem_my_pe() ? buffer : nvshmem_ptr(buffer, rank);
    EPSIM_TRY(cudaMemset(buffer, 0, size_bytes));
    return error_message(cudaDeviceSynchronize());
}

// All ranks must call this.
EPSIM_API epsim_free(void* buffer) {
    nvshmem_free(buffer);
    return nullptr;
}

}  // namespace epsim
