// From the sampled rows' masses to what leaving out a tile would cost a block of queries:
//
//   seen[block][tile] = the mean over its samples of (mass / the row's total * the tile's loudness)^2
//   need = seen, with shares of what the neighbouring blocks and tiles saw
//   missed[tile] = the mean over all blocks of the need that only one sample saw, in or beside the tile
#pragma once

#include "survey.cuh"

// How far a tile's values stand out from the typical tile's, squared.
struct Loudness {
    float typical = 0.0f, alive = 0.0f;

    __device__ Loudness(const TileValues* values, int tiles) {
#pragma unroll 4
        for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) {
            if (is_finite(values[tile].log_range)) typical += values[tile].log_range, alive += 1.0f;
        }
        alive = lanes_sum<32>(alive);
        typical = lanes_sum<32>(typical) / alive;
    }

    __device__ float operator()(float log_range) const {
        return fast_exp2(2 * clamp(log_range - typical, 0.0f, kLoudest));
    }
};

// A sampled row's mass as a share of its total. Where that is out of range, every tile counts as all of it.
struct Shares {
    float inverse_total[kBlockSamples] = {};

    __device__ Shares(const Masses* masses, int tiles) {
#pragma unroll 2
        for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) {
            const Masses mass = masses[tile];
            UNROLL for (int s = 0; s < kBlockSamples; ++s) inverse_total[s] += fminf(mass[s], kLargestMass);
        }
        for (float& each : inverse_total) {
            const float total = lanes_sum<32>(each);
            each = total < kLeastTotal ? infinity() : reciprocal(total);
        }
    }

    __device__ float operator()(const Masses& mass, int s) const { return fminf(mass[s] * inverse_total[s], 1.0f); }
};

// The size of a block's results, estimated from the sketches, and with it the relative variance of one unit of need.
struct Worth {
    float away[kSketchDim] = {}, noise = 0.0f, energy = 0.0f;

    __device__ void add(const TileValues& tile, float share, float square, float loudness) {
        UNROLL for (int c = 0; c < kSketchDim; ++c) away[c] += share * unpack<false>(tile.sketch[c / 2], c % 2);
        noise = fmaf(square, tile.noise, noise), energy = fmaf(tile.energy, reciprocal(loudness), energy);
    }

    __device__ float result(const Head& record, float alive) const {
        float distance = lanes_sum<32>(energy) / alive, size = lanes_sum<32>(noise);
        UNROLL for (int c = 0; c < kSketchDim; ++c) {
            const float from_mean = lanes_sum<32>(away[c]), whole = from_mean + record.mean_sketch[c];
            distance = fmaf(from_mean, from_mean, distance), size = fmaf(whole, whole, size);
        }
        return distance * reciprocal(fmaxf(size, kTiny));
    }
};

// One warp per work item.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    int8_attention_weigh(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    const u32 index = warp_job();
    if (index >= work_items(problem)) return;
    const WorkItem item(problem, index);
    const TileValues* values = by_tile<TileValues>(buffers, problem, problem.values_at, item.head);
    const Masses* masses = by_tile<Masses>(buffers, problem, problem.masses_at, index);
    const Loudness loudness(values, problem.key_tiles);
    const Shares shares(masses, problem.key_tiles);
    Worth worth;
#pragma unroll 1
    for (int tile = threadIdx.x % 32; tile < problem.key_tiles; tile += 32) {
        const TileValues value = values[tile];
        const Masses mass = masses[tile];
        float sum = 0.0f, squares = 0.0f, largest = 0.0f;
        UNROLL for (int s = 0; s < kBlockSamples; ++s) {
            const float share = shares(mass, s);
            sum += share, squares = fmaf(share, share, squares), largest = fmaxf(largest, share);
        }
        const float loud = loudness(value.log_range), factor = loud / kBlockSamples;
        worth.add(value, sum / kBlockSamples, squares / kBlockSamples, loud);
        by_tile<Seen>(buffers, problem, problem.seen_at, index)[tile] = {squares * factor, largest * largest * factor};
    }
    const float result = worth.result(head_record(buffers, item.head), loudness.alive);
    if (threadIdx.x % 32 == 0) in_scratch<float>(buffers, problem.worths_at)[index] = result;
}

// One warp per work item.
extern "C" __global__ void __launch_bounds__(THREADS)
    int8_attention_spread(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    const u32 index = warp_job();
    const int tiles = problem.key_tiles;
    if (index >= work_items(problem)) return;
    const WorkItem item(problem, index);
    const Seen* own = by_tile<Seen>(buffers, problem, problem.seen_at, index);
    auto seen = [&](int blocks_on, int tile) {
        const bool inside = u32(item.first_query / BLOCK_M + blocks_on) < query_blocks(problem) && u32(tile) < tiles;
        return inside ? __ldg(&own[blocks_on * tiles + tile].need) : 0.0f;
    };
    // A neighbouring block looks as much further on as it stands.
    constexpr int kShift = (BLOCK_M + BLOCK_N / 2) / BLOCK_N;
    auto shared = [&](int tile) {
        return seen(0, tile) + kNextBlock * (seen(1, tile + kShift) + seen(-1, tile - kShift));
    };
    const TileValues* values = by_tile<TileValues>(buffers, problem, problem.values_at, item.head);
    Missed* missed = by_tile<Missed>(buffers, problem, problem.missed_at, item.query_head);
#pragma unroll 2
    for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) {
        const float need = shared(tile) + kNextTile * (shared(tile - 1) + shared(tile + 1));
        needs_of(buffers, problem, index)[tile] = is_finite(values[tile].log_range) ? need : -1.0f;
        const float largest = own[tile].largest;
        const u32 alone = __saturatef(largest - kAlone * (shared(tile) - largest)) * kMissedSteps;
        if (!alone) continue;
        atomicMax(&missed[tile].largest, min(alone, u32(kMissedSteps / kBlockSamples)));
        for (int near = max(tile - 1, 0); near < min(tile + 2, tiles); ++near) atomicAdd(&missed[near].sum, u64(alone));
    }
}
