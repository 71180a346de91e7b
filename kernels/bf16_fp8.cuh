// Packs, sums and quantizes vectors of BF16 and FP8. The toolkit's conversions fall back to software on GPUs that lack
// the instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "warp.cuh"

namespace epsim {

constexpr int kBf16PerVec = 8;
constexpr int kFp8PerVec = 16;
constexpr int kChannelsPerScale = 128;
constexpr int kLanesPerScale = kChannelsPerScale / kFp8PerVec;
constexpr float kFp8Max = 448.0f;
constexpr float kMinAmax = 1e-4f;  // Keeps the scale of an all-zero group finite.

__device__ inline void unpack_bf16(Vec packed, float* values) {
    const int words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        values[2 * i] = __uint_as_float(static_cast<unsigned>(words[i]) << 16);
        values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
    }
}

__device__ inline Vec pack_bf16(const float* values) {
    int words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        words[i] = pair.x | static_cast<unsigned>(pair.y) << 16;
    }
    return {words[0], words[1], words[2], words[3]};
}

// Returns the sum over j < n of `weight(j) * *source(j)`, accumulated in FP32. A null source adds nothing.
template <typename Source, typename Weight>
__device__ inline Vec weighted_sum(int n, Source source, Weight weight) {
    constexpr int kInFlight = 8;  // How many terms a lane loads before it adds any.
    float sums[kBf16PerVec] = {};
    for (int first = 0; first < n; first += kInFlight) {
        Vec terms[kInFlight];
        unsigned present = 0;
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
            const Vec* term = first + j < n ? source(first + j) : nullptr;
            terms[j] = term ? __ldcs(term) : Vec{};
            present |= (term != nullptr) << j;
        }
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
            if (!(present >> j & 1)) continue;
            const float factor = weight(first + j);
            float values[kBf16PerVec];
            unpack_bf16(terms[j], values);
#pragma unroll
            for (int c = 0; c < kBf16PerVec; ++c) sums[c] = fmaf(factor, values[c], sums[c]);
        }
    }
    return pack_bf16(sums);
}

struct ScaledFp8 {
    Vec data;
    float scale;  // data * scale gives the values back.
};

// Casts a lane's 16 channels to e4m3. All lanes of a warp must call this, and each group of 8 lanes shares a scale.
__device__ inline ScaledFp8 warp_cast_to_fp8(Vec low, Vec high) {
    float values[kFp8PerVec];
    unpack_bf16(low, values);
    unpack_bf16(high, values + kBf16PerVec);

    float amax = kMinAmax;
#pragma unroll
    for (const float value : values) amax = fmaxf(amax, fabsf(value));
#pragma unroll
    for (int step = 1; step < kLanesPerScale; step *= 2)
        amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, step));

    const float gain = kFp8Max / amax;
    int words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float* four = values + 4 * i;
        const float4 scaled{four[0] * gain, four[1] * gain, four[2] * gain, four[3] * gain};
        words[i] = __nv_fp8x4_e4m3(scaled).__x;
    }
    return {{words[0], words[1], words[2], words[3]}, amax / kFp8Max};
}

}  // namespace epsim
