// What the survey's kernels hand to each other. reference/survey.py is their specification.
#pragma once

#include "key_tiles.cuh"

constexpr int kBlockSamples = BLOCK_M / kStretch;

// What turns a tile's integer scores into logits, beside the row's own scale.
struct alignas(16) TileLogits {
    float k_scale[4];
    float of_mean_query[BLOCK_N];  // mask included, and -inf for a dead key; see place_of_logit
};

// The four keys that a thread holds of every 16 are one vector.
__device__ constexpr int place_of_logit(int quarter, int key) { return key / 4 * 16 + quarter * 4 + key % 4; }

// Averaged with the weights that the mean query gives, so that a key which every query seeks is not diluted.
struct alignas(16) TileValues {
    u32 sketch[kSketchDim / 2];  // of the mean value, in fp16
    float energy;                // the squared size expected of a row's mean value in the tile
    float noise;                 // the part of that which differs from row to row
    float log_range;             // of the loudest value; -inf if the tile is dead
};

// The weight that each sampled row of a block gives to one tile, in bf16.
struct alignas(kBlockSamples % 8 ? 8 : 16) Masses {
    u16 of[kBlockSamples];

    __device__ float operator[](int sample) const { return unpack<true>(of[sample], 0); }
};

// Of one block and tile: the mean need of the sampled rows, and the neediest one's part in it.
struct alignas(8) Seen {
    float need, largest;
};

// Of one head and tile: the need that only one sample of a block saw. In integers, whose order changes no bit.
struct alignas(16) Missed {
    u64 sum;      // over all blocks, in this tile and the two beside it
    u32 largest;  // of one block in this tile, up to a whole row's weight: loudness is no surprise

    // The part that only one sample of the whole head saw.
    __device__ float once() const { return fmaxf(2.0f * largest - sum, 0.0f); }
};

static_assert(sizeof(TileLogits) == TILE_LOGITS_BYTES && sizeof(TileValues) == kTileValuesBytes);
static_assert(sizeof(Masses) == 2 * kBlockSamples && sizeof(Seen) == kSeenBytes && sizeof(Missed) == kMissedBytes);

// A part of the scratch memory that has one entry for each key tile of each head, or of each work item.
template <typename T>
__device__ inline T* by_tile(const Buffers& buffers, const Problem& problem, i64 at, u32 owner) {
    return in_scratch<T>(buffers, at) + i64(owner) * problem.key_tiles;
}

// Most of the survey gives each job to one warp.
__device__ inline u32 warp_job() { return blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

// The needs lie where the item's list of visits will take their place. A dead tile's is negative.
__device__ inline float* needs_of(const Buffers& buffers, const Problem& problem, u32 item) {
    return reinterpret_cast<float*>(draws(buffers, problem, item));
}
