// Stands in for a library that has started NVSHMEM as PE 1 of 3, and that posts by reading the IBGDA state.

#include <endian.h>
#include <stdint.h>

#include <device_host/nvshmem_types.h>
#include <device_host_transport/nvshmem_common_ibgda.h>

#include <cstring>

static nvshmemi_device_host_state_t state asm("nvshmemi_device_state_d");
static nvshmemi_ibgda_device_state_t ibgda asm("nvshmemi_ibgda_device_state_d");

extern "C" void start(void** heaps, size_t heap_bytes) {
    state.mype = 1;
    state.npes = 3;
    state.heap_base = heaps[1];
    state.heap_size = heap_bytes;
    state.peer_heap_base_p2p = heaps;
    ibgda.num_rc_per_pe = NVSHMEMI_IBGDA_USCALAR_INVALID;
}

extern "C" int num_rc_per_pe() { return ibgda.num_rc_per_pe; }
extern "C" int is_mapped(int pe) { return state.peer_heap_base_p2p[pe] != nullptr; }

extern "C" int last_completed(int table_idx) {
    const auto* cqe = static_cast<uint16_t*>(ibgda.globalmem.rcs[table_idx].tx_wq.cq->cqe);
    return be16toh(cqe[30]);
}

// Puts the heap's first 8 bytes to `pe`, and then adds 5 to the 32-bit word after them.
extern "C" void put_and_add(int table_idx, int pe) {
    auto& qp = ibgda.globalmem.rcs[table_idx];
    const auto post = [&](uint32_t opcode, int offset, uint32_t size_bytes, uint32_t lkey, void* local) {
        const uint32_t index = qp.mvars.tx_wq.resv_head++;
        uint32_t* words = static_cast<uint32_t*>(qp.tx_wq.wqe) + 16 * (index % qp.tx_wq.nwqes);
        const uint64_t remote_address = htobe64(reinterpret_cast<uint64_t>(state.peer_heap_base_remote[pe]) + offset);
        const uint64_t local_address = htobe64(reinterpret_cast<uint64_t>(local));
        uint32_t* data = words + (offset ? 12 : 8);
        words[0] = htobe32(opcode | index << 8);
        std::memcpy(words + 4, &remote_address, 8);
        words[6] = ibgda.constmem.rkeys[pe].key;
        words[8] = htobe32(5);
        words[9] = 0;
        data[0] = htobe32(size_bytes);
        data[1] = lkey;
        std::memcpy(data + 2, &local_address, 8);
        __atomic_store_n(static_cast<uint64_t*>(qp.tx_wq.bf), htobe32((index + 1) << 8), __ATOMIC_RELEASE);
    };
    post(0x08, 0, 8, ibgda.constmem.lkeys[0].key, state.heap_base);
    post(0x08000015, 8, 4, qp.ibuf.lkey, qp.ibuf.buf);
}
