// From each quantized key tile to what the survey needs of it.
#pragma once

#include "survey.cuh"

static_assert(kSketchDim == 32 && QK_DIM <= THREADS && BLOCK_N <= THREADS);

struct Pooling {
    float log_mass[BLOCK_N / 32];              // of each warp's keys
    alignas(16) float value_factor[BLOCK_N];   // a key's weight in the tile, times V's scale
    alignas(16) float square_factor[BLOCK_N];  // the same with the square of that scale
    float sketch[THREADS / 32][2][kSketchDim];
    float2 sizes[THREADS / 32];
};

// A byte of V, without a conversion.
__device__ inline float byte_value(u32 word, int i) {
    return __uint_as_float(__byte_perm(word, 0x4b000000u, 0x7650 + i)) - (0x1p23f + kValueZero);
}

__device__ inline float seed_value(float seed) { return seed; }

__device__ inline float seed_value(uint4 seed) {
    const float sum = unpack<true>(seed.x, 0) + unpack<true>(seed.x, 1) + unpack<true>(seed.y, 0);
    return is_finite(unpack<true>(seed.w, 0)) ? sum * (1 / kScoreStep) : -infinity();
}

// The mean query's base-2 logit of this thread's key, mask included.
__device__ inline float mean_logit(const Buffers& buffers, const Problem& problem, int head, int number) {
    const Head& record = head_record(buffers, head);
    const KeyTile& tile = key_tiles(buffers, problem, head)[number];
    const int quarter = threadIdx.x / kQuarter;
    const float seed = seed_value(tile.seed[place_of_seed(quarter, threadIdx.x % kQuarter)]);
    if (seed == -infinity()) return seed;
    const KeyMask mask(buffers, problem, head);
    const float entry = mask.type > kBool ? mask[number * BLOCK_N + threadIdx.x] - record.top_entry : 0.0f;
    return clamp(fmaf(seed * tile.scales[quarter].k_scale, record.mean_step, entry * kLog2E), -1e30f, 1e30f);
}

// The softmax of the first BLOCK_N threads' logits.
__device__ inline float share_in_tile(float logit, Pooling& smem) {
    const float warp_top = lanes_max<32>(fmaxf(logit, -kFloatMax));
    const float log_mass = warp_top + fast_log2(lanes_sum<32>(fast_exp2(logit - warp_top)));
    if (threadIdx.x < BLOCK_N && threadIdx.x % 32 == 0) smem.log_mass[threadIdx.x / 32] = log_mass;
    __syncthreads();
    float top = -kFloatMax, sum = 0.0f;
    for (const float each : smem.log_mass) top = fmaxf(top, each);
    for (const float each : smem.log_mass) sum += fast_exp2(each - top);
    return fast_exp2(logit - top) * reciprocal(fmaxf(sum, 1.0f));
}

// The weighted mean of this thread's channel of V, and of its square.
__device__ inline float2 value_moments(const KeyTile& tile, const Pooling& smem) {
    constexpr int kPerWord = FAST ? 4 : 2;
    float2 sums = {0.0f, 0.0f};
    UNROLL for (int column = 0; column < kQuarter / kPerWord; ++column) {
        const uint4 vector = tile.v[column][row_of_channel(threadIdx.x)];
        const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
        UNROLL for (int i = 0; i < 4 * kPerWord; ++i) {
            const int quarter = i / kPerWord, key = quarter * kQuarter + column * kPerWord + i % kPerWord;
            const float x = FAST ? byte_value(words[quarter], i % 4) : unpack<false>(words[quarter], i % 2);
            sums = {fmaf(x, smem.value_factor[key], sums.x), fmaf(x * x, smem.square_factor[key], sums.y)};
        }
    }
    return sums;
}

// Sizes are in a unit that keeps the sketch within fp16: eight steps of the head's coarsest scale and channel.
__device__ inline void sketch_values(const KeyTile& tile, Head& record, bool first, Pooling& smem, TileValues& out) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, channel = threadIdx.x;
    float widest = 0.0f;
    for (int c = lane; c < HEAD_DIM; c += 32) widest = fmaxf(widest, record.out_gain[c]);
    const float per_unit = reciprocal(8 * lanes_max<32>(widest));
    float mean = 0.0f, square = 0.0f, centre = 0.0f;
    if (channel < HEAD_DIM) {
        const float gain = record.out_gain[channel] * per_unit;
        const float2 moments = value_moments(tile, smem);
        mean = moments.x * gain, square = moments.y * gain * gain;
        centre = record.out_mean[channel] * per_unit * reciprocal(top_scale(record));
    }
    smem.sketch[warp][0][lane] = mean * channel_sign(channel);
    smem.sketch[warp][1][lane] = centre * channel_sign(channel);
    const float2 sizes = {lanes_sum<32>(mean * mean), lanes_sum<32>(square)};
    if (lane == 0) smem.sizes[warp] = sizes;
    __syncthreads();
    if (warp) return;
    float coherent = 0.0f, whole = 0.0f;
    mean = centre = 0.0f;
    UNROLL for (int w = 0; w < THREADS / 32; ++w) {
        mean += smem.sketch[w][0][lane], centre += smem.sketch[w][1][lane];
        coherent += smem.sizes[w].x, whole += smem.sizes[w].y;
    }
    const u32 pair = pack_halves(mean, __shfl_xor_sync(kWholeWarp, mean, 1));
    if (lane % 2 == 0) out.sketch[lane / 2] = pair;
    if (first) record.mean_sketch[lane] = centre;
    if (lane) return;
    out.noise = kTileNoise * fmaxf(whole - coherent, 0.0f);
    out.energy = coherent + out.noise;
    out.log_range = tile.kind == kDeadTile ? -infinity() : fast_log2(clamp(tile.value_range, kTiny, kFloatMax));
}

// One block per key tile.
extern "C" __global__ void __launch_bounds__(THREADS, FAST ? 6 : 5)
    int8_attention_pool(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    __shared__ Pooling smem;
    const int head = blockIdx.x / problem.key_tiles, number = blockIdx.x % problem.key_tiles, key = threadIdx.x;
    const KeyTile& tile = key_tiles(buffers, problem, head)[number];
    Head& record = head_record(buffers, head);
    for (int member = threadIdx.x; member < problem.group; member += THREADS) {
        by_tile<Missed>(buffers, problem, problem.missed_at, head * problem.group + member)[number] = {};
        if (number == 0) in_scratch<int>(buffers, problem.totals_at)[head * problem.group + member] = 0;
    }

    const float logit = key < BLOCK_N ? mean_logit(buffers, problem, head, number) : -infinity();
    const float share = share_in_tile(logit, smem);
    if (key < BLOCK_N) {
        const QuarterScales scales = tile.scales[key / kQuarter];
        TileLogits& logits = by_tile<TileLogits>(buffers, problem, problem.logits_at, head)[number];
        logits.of_mean_query[place_of_logit(key / kQuarter, key % kQuarter)] = logit - kMassShift;
        if (key % kQuarter == 0) logits.k_scale[key / kQuarter] = scales.k_scale;
        const float log_share = scales.log_share - (FAST ? tile.share_steps[key] / kShareStepsPerOctave : 0.0f);
        const float v_scale = scales.v_scale * reciprocal(top_scale(record)) * fast_exp2(log_share);
        smem.value_factor[key] = share * v_scale;
        smem.square_factor[key] = share * v_scale * v_scale;
    }
    __syncthreads();
    TileValues& values = by_tile<TileValues>(buffers, problem, problem.values_at, head)[number];
    sketch_values(tile, record, number == 0, smem, values);
}
