// The random numbers of a sparse call. reference/random_numbers.py is their specification.
#pragma once

#include "numeric.cuh"

__device__ inline u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x45d9f3bu;
    x = (x ^ x >> 16) * 0x45d9f3bu;
    return x ^ x >> 16;
}

// Those of one head, wherever it stands in the batch.
struct RandomNumbers {
    u32 head_key, turn;

    __device__ RandomNumbers(const Buffers& buffers, const Problem& problem, int query_head)
        : head_key(mix(mix(mix(u32(buffers.seed)) + u32(buffers.seed >> 32)) +
                       flat_head(problem, query_head) % (problem.kv_heads * problem.group))),
          turn(buffers.step * u32(kGoldenStep)) {}

    // Uniform in [0, 1), and spread evenly over runs of tiles and of blocks. A round's bits depend only on those below.
    __device__ float of_tile(u32 block, int tile) const {
        const u32 key = mix(head_key);
        u32 x = __brev(tile) + key;
        UNROLL for (int round = 1; round <= 4; ++round) x ^= x * (mix(key + round) & ~1u);
        x += block * (kBlockStep + (mix(key) >> 4)) + turn;
        return float(min(x, ~x) >> 7) * 0x1p-24f;
    }

    __device__ int row_of_stretch(u32 stretch) const {
        return u64(mix(~head_key + stretch) + turn) * kStretch >> 32;
    }
};
