// The communicator and the windows that a kernel written against NCCL's public device API takes as arguments.
#pragma once

#include "gin_rank.cuh"

namespace epsim {

// Returns a communicator with one GDAKI connection, which joins the ranks of one rail.
inline ncclDevComm make_communicator(const EngramFetch& fetch, const GinRank& rank) {
    using nccl::utility::idivRcp32;
    ncclDevComm comm{};
    comm.rank = rank.rank;
    comm.nRanks = fetch.num_ranks;
    comm.nRanks_rcp32 = idivRcp32(fetch.num_ranks);
    comm.lsaRank = rank.rank % fetch.ranks_per_peer;
    comm.lsaSize = fetch.ranks_per_peer;
    comm.lsaSize_rcp32 = idivRcp32(fetch.ranks_per_peer);
    comm.ginConnectionCount = 1;
    comm.ginNetDeviceTypes[0] = NCCL_NET_DEVICE_GIN_GDAKI;
    comm.ginHandles[0] = rank.contexts;
    comm.ginContextCount = fetch.num_contexts;
    comm.abortFlag = rank.abort_flag;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 0)
    comm.ginConnectionStride = comm.ginContextStride = fetch.ranks_per_peer;
    comm.ginConnectionStride_rcp32 = comm.lsaSize_rcp32;
#else
    comm.ginConnectionsRailed = comm.ginContextsRailed = fetch.ranks_per_peer > 1;
#endif
    return comm;
}

// Returns a window that starts `offset_bytes`, a multiple of 4096, into the rank's own. Its stride between NVLink peers
// is 0, so every local address is in the rank's own memory.
inline ncclWindow_t make_window(const GinRank& rank, size_t offset_bytes, DeviceMemory& memory) {
    ncclWindow_vidmem window{};
    window.lsaFlatBase = rank.window + offset_bytes;
    window.worldRank = rank.rank;
    window.ginOffset4K = offset_bytes / 4096;
    window.numSegments = 1;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 0)
    window.ginWinsDefaultBackend[0] = rank.window_handle;
#else
    window.ginWins[0] = rank.window_handle;
#endif
    return memory.upload(&window);
}

}  // namespace epsim
