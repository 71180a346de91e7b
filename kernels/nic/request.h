// Decodes a work queue entry into a request, and checks its addresses against the registered memory regions.
#pragma once

#include <endian.h>

#include <cstring>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "queues.h"

namespace epsim::nic {

// The memory that one key gives access to. Entries call its first byte `first_address`.
struct Region {
    char* base;
    uint64_t first_address;
    uint64_t size_bytes;
};

// `RequestKind` in epsim/backends/gpu/nic/software_nic.py has the same values.
enum class RequestKind : int32_t { kPut, kGet, kSignal, kNoData };

struct Request {
    RequestKind kind = RequestKind::kNoData;
    uint32_t size_bytes = 0;
    char* remote = nullptr;
    char* local = nullptr;  // Null for an inline write. For an atomic, it receives the earlier value.
    uint64_t addend = 0;
    char inline_data[28] = {};
};

struct BadEntry : std::runtime_error {
    using std::runtime_error::runtime_error;
};

class EntryDecoder {
public:
    // `peer_key` is the key of the only region that the entry's QP reaches.
    EntryDecoder(const mlx5::Wqe& entry, const std::vector<Region>& regions, uint32_t peer_key)
        : entry_(entry), regions_(regions), peer_key_(peer_key) {}

    bool has_index(uint64_t index) const { return (word(0) >> 8 & 0xffff) == (index & 0xffff); }

    // Throws `BadEntry` if a real NIC would refuse the entry, or if this one does not implement it.
    Request decode() const {
        using mlx5::Opcode;
        switch (static_cast<Opcode>(word(0))) {
            case Opcode::kNop:
            case Opcode::kDump:  // It only orders earlier arrivals, and here they are always in order.
                return {};
            case Opcode::kWrite:
                return word(8) & kInlineFlag ? inline_write() : transfer(RequestKind::kPut);
            case Opcode::kRead:
                return transfer(RequestKind::kGet);
            case Opcode::kFetchAdd:
                return atomic(8, double_word(8));
            case Opcode::kMaskedFetchAdd:
                if (word(0) >> 24 != kFourByteOperands || word(9) != 0)
                    refuse("a masked add must have one field of 32 bits");
                return atomic(4, word(8));
        }
        refuse("opcode 0x", std::hex, word(0) & 0xff, " is not implemented");
    }

private:
    static constexpr uint32_t kInlineFlag = 1u << 31;
    static constexpr uint32_t kFourByteOperands = 0x08;

    uint32_t word(int i) const { return be32toh(entry_.words[i]); }
    uint64_t double_word(int i) const { return uint64_t{word(i)} << 32 | word(i + 1); }

    Request transfer(RequestKind kind) const { return {kind, word(8), remote(word(8)), local(8, word(8))}; }

    Request inline_write() const {
        const uint32_t size_bytes = word(8) & ~kInlineFlag;
        if (size_bytes > sizeof(Request::inline_data)) refuse(size_bytes, " inline bytes do not fit in one entry");
        Request request{RequestKind::kSignal, size_bytes, remote(size_bytes)};
        std::memcpy(request.inline_data, entry_.words + 9, size_bytes);
        return request;
    }

    Request atomic(uint32_t size_bytes, uint64_t addend) const {
        if (double_word(4) % size_bytes) refuse("the atomic's address is not a multiple of ", size_bytes);
        return {RequestKind::kSignal, size_bytes, remote(size_bytes), local(12, size_bytes), addend};
    }

    char* remote(uint32_t size_bytes) const {
        if (word(6) != peer_key_) refuse("the remote key is ", word(6), ", but the QP's peer has key ", peer_key_);
        return translate("remote", word(6), double_word(4), size_bytes);
    }

    char* local(int segment, uint32_t size_bytes) const {
        return translate("local", word(segment + 1), double_word(segment + 2), size_bytes);
    }

    char* translate(const char* side, uint32_t key, uint64_t address, uint32_t size_bytes) const {
        if (key >= regions_.size()) refuse("the ", side, " key ", key, " is not registered");
        const Region& region = regions_[key];
        const uint64_t offset = address - region.first_address;
        if (offset > region.size_bytes || size_bytes > region.size_bytes - offset)
            refuse(size_bytes, " bytes at ", side, " offset ", static_cast<int64_t>(offset),
                   " lie outside the region of ", region.size_bytes, " bytes");
        return region.base + offset;
    }

    template <typename... Parts>
    [[noreturn]] static void refuse(const Parts&... parts) {
        std::ostringstream message;
        (message << ... << parts);
        throw BadEntry(message.str());
    }

    const mlx5::Wqe& entry_;
    const std::vector<Region>& regions_;
    const uint32_t peer_key_;
};

}  // namespace epsim::nic
