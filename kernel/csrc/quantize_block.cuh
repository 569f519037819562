// What every block of the quantization pass has: shared state, loads in any strides, and the keys that are alive.
#pragma once

#include "conditioning.cuh"

struct Block {
    Conditioning conditioning;
    u32 largest[4];  // the bits of a non-negative float per quarter of the tile
    u32 alive[4];
};

// kWords pairs of channels, from `channel` on; zeros past the head dim.
template <int kWords>
__device__ inline void load_channels(u32 (&words)[kWords], const u16* row, int channel, i64 stride) {
    if constexpr (ALIGNED) {
        if (channel >= HEAD_DIM) return;
        const void* source = row + channel;
        if constexpr (kWords == 4) *reinterpret_cast<uint4*>(words) = __ldg(static_cast<const uint4*>(source));
        else if constexpr (kWords == 2) *reinterpret_cast<uint2*>(words) = __ldg(static_cast<const uint2*>(source));
        else words[0] = __ldg(static_cast<const u32*>(source));
    } else {
        // Rare, so small rather than fast: each element is shifted in from the top.
#pragma unroll 1
        for (int c = channel; c < channel + 2 * kWords; ++c) {
            const u32 element = c < HEAD_DIM ? row[c * stride] : 0;
            UNROLL for (int i = 0; i + 1 < kWords; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 16);
            words[kWords - 1] = __funnelshift_r(words[kWords - 1], element, 16);
        }
    }
}

// Notes in shared memory which keys of the tile are alive, one per thread. Gives this thread's mask entry, 0 if dead.
__device__ inline float find_alive(const Buffers& buffers, const Problem& problem, int head, int tile, Block& smem) {
    const KeyMask mask(buffers, problem, head);
    const int key = tile * BLOCK_N + threadIdx.x;
    const float entry = mask[min(key, problem.keys - 1)];
    const bool alive = key < problem.keys && (mask.type == kNoMask || entry >= head_record(buffers, head).live_from);
    const u32 bits = __ballot_sync(kWholeWarp, alive) >> threadIdx.x % 32;
    if (threadIdx.x % kQuarter == 0) smem.alive[threadIdx.x / kQuarter] = bits & kWholeWarp >> (32 - kQuarter);
    return alive ? entry : 0.0f;
}
