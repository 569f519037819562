// From base-2 logarithms to the packed weights that PV takes. weights.py is the specification.
#pragma once

#include "numeric.cuh"

// The fraction from which the weight of a quarter's `key`th key rounds up. At one half throughout, the many small
// weights would be lost, which sharpens every row alike. So a quarter of the keys round up early, in even steps, and
// enough others never do to make up for it.
__device__ constexpr float threshold(int key) {
    const int place = key % 8, rank = key / 8 * 2 + key % 2;
    if (place < 2) return (rank ? rank + 0.5f : 0.25f) / kQuarter;
    return place < 4 && rank < 3 * kQuarter / 16 ? 1.0f : 0.5f;
}

// Two floats from 0 to 255 as bytes. The `last` two go below the low two of `above`.
__device__ inline u32 push_bytes(float low, float high, bool down, bool last, u32 above) {
#if __CUDA_ARCH__ >= 860
    // The assembler fuses both conversions with the packing.
    auto whole = [&](float x) { return down ? __float2int_rz(x) : __float2int_rn(x); };
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(whole(high)), "r"(whole(low)));
    return above;
#else
    auto whole = [&](float x) { return __float_as_uint(down ? __fadd_rd(x, kMagic) : x + kMagic); };
    const u32 pair = __byte_perm(whole(low), whole(high), 0x40);
    return last ? __byte_perm(pair, above, 0x5410) : pair;
#endif
}

// The weights of keys `first` to `first + 3` of a quarter.
__device__ inline u32 round_to_bytes(const float (&weight)[4], int first) {
    auto pair = [&](int i, u32 above) {
        const bool down = threshold(first + i) == 1.0f;
        auto nudged = [&](int j) {
            const float nudge = (down ? 1.0f : 0.5f) - threshold(first + j);
            return nudge == 0.0f ? weight[j] : weight[j] + nudge;
        };
        return push_bytes(nudged(i), nudged(i + 1), down, i == 0, above);
    };
    return pair(0, pair(2, 0));
}

// The crude exponential, which leaves the special function unit to the other half of the keys. An integer n, read as
// fp16, is a broken line along 2^(n / 1024 - 15). Two of these at x / 2, half an octave apart, cancel most of each
// other's error, so their product is 2^x within 2%. A subnormal float's bits are such an integer.
struct CrudeExponential {
    static constexpr float kOctave = 512 * 0x1p-149f;
    float slope, offset;

    // For logarithms `level + (x - peak) * slope`.
    __device__ CrudeExponential(float peak, float steepness, float level)
        : slope(steepness * kOctave), offset(__fmaf_rd(-peak, slope, fmaf(level, kOctave, (30 - kCrudeExcess) * kOctave))) {}

    __device__ u32 bytes(float a, float b, float c, float d) const { return __byte_perm(pair(a, b), pair(c, d), 0x6420); }

private:
    // Adding 1024 leaves each rounded product in the low byte of its half.
    __device__ u32 pair(float low, float high) const {
        auto bits = [&](float x) { return __float_as_uint(__saturatef(fmaf(x, slope, offset))); };
        u32 lines = __byte_perm(bits(low), bits(high), 0x5410);
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(lines) : "r"(lines + 0x02000200u), "r"(0x64006400u));
        return lines;
    }
};
