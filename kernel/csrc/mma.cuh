// The instructions of every card from Turing on: warp matrix products, ldmatrix, and tile copies.
#pragma once

#include "numeric.cuh"

// Four blocks of 8 rows by 16 bytes; each lane names one row.
__device__ inline void load_matrices(u32 (&fragments)[4], const uint4* smem_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(u32(__cvta_generic_to_shared(smem_row)))
                 : "memory");
}

// The B fragments of 16 rows by 32 bytes.
template <int kColumns, int kRows>
__device__ inline void load_operand(u32 (&b)[4], const uint4 (&smem)[kColumns][kRows], int step, int block) {
    const int lane = threadIdx.x % 32;
    load_matrices(b, &smem[lane / 8 % 2][lane / 16 * 8 + lane % 8] + 2 * step * kRows + 16 * block);
}

// d (16 x 8) += a (16 x 8 fp16) * b (8 x 8).
__device__ inline void mma_eight_halves(float* d, const u32* a, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
}

// d (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8). Turing builds each from smaller products. Sums of fp16 are four
// floats, or two pairs of fp16.
#if __CUDA_ARCH__ >= 800
#define MMA(shape, c)                                                                             \
    asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : c(d[0]), c(d[1]), c(d[2]), c(d[3])                                                      \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define MMA_BYTES(types) MMA("m16n8k32.row.col.s32." types ".s32", "+r")

__device__ inline void mma_halves(float* d, const u32* a, const u32* b) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

__device__ inline void mma_halves(u32* d, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#else
#define MMA_BYTES(types)                                                                      \
    UNROLL for (int i = 0; i < 4; ++i)                                                        \
        asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
            : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])                                      \
            : "r"(a[i]), "r"(b[i / 2]))

__device__ inline void mma_halves(float* d, const u32* a, const u32* b) {
    UNROLL for (int i = 0; i < 2; ++i) mma_eight_halves(d, a + 2 * i, b[i]);
}

__device__ inline void mma_halves(u32* d, const u32* a, const u32* b) {
    UNROLL for (int i = 0; i < 2; ++i) {
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
            : "+r"(d[0]), "+r"(d[1])
            : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
    }
}
#endif

__device__ inline void mma_signed(u32* d, const u32* a, const u32* b) { MMA_BYTES("s8.s8"); }
__device__ inline void mma_unsigned(u32* d, const u32* a, const u32* b) { MMA_BYTES("u8.u8"); }

// kBytes on their way to shared memory, copied by the whole block while it computes.
// Turing has no asynchronous copy, so there they wait in registers.
template <int kBytes>
struct Copy {
    static constexpr int kVectors = kBytes / 16, kRounds = (kVectors + THREADS - 1) / THREADS;
    uint4* const smem;

    __device__ explicit Copy(void* destination) : smem(static_cast<uint4*>(destination) + threadIdx.x) {}

    template <typename Action>
    __device__ static void for_each_vector(Action action) {
        UNROLL for (int round = 0; round < kRounds; ++round) {
            if (round < kVectors / THREADS || round * THREADS + threadIdx.x < kVectors) action(round, round * THREADS);
        }
    }

#if __CUDA_ARCH__ >= 800
    __device__ void start(const void* source) {
        const uint4* gmem = static_cast<const uint4*>(source) + threadIdx.x;
        for_each_vector([&](int, int vector) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         ::"r"(u32(__cvta_generic_to_shared(smem)) + 16 * vector), "l"(gmem + vector)
                         : "memory");
        });
    }

    __device__ void finish() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
    uint4 held[kRounds];

    __device__ void start(const void* source) {
        const uint4* gmem = static_cast<const uint4*>(source) + threadIdx.x;
        for_each_vector([&](int round, int vector) { held[round] = __ldg(gmem + vector); });
    }

    __device__ void finish() {
        for_each_vector([&](int round, int vector) { smem[vector] = held[round]; });
    }
#endif
};
