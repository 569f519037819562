// What a sparse call knows of a key tile before it draws: mean keys, and a sketch of the values.
// Both are averaged with the weights that the mean query gives, so a key that every query seeks is not diluted.
#pragma once

#include "key_tiles.cuh"

constexpr int kPooledKeys = BLOCK_N / kPools;
constexpr int kSteps = QK_DIM / 32;
static_assert(kPools % 2 == 0 && kPooledKeys % 32 == 0);
static_assert(kSketchDim == 32 && kSummaryTiles == 8 && QK_DIM <= kPoolThreads);

struct alignas(16) TileSummary {
    float k_scale;
    float log_mass;  // the mean query's log2 weight of the tile; -inf if it is dead
    float energy;    // the squared size expected of a row's mean value in the tile
    float noise;     // the part of that which differs from row to row
};

// Eight tiles as the B fragments of matrix products, so that each lane loads whole vectors.
struct alignas(128) Summary {
    uint2 k[kPools / 2][kSteps][32][2];  // [pair of pools][32 channels][4 * tile + 8 channels][pool]
    u16 sketch[32][4][2];                // [4 * (channel % 8) + tile / 2][channel / 8][tile % 2]
    TileSummary tiles[kSummaryTiles];
    float pool_share[kSummaryTiles][kPools];  // of the tile's mass
};
static_assert(sizeof(Summary) == SUMMARY_BYTES);

__device__ inline int summary_count(const Problem& problem) {
    constexpr int kPerLoad = kSummariesPerLoad * kSummaryTiles;
    return (problem.key_tiles + kPerLoad - 1) / kPerLoad * kSummariesPerLoad;
}

__device__ inline Summary* summaries(const Buffers& buffers, const Problem& problem, int head) {
    return in_scratch<Summary>(buffers, problem.summaries_at) + i64(head) * summary_count(problem);
}

__device__ inline const TileSummary& summary_of(const Summary* all, int tile) {
    return all[tile / kSummaryTiles].tiles[tile % kSummaryTiles];
}
