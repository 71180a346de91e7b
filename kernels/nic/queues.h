// The send queues of a software NIC, as they lie in device memory. Kernels and the NIC's host thread share this file.
// Entries are in the format of an mlx5 NIC: work queue entries (WQEs) and completions (CQEs), with big-endian fields.
#pragma once

#include <cstdint>

namespace epsim {

namespace mlx5 {

enum class Opcode : uint8_t {
    kNop = 0x00,
    kWrite = 0x08,
    kRead = 0x10,
    kFetchAdd = 0x12,
    kMaskedFetchAdd = 0x15,
    kDump = 0x23,
};

// A WQE has up to four 16-byte segments: control, remote address, atomic operands and local address. It leaves out
// those that its opcode does not need. Bits 8 to 23 of its first word hold the low 16 bits of its index.
struct alignas(16) Wqe {
    uint32_t words[16];
};

struct Cqe {
    uint32_t unused[12];
    int64_t last_index;  // The whole index, in the GPU's byte order. A real NIC puts a timestamp here.
    uint32_t opcode_and_qp;
    uint32_t counter_and_owner;  // The index's low 16 bits, and in bit 0 an owner bit that flips on each wrap-around.
};
static_assert(sizeof(Wqe) == 64 && sizeof(Cqe) == 64);

}  // namespace mlx5

// The words of one QP that its posters write. They start as zero.
struct QpDoorbell {
    uint64_t doorbell;         // NCCL's `sq_db` and NVSHMEM's `bf`.
    uint64_t doorbell_record;  // NCCL's `sq_dbrec` and NVSHMEM's `dbrec`. The NIC does not read it.
    uint64_t posted;           // Only epsim's kernels count here. NCCL and NVSHMEM have their own counters.
    uint64_t unused;
};

// Entries and completions start with all bits set.
struct SendQueues {
    QpDoorbell* doorbells;   // [qp]; null if the rank has no software NIC.
    mlx5::Wqe* entries;      // [qp][depth]
    mlx5::Cqe* completions;  // [qp][depth] for NCCL. Otherwise [qp], and each completion replaces the one before.
    int num_qps;
    int depth;  // A power of two.
};

}  // namespace epsim
