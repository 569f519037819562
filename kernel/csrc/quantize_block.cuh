// What every block of the quantization pass has: shared state, loads in any strides, and the keys that are alive.
#pragma once

#include "conditioning.cuh"

struct Block {
    Conditioning conditioning;
    u32 largest[4];  // the bits of a non-negative float per quarter of the tile
    u32 alive[4];
    alignas(16) u32 value_range[BLOCK_N];  // the bits of each key's largest value; 0 if it is dead
};

// kCount neighbouring channels of a row as they lie in memory; zeros past the head dim.
template <int kCount>
struct RawChannels {
    static constexpr int kPerWord = 4 / sizeof(Element), kWords = kCount / kPerWord;
    alignas(kWords < 4 ? 4 * kWords : 16) u32 words[kWords] = {};

    __device__ void load(const Element* row, int channel, i64 stride) {
        if constexpr (ALIGNED) {
            if (channel >= HEAD_DIM) return;
            if constexpr (kWords == 1) copy<u32>(row + channel);
            else if constexpr (kWords == 2) copy<uint2>(row + channel);
            else copy<uint4>(row + channel);
        } else {
            // Rare, so small rather than fast: each element is shifted in from the top.
#pragma unroll 1
            for (int c = channel; c < channel + kCount; ++c) {
                const Element element = c < HEAD_DIM ? row[c * stride] : 0;
                shift<32 / kPerWord>(kPerWord == 1 ? __float_as_uint(element) : u32(element));
            }
        }
    }

    __device__ float operator[](int i) const {
        return kPerWord == 1 ? __uint_as_float(words[i % kWords]) : unpack(words[i / 2], i % 2);
    }

    __device__ void drop_two() {
        UNROLL for (int i = 0; i + 2 / kPerWord < kWords; ++i) words[i] = words[i + 2 / kPerWord];
    }

private:
    template <typename Vector>
    __device__ void copy(const void* source) {
        UNROLL for (int i = 0; i < sizeof(words) / sizeof(Vector); ++i) {
            reinterpret_cast<Vector*>(words)[i] = __ldg(static_cast<const Vector*>(source) + i);
        }
    }

    template <int kBits>
    __device__ void shift(u32 incoming) {
        UNROLL for (int i = 0; i + 1 < kWords; ++i) words[i] = __funnelshift_rc(words[i], words[i + 1], kBits);
        words[kWords - 1] = __funnelshift_rc(words[kWords - 1], incoming, kBits);
    }
};

// Notes in shared memory which keys of the tile are alive, one per thread. Gives this thread's mask entry, 0 if dead.
__device__ inline float find_alive(const Buffers& buffers, const Problem& problem, int head, int tile, Block& smem) {
    const KeyMask mask(buffers, problem, head);
    const int key = tile * BLOCK_N + threadIdx.x;
    const float entry = mask[min(key, problem.keys - 1)];
    const bool alive =
        key < problem.keys && (mask.type == kAbsent || entry >= live_from(head_record(buffers, head).top_entry));
    const u32 bits = __ballot_sync(kWholeWarp, alive) >> threadIdx.x % 32;
    if (threadIdx.x % kQuarter == 0) smem.alive[threadIdx.x / kQuarter] = bits & kWholeWarp >> (32 - kQuarter);
    return alive ? entry : 0.0f;
}
