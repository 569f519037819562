// From the tiles' needs to their chances, and to the list of those that are drawn.
//
// Drawing with chance p and weighting by 1 / p adds a relative variance of need * (1 / p - 1). For a given sum of that,
// the fewest tiles are drawn where p is a gain times the root of the need, up to 1.
#pragma once

#include "key_tiles.cuh"

__device__ inline u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x45d9f3bu;
    x = (x ^ x >> 16) * 0x45d9f3bu;
    return x ^ x >> 16;
}

// Uniform in [0, 1), and spread evenly over each aligned run of 2^n tiles: a bit here depends only on the bits below
// it. A tile's number does not depend on any chance, so like inputs, such as CFG's two prompts, get like draws.
__device__ inline float random_number(u32 key, int tile) {
    u32 x = __brev(tile) + key;
    UNROLL for (int round = 1; round <= 4; ++round) x ^= x * (mix(key + round) & ~1u);
    return float(x >> 8) * 0x1p-24f;
}

// The whole block works them out, and every thread gets the same answer.
struct Chances {
    const float* needs;
    const int tiles;
    float floor, per_largest, gain;
    int best = 0;  // always drawn, so that no row is left without weight

    __device__ Chances(const float* needs, int tiles, float tolerance, float density) : needs(needs), tiles(tiles) {
        const int lane = threadIdx.x % 32;
        float largest = -2.0f, roots = 0.0f, alive = 0.0f;
        for (int tile = lane; tile < tiles; tile += 32) {
            if (needs[tile] > largest) largest = needs[tile], best = tile;
            roots += root(needs[tile]), alive += needs[tile] >= 0.0f;
        }
        const float top = lanes_max<32>(largest);
        best = -lanes_max<32>(largest == top ? -best : -tiles);
        alive = lanes_sum<32>(alive);
        const bool known = top >= kTiny;
        floor = known ? kChanceFloor * lanes_sum<32>(roots) * reciprocal(alive) : 1.0f;
        per_largest = reciprocal(root(top) + floor);

        // Each lane tries one gain, so a round does five bisections.
        static_assert(kBisections % 5 == 0);
        float low = kLeastLogGain, step = kMostLogGain - kLeastLogGain, drawn;
#pragma unroll 1
        for (int round = 0; round < kBisections / 5; ++round) {
            step /= 32;
            gain = fast_exp2(fmaf(lane + 1, step, low));
            const float2 sums = drawn_and_variance();
            const bool enough = density > 0.0f ? sums.x >= density * alive : sums.y <= kWorstRowSlack * tolerance * tolerance;
            const int first = __ffs(__ballot_sync(kWholeWarp, enough || lane == 31)) - 1;
            low = fmaf(first, step, low), drawn = __shfl_sync(kWholeWarp, sums.x, first);
        }
        gain = density == 0.0f && (!known || drawn > kDenseFrom * alive) ? infinity() : fast_exp2(low + step);
    }

    __device__ float operator[](int tile) const {
        const float need = needs[tile], chance = fminf(gain * ((root(need) + floor) * per_largest), 1.0f);
        return tile == best ? 1.0f : need < 0.0f ? 0.0f : chance;
    }

private:
    __device__ static float root(float x) {
        asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(fmaxf(x, 0.0f)));
        return x;
    }

    __device__ float2 drawn_and_variance() const {
        __shared__ float2 smem[THREADS / 32][32];
        float2 sums = {0.0f, 0.0f};
#pragma unroll 4
        for (int tile = threadIdx.x / 32; tile < tiles; tile += THREADS / 32) {
            const float chance = (*this)[tile], excess = reciprocal(fmaxf(chance, kTiny)) - 1.0f;
            sums = {sums.x + chance, fmaf(fmaxf(needs[tile], 0.0f), excess, sums.y)};
        }
        __syncthreads();
        smem[threadIdx.x / 32][threadIdx.x % 32] = sums;
        __syncthreads();
        sums = {0.0f, 0.0f};
        for (const auto& of_warp : smem) sums = {sums.x + of_warp[threadIdx.x % 32].x, sums.y + of_warp[threadIdx.x % 32].y};
        return sums;
    }
};

__device__ inline void draw(const Buffers& buffers, const Problem& problem, u32 index, const WorkItem& item,
                            const float* needs) {
    const Chances chances(needs, problem.key_tiles, buffers.tolerance, buffers.fixed_density);
    if (threadIdx.x >= 32) return;
    const u32 head = flat_head(problem, item.query_head) % (problem.kv_heads * problem.group);
    const u32 key = mix(mix(mix(mix(u32(buffers.seed)) + u32(buffers.seed >> 32)) + head) + item.first_query / BLOCK_M);
    Visit* list = draws(buffers, problem, index);
    int count = 0;
    for (int first = 0; first < problem.key_tiles; first += 32) {
        const int tile = first + threadIdx.x;
        const float chance = tile < problem.key_tiles ? chances[tile] : 0.0f;
        // The chance is rounded before the draw, so the weight is exactly its inverse.
        const float level = clamp(rintf(-kLevelsPerOctave * fast_log2(chance)), 0.0f, kMostLevels);
        const bool drawn = chance > 0.0f && random_number(key, tile) < fast_exp2(level * (-1 / kLevelsPerOctave));
        const u32 ballot = __ballot_sync(kWholeWarp, drawn);
        if (drawn) list[count + __popc(ballot & (1u << threadIdx.x) - 1)] = Visit(tile, level);
        count += __popc(ballot);
    }
    if (threadIdx.x == 0) {
        in_scratch<int>(buffers, problem.counts_at)[index] = count;
        atomicAdd(in_scratch<int>(buffers, problem.totals_at) + item.query_head, count);
    }
}
