// From base-2 logarithms to the packed weights that PV takes. weights.py is the specification.
#pragma once

#include "numeric.cuh"

// Rounded to nearest, the many small weights would be lost, which sharpens every row alike. So half of them are first
// nudged by up to a half, up and down in turn. Nudges differ by row and tile: any pattern over the keys that all rows
// share would itself show in the picture.
struct Dither {
    float nudge;  // of an even key; an odd one gets the opposite

    __device__ explicit Dither(int tile) {
        u32 lane;
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));  // each time, which spares the loop a register
        const u32 bits = lane * kDitherPerLane + u32(tile) * kDitherPerTile;
        const float from_1_to_2 = __uint_as_float(bits & 0x807fffff | 0x3f800000);
        nudge = fmaf(from_1_to_2, kNudgeSpan, copysignf(kLargestNudge - 2 * kNudgeSpan, from_1_to_2));
    }

    // Whether it takes the four keys from `key` on, in the thread's first or second row.
    __device__ static constexpr bool takes(int row, int key) { return key / 4 % 2 != row; }
};

// Floats that round to 0 to 255.
__device__ inline u32 round_to_bytes(const float (&x)[4]) {
#if __CUDA_ARCH__ >= 860
    // The assembler fuses the conversions with the packing.
    u32 word = 0;
    UNROLL for (int i = 2; i >= 0; i -= 2) {
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
            : "+r"(word)
            : "r"(__float2int_rn(x[i + 1])), "r"(__float2int_rn(x[i])));
    }
    return word;
#else
    return pack_low_bytes(x[0] + kMagic, x[1] + kMagic, x[2] + kMagic, x[3] + kMagic);
#endif
}

// The crude exponential, which leaves the special function unit to the other half of the keys. An integer n, read as
// fp16, is a broken line along 2^(n / 1024 - 15). Two of these at x / 2, half an octave apart, cancel most of each
// other's error, so their product is 2^x within 2%. A subnormal float's bits are such an integer.
struct CrudeExponential {
    static constexpr float kOctave = 512 * 0x1p-149f;
    float slope, offset;
    u32 nudges;

    // For logarithms `level + (x - peak) * steepness`.
    __device__ CrudeExponential(float peak, float steepness, float level, Dither dither)
        : slope(steepness * kOctave),
          offset(__fmaf_rd(-peak, slope, fmaf(level, kOctave, (30 - kCrudeExcess) * kOctave))),
          nudges(pack_halves(dither.nudge * (1 / kCrudeGain), -dither.nudge * (1 / kCrudeGain))) {}

    __device__ u32 bytes(float a, float b, float c, float d) const {
        return __byte_perm(pair(a, b), pair(c, d), 0x6420);
    }

private:
    // Adding 1536 leaves each rounded weight in the low byte of its half.
    __device__ u32 pair(float low, float high) const {
        auto bits = [&](float x) { return __float_as_uint(__saturatef(fmaf(x, slope, offset))); };
        constexpr u32 kGains = (0x3c00 + u32(1024 * (kCrudeGain - 1))) * 0x10001;
        u32 lines = __byte_perm(bits(low), bits(high), 0x5410);
        asm("fma.rn.f16x2 %0, %0, %1, %2; fma.rn.f16x2 %0, %0, %3, %4;"
            : "+r"(lines)
            : "r"(lines + 0x02000200u), "r"(nudges), "r"(kGains), "r"(0x66006600u));
        return lines;
    }
};
