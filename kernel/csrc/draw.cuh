// From the tiles' needs to their chances, and to the list of those that are drawn. draw.py has the reasoning.
#pragma once

#include "key_tiles.cuh"

__device__ inline u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x45d9f3bu;
    x = (x ^ x >> 16) * 0x45d9f3bu;
    return x ^ x >> 16;
}

// Uniform in [0, 1), and spread evenly over every run of tiles.
struct RandomNumbers {
    u32 key, turn;

    __device__ RandomNumbers(u64 seed, u32 step, u32 head, u32 block)
        : key(mix(mix(mix(mix(u32(seed)) + u32(seed >> 32)) + head) + block)), turn(step * kGoldenStep) {}

    // Each round lets a bit depend only on the bits below it.
    __device__ float operator[](int tile) const {
        u32 x = __brev(tile) + key;
        UNROLL for (int round = 1; round <= 4; ++round) x ^= x * (mix(key + round) & ~1u);
        return float((x + turn) >> 8) * 0x1p-24f;
    }
};

// One warp works them out, and every lane gets the same answer.
struct Chances {
    const float* needs;
    const int tiles;
    float floor, gain;
    int best = 0;  // always drawn, so that no row is left without weight

    __device__ Chances(const float* needs, int tiles, float tolerance, float density) : needs(needs), tiles(tiles) {
        float largest = -2.0f, roots = 0.0f, alive = 0.0f;
        for (int tile = threadIdx.x; tile < tiles; tile += 32) {
            if (needs[tile] > largest) largest = needs[tile], best = tile;
            roots += root(needs[tile]), alive += needs[tile] >= 0.0f;
        }
        const float top = lanes_max<32>(largest);
        best = -lanes_max<32>(largest == top ? -best : -tiles);
        alive = lanes_sum<32>(alive);
        const bool known = top >= kTiny;
        floor = known ? kChanceFloor * lanes_sum<32>(roots) * reciprocal(alive) : 1.0f;
        if (density > 0.0f) {
            find_gain(density * alive, reciprocal(root(top) + floor));
        } else {
            gain = fmaxf(root(alive) * (1 / kEvenSpending), 1.0f) * reciprocal(tolerance);
            gain *= fmaxf(variance() * reciprocal(kWorstRowSlack * tolerance * tolerance), 1.0f);
            if (!known || drawn() > kDenseFrom * alive) gain = infinity();
        }
    }

    __device__ float operator[](int tile) const {
        const float need = needs[tile];
        return tile == best ? 1.0f : need < 0.0f ? 0.0f : fminf(gain * (root(need) + floor), 1.0f);
    }

private:
    __device__ static float root(float x) {
        asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(fmaxf(x, 0.0f)));
        return x;
    }

    template <typename Term>
    __device__ float sum(Term term) const {
        float own = 0.0f;
        for (int tile = threadIdx.x; tile < tiles; tile += 32) own += term(fmaxf(needs[tile], 0.0f), (*this)[tile]);
        return lanes_sum<32>(own);
    }

    __device__ float drawn() const {
        return sum([](float, float chance) { return chance; });
    }

    __device__ float variance() const {
        return sum([](float need, float chance) { return need * (reciprocal(fmaxf(chance, kTiny)) - 1.0f); });
    }

    __device__ void find_gain(float wanted, float unit) {
        float low = kLeastLogGain, high = kMostLogGain;
#pragma unroll 1
        for (int i = 0; i < kBisections; ++i) {
            const float middle = (low + high) / 2;
            gain = unit * fast_exp2(middle);
            if (drawn() >= wanted) high = middle;
            else low = middle;
        }
        gain = unit * fast_exp2(high);
    }
};

__device__ inline void draw(const Buffers& buffers, const Problem& problem, u32 index, const WorkItem& item,
                            const float* needs) {
    if (threadIdx.x >= 32) return;
    const Chances chances(needs, problem.key_tiles, buffers.tolerance, buffers.fixed_density);
    const u32 head = flat_head(problem, item.query_head) % (problem.kv_heads * problem.group);
    const RandomNumbers random(buffers.seed, buffers.step, head, item.first_query / BLOCK_M);
    Visit* list = draws(buffers, problem, index);
    int count = 0;
    for (int first = 0; first < problem.key_tiles; first += 32) {
        const int tile = first + threadIdx.x;
        const float chance = tile < problem.key_tiles ? chances[tile] : 0.0f;
        // The chance is rounded before the draw, so the weight is exactly its inverse.
        const float level = clamp(rintf(-kLevelsPerOctave * fast_log2(chance)), 0.0f, kMostLevels);
        const bool drawn = chance > 0.0f && random[tile] < fast_exp2(level * (-1 / kLevelsPerOctave));
        const u32 ballot = __ballot_sync(kWholeWarp, drawn);
        if (drawn) list[count + __popc(ballot & (1u << threadIdx.x) - 1)] = Visit(tile, level);
        count += __popc(ballot);
    }
    if (threadIdx.x == 0) {
        in_scratch<int>(buffers, problem.counts_at)[index] = count;
        atomicAdd(in_scratch<int>(buffers, problem.totals_at) + item.query_head, count);
    }
}
