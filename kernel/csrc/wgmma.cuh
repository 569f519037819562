// Hopper's instructions: barriers, bulk copies by the TMA engine, and warpgroup matrix products.
#pragma once

#include "numeric.cuh"

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

struct Barrier {
    u64 state;

    __device__ void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    __device__ void arrive_as_warp() {
        __syncwarp();  // orders the other lanes' reads before the arrival, which electing alone does not
        asm volatile("{ .reg .pred chosen; elect.sync _|chosen, -1; @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra AGAIN; }"
                     ::"r"(shared_address(this)), "r"(parity)
                     : "memory");
    }

    // Arrives, and completes once the bytes have landed.
    __device__ void load(void* smem, const void* gmem, u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_address(smem)), "l"(gmem), "r"(bytes), "r"(shared_address(this))
                     : "memory");
    }
};

// Names an operand stored as [16-byte column][kRows rows]. With kRows = 0 one column is read twice.
template <int kRows>
__device__ inline u64 descriptor(u32 address_in_16_bytes) {
    constexpr u64 kBetweenEightRows = 8;
    return kBetweenEightRows << 32 | (address_in_16_bytes + (kRows << 16));
}

// Before a barrier, so that bulk copies and products see what this thread wrote.
__device__ inline void publish_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler does not know that the products run on, so their registers are pinned behind the wait.
template <int kLaterGroups = 0, typename Accumulators>
__device__ inline void wgmma_wait(Accumulators& accumulators) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLaterGroups) : "memory");
    pin(accumulators);
}

// For a product with N columns: its accumulators as text and as operands, and the operands that follow them.
#define D_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define D_32 D_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define D_48 D_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define D_64 D_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define D_80 D_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define D_96 D_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define D_112 D_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define D_128 D_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define EIGHT(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define OUT_16(c) EIGHT(c, 0)
#define OUT_32(c) OUT_16(c), EIGHT(c, 8)
#define OUT_48(c) OUT_32(c), EIGHT(c, 16)
#define OUT_64(c) OUT_48(c), EIGHT(c, 24)
#define OUT_80(c) OUT_64(c), EIGHT(c, 32)
#define OUT_96(c) OUT_80(c), EIGHT(c, 40)
#define OUT_112(c) OUT_96(c), EIGHT(c, 48)
#define OUT_128(c) OUT_112(c), EIGHT(c, 56)
#define AB_16 "{%8,%9,%10,%11}, %12"
#define AB_32 "{%16,%17,%18,%19}, %20"
#define AB_48 "{%24,%25,%26,%27}, %28"
#define AB_64 "{%32,%33,%34,%35}, %36"
#define AB_80 "{%40,%41,%42,%43}, %44"
#define AB_96 "{%48,%49,%50,%51}, %52"
#define AB_112 "{%56,%57,%58,%59}, %60"
#define AB_128 "{%64,%65,%66,%67}, %68"

// A product whose A operand is in registers.
#define HELD_A_WITH(n, shape, tail, c)                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n shape " {" D_##n "}, " AB_##n ", " tail ";" \
                 : OUT_##n(c)                                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define HELD_A(n, ...) HELD_A_WITH(n, __VA_ARGS__)

// Starts 64 x 128 scores as floats; the integer products then add to their bits.
__device__ inline void wgmma_seed(u32 (&d)[64], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" D_128 "}, %64, %65, 0, 1, 1, 0, 0;"
                 : OUT_128("=r")
                 : "l"(a), "l"(b));
}

__device__ inline void wgmma_scores(u32 (&d)[64], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" D_128 "}, %64, %65, 1;"
                 : OUT_128("+r")
                 : "l"(a), "l"(b));
}

__device__ inline void wgmma_sampled(u32 (&d)[32], const u32* a, u64 b, bool first) {
    if (first) HELD_A(64, "k32.s32.s8.s8", "0", "=r");
    else HELD_A(64, "k32.s32.s8.s8", "1", "+r");
}

__device__ inline void wgmma_bytes(u32 (&d)[V_DIM / 2], const u32* a, u64 b, bool first) {
    if (first) HELD_A(V_DIM, "k32.s32.u8.u8", "0", "=r");
    else HELD_A(V_DIM, "k32.s32.u8.u8", "1", "+r");
}

__device__ inline void wgmma_halves(float (&d)[V_DIM / 2], const u32* a, u64 b) {
    HELD_A(V_DIM, "k16.f32.f16.f16", "1, 1, 1, 0", "+f");
}
