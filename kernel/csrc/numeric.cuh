// Conversions, approximations and warp reductions. NVRTC has no headers for these.
#pragma once

#include "layout.cuh"

#define UNROLL _Pragma("unroll")

constexpr u32 kWholeWarp = 0xffffffffu;

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffffu); }
__device__ inline bool is_finite(float x) { return fabsf(x) <= kFloatMax; }
__device__ inline float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// For 2^-126 <= x <= 2^126.
__device__ inline float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The low or high half of a word, as bf16 or fp16.
template <bool kBfloat = DTYPE == kBfloat16>
__device__ inline float unpack(u32 word, int half) {
    if constexpr (kBfloat) return __uint_as_float(half ? word & 0xffff0000u : word << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(word >> 16 * half)));
    return x;
}

__device__ inline float to_float(float element) { return element; }
__device__ inline float to_float(u16 element) { return unpack(element, 0); }

__device__ inline u32 pack_halves(float low, float high) {
    u32 word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

// Rounding errors must not turn a type's largest values into infinities; NaN stays NaN.
__device__ inline float limit(float x) {
    constexpr float kLargest = DTYPE == kFloat32 ? kFloatMax : DTYPE == kBfloat16 ? 0x1.fep127f : 65504.0f;
    return fabsf(x) > kLargest ? copysignf(kLargest, x) : x;
}

// Two 16-bit outputs, within `limit`.
__device__ inline u32 pack_output(float low, float high) {
    constexpr bool kBfloat = DTYPE == kBfloat16;
#if __CUDA_ARCH__ >= 900
    u32 word;
    if constexpr (kBfloat) asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    else asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
#else
    if constexpr (!kBfloat) return pack_halves(limit(low), limit(high));
    auto nearest = [](float x) {
        const u32 bits = __float_as_uint(x);
        return x == x ? bits + 0x7fffu + (bits >> 16 & 1) : bits;
    };
    return __byte_perm(nearest(limit(low)), nearest(limit(high)), 0x7632);
#endif
}

// The low bytes of four floats whose mantissas hold integers.
__device__ inline u32 pack_low_bytes(float a, float b, float c, float d) {
    return __byte_perm(__byte_perm(__float_as_uint(a), __float_as_uint(b), 0x40),
                       __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x40), 0x5410);
}

__device__ inline u32 add_bytes(u32 word, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    return sum;
}

// The bits of the larger magnitude, or of a NaN if either is one.
__device__ inline u32 max_magnitude(u32 bits, float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+r"(bits) : "f"(fabsf(x)));
    return bits;
#else
    return max(bits, __float_as_uint(x) & 0x7fffffffu);
#endif
}

// Makes the compiler assume that the registers change here.
template <int kCount>
__device__ inline void pin(u32 (&registers)[kCount]) {
    UNROLL for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int kCount>
__device__ inline void pin(float (&registers)[kCount]) {
    UNROLL for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// Over runs of kLanes neighbouring lanes.
template <int kLanes>
__device__ inline float lanes_max(float x) {
    UNROLL for (int step = 1; step < kLanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, step));
    return x;
}

template <int kLanes>
__device__ inline float lanes_sum(float x) {
    UNROLL for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
    return x;
}

// Finite mask entries must stay finite: a row of nothing but the most negative one attends to all keys alike.
__device__ inline float in_base_2(float entry) {
    return entry == -infinity() ? entry : clamp(entry * kLog2E, -3e38f, 3e38f);
}

// What a mask entry adds to a logit.
__device__ inline float mask_entry(const void* mask, int type, i64 index) {
    if (type == kAbsent) return 0.0f;
    if (type == kBool) return static_cast<const u8*>(mask)[index] ? 0.0f : -infinity();
    if (type == kFloat32) return static_cast<const float*>(mask)[index];
    const u32 bits = static_cast<const u16*>(mask)[index];
    return type == kBfloat16 ? unpack<true>(bits, 0) : unpack<false>(bits, 0);
}

// Key mask entries below this are dead.
__device__ inline float live_from(float top_entry) { return fmaxf(top_entry - kMaskedBelow, -kFloatMax); }

// One key head's row of the key mask.
struct KeyMask {
    const void* data;
    int type;
    i64 offset, stride;

    __device__ KeyMask(const Buffers& buffers, const Problem& problem, int head)
        : data(buffers.key_mask),
          type(problem.key_mask_type),
          offset(type == kAbsent ? 0 : head_offset(problem, problem.key_mask, head)),
          stride(problem.key_mask.channel) {}

    __device__ float operator[](int key) const { return mask_entry(data, type, offset + key * stride); }
};
