// From the tiles' needs to their chances, and to the list of those that are drawn. reference/draw.py has the reasoning.
#pragma once

#include "random_numbers.cuh"
#include "survey.cuh"

// The mean over all random numbers of a weight that fades from 1 to 0.
__device__ inline float faded_chance(float reach) {
    const float fade = kFade * reach, beyond = fmaxf(reach - 1.0f, 0.0f);
    return reach - 0.5f * (fade + beyond * beyond * reciprocal(fade));
}

// Of a tile whose random number is below its reach. Its mean over all random numbers is 1.
__device__ inline float weight_of(float reach, float number) {
    return clamp((reach - number) * reciprocal(kFade * reach), kLightest, 1.0f) * reciprocal(faded_chance(reach));
}

// Of weight_of over all random numbers, with 0 where the tile is not drawn.
__device__ inline float weight_variance(float reach) {
    const float fade = kFade * reach, beyond = fmaxf(reach - 1.0f, 0.0f) * reciprocal(fade);
    const float mean = faded_chance(reach), mean_square = reach - fade * (1.0f / 3) * (2.0f + beyond * beyond * beyond);
    return reach < kFullReach ? mean_square * reciprocal(mean * mean) - 1.0f : 0.0f;
}

// One warp works them out, and every lane gets the same answer.
struct Chances {
    const float* needs;
    const Missed* missed;
    const int tiles;
    const float per_step;  // of the missed need
    float floor, gain;
    int best = 0;  // always drawn, so that no row is left without weight

    __device__ Chances(const Buffers& buffers, const Problem& problem, u32 index, const WorkItem& item)
        : needs(needs_of(buffers, problem, index)),
          missed(by_tile<Missed>(buffers, problem, problem.missed_at, item.query_head)),
          tiles(problem.key_tiles),
          per_step(reciprocal(kMissedSteps * query_blocks(problem))) {
        float largest = -2.0f, once = 0.0f, alive = 0.0f, unseen = 0.0f;
#pragma unroll 4
        for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) {
            if (needs[tile] > largest) largest = needs[tile], best = tile;
            once += missed[tile].once(), alive += needs[tile] >= 0.0f, unseen += is_unseen(tile);
        }
        best = -lanes_max<32>(largest == lanes_max<32>(largest) ? -best : -tiles);
        alive = lanes_sum<32>(alive);
        floor = kChanceFloor * reciprocal(alive);
        if (buffers.fixed_density > 0.0f) {
            gain = kLeastGain;
            raise_gain([&] { return drawn() >= buffers.fixed_density * alive; });
            return;
        }
        const float tolerance = buffers.tolerance, worth = in_scratch<float>(buffers, problem.worths_at)[index];
        gain = fmaxf(root(alive) * (1 / kSpending), 1.0f) * reciprocal(fmaxf(tolerance, kLeastTolerance));
        const float unforeseen = lanes_sum<32>(once) * per_step * reciprocal(fmaxf(lanes_sum<32>(unseen), 1.0f));
        raise_gain([&] { return worth * variance(unforeseen) <= tolerance * tolerance; });
        if (tolerance < kLeastTolerance || drawn() > kDenseFrom * alive) gain = infinity();
    }

    // The tile's chance, which goes on past 1 until its weight no longer fades.
    __device__ float reach(int tile) const {
        const float need = needs[tile];
        const float reach = gain * (root(need) + floor + gain * (kMissedWeight * per_step * __ldg(&missed[tile].sum)));
        return tile == best ? kFullReach : need < 0.0f ? 0.0f : fmaxf(fminf(reach, kFullReach), kLeastChance);
    }

private:
    __device__ static float root(float x) {
        asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(fmaxf(x, 0.0f)));
        return x;
    }

    __device__ bool is_unseen(int tile) const { return needs[tile] >= 0.0f && !__ldg(&missed[tile].sum); }

    template <typename Term>
    __device__ float sum(Term term) const {
        float own = 0.0f;
#pragma unroll 4
        for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) own += term(tile, reach(tile));
        return lanes_sum<32>(own);
    }

    __device__ float drawn() const {
        return sum([](int, float reach) { return fminf(reach, 1.0f); });
    }

    __device__ float variance(float unforeseen) const {
        return sum([&](int tile, float reach) {
            if (needs[tile] < 0.0f) return 0.0f;
            return needs[tile] * weight_variance(reach) + is_unseen(tile) * unforeseen * fmaxf(1.0f - reach, 0.0f);
        });
    }

    // To the least gain that is enough.
    template <typename Test>
    __device__ void raise_gain(Test is_enough) {
        if (is_enough()) return;
        const float start = gain;
        float low = 0.0f, high = kGainOctaves;
#pragma unroll 1
        for (int i = 0; i < kBisections; ++i) {
            const float middle = (low + high) / 2;
            gain = start * fast_exp2(middle);
            if (is_enough()) high = middle;
            else low = middle;
        }
        gain = start * fast_exp2(high);
    }
};

// One warp per work item.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    int8_attention_draw(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    const u32 index = warp_job(), lane = threadIdx.x % 32;
    if (index >= work_items(problem)) return;
    const WorkItem item(problem, index);
    const Chances chances(buffers, problem, index, item);
    const RandomNumbers random(buffers, problem, item.query_head);
    int count = 0;
    for (int first = 0; first < problem.key_tiles; first += 32) {
        const int tile = first + lane;
        const float reach = tile < problem.key_tiles ? chances.reach(tile) : 0.0f;
        const float number = random.of_tile(item.first_query / BLOCK_M, tile);
        const bool drawn = number < reach;
        const int level = __float2int_rn(kLevelsPerOctave * fast_log2(weight_of(reach, number)));
        const u32 ballot = __ballot_sync(kWholeWarp, drawn);
        __syncwarp();  // the list overwrites needs that other lanes have read
        if (drawn) draws(buffers, problem, index)[count + __popc(ballot & (1u << lane) - 1)] = Visit(tile, level);
        count += __popc(ballot);
    }
    if (lane) return;
    in_scratch<int>(buffers, problem.counts_at)[index] = count;
    atomicAdd(in_scratch<int>(buffers, problem.totals_at) + item.query_head, count);
}
