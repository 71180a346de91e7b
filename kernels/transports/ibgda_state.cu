// Reads the QP count that NVSHMEM left on the GPU, as DeepEP's low-latency dispatch does before it sends.
// The state is private to NVSHMEM, and its header moved in 3.9.1.

#if __has_include(<device_host_transport/nvshmem_common_ibgda.h>)
#include <device_host_transport/nvshmem_common_ibgda.h>
#else
#include <non_abi/device/transport/nvshmem_common_ibgda.h>
#endif

#include "../abi.cuh"

namespace epsim {

struct IbgdaStateArgs {
    int64_t* words;  // Out: num_rc_per_pe, and whether a CPU thread rings the doorbell.
};

namespace {

__global__ void read_state(IbgdaStateArgs args) {
    args.words[0] = nvshmemi_ibgda_device_state_d.num_rc_per_pe;
    args.words[1] = nvshmemi_ibgda_device_state_d.use_async_postsend;
}

}  // namespace

EPSIM_API epsim_read_ibgda_state(const IbgdaStateArgs* args, size_t args_bytes, cudaStream_t stream) {
    return launch(read_state, args, args_bytes, 1, 1, 0, stream);
}

}  // namespace epsim
