// From each quantized key tile to its summary.
#pragma once

#include "summary.cuh"

struct Pooling {
    float log_mass[BLOCK_N / 32];  // of each warp's keys
    alignas(16) float key_factor[BLOCK_N];  // a key's weight in its pool, times its scale over the tile's
    alignas(16) float value_factor[BLOCK_N];  // its weight in the tile, times V's scale
    alignas(16) float square_factor[BLOCK_N];  // the same with the square of that scale
    float sketch[kPoolThreads / 32][2][kSketchDim];
    float2 sizes[kPoolThreads / 32];
};

// A byte, counted from `kZero`, without a conversion.
template <int kZero>
__device__ inline float byte_value(u32 word, int i) {
    return __uint_as_float(__byte_perm(word, 0x4b000000u, 0x7650 + i)) - (0x1p23f + kZero);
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
    const float entry = mask.type > kBool ? mask[number * BLOCK_N + threadIdx.x] - record.live_from : 0.0f;
    return clamp(fmaf(seed * tile.scales[quarter].k_scale, record.mean_step, entry * kLog2E), -1e30f, 1e30f);
}

// Threads take four channels of one pool each.
__device__ inline void pool_keys(const KeyTile& tile, const Pooling& smem, Summary& out, int place) {
    const int pool = threadIdx.x / (QK_DIM / 4), word = threadIdx.x % (QK_DIM / 4);
    if (pool >= kPools) return;
    float mean[4] = {};
    UNROLL for (int i = 0; i < kPooledKeys; ++i) {
        const int row = row_of_key(pool * (kPooledKeys / kQuarter) + i / kQuarter, i % kQuarter);
        const u32 bytes = reinterpret_cast<const u32*>(&tile.k[word / 4][row])[word % 4] ^ 0x80808080u;
        const float factor = smem.key_factor[pool * kPooledKeys + i];
        UNROLL for (int c = 0; c < 4; ++c) mean[c] = fmaf(byte_value<128>(bytes, c), factor, mean[c]);
    }
    reinterpret_cast<u32*>(&out.k[pool / 2][word / 8][4 * place + word % 8 / 2][pool % 2])[word % 2] =
        pack_low_bytes(mean[0] + kMagic, mean[1] + kMagic, mean[2] + kMagic, mean[3] + kMagic);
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
            const float x = FAST ? byte_value<kValueZero>(words[quarter], i % 4) : unpack<false>(words[quarter], i % 2);
            sums = {fmaf(x, smem.value_factor[key], sums.x), fmaf(x * x, smem.square_factor[key], sums.y)};
        }
    }
    return sums;
}

// Sizes are in a unit that keeps the sketch within fp16: eight steps of the head's coarsest scale and channel.
__device__ inline void sketch_values(const KeyTile& tile, Head& record, bool first, Pooling& smem, Summary& out,
                                     int place) {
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
    UNROLL for (int w = 0; w < kPoolThreads / 32; ++w) {
        mean += smem.sketch[w][0][lane], centre += smem.sketch[w][1][lane];
        coherent += smem.sizes[w].x, whole += smem.sizes[w].y;
    }
    out.sketch[4 * (lane % 8) + place / 2][lane / 8][place % 2] = pack_halves(mean, 0.0f);
    if (first) record.mean_sketch[lane] = centre;
    if (lane) return;
    const float noise = kTileNoise * fmaxf(whole - coherent, 0.0f);
    out.tiles[place].energy = coherent + noise, out.tiles[place].noise = noise;
}

// One block per key tile. Those that fill the last summaries repeat the last tile, and call it dead.
extern "C" __global__ void __launch_bounds__(kPoolThreads, FAST ? 6 : 5)
    int8_attention_pool(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    __shared__ Pooling smem;
    const int padded = summary_count(problem) * kSummaryTiles, head = blockIdx.x / padded, number = blockIdx.x % padded;
    const int place = number % kSummaryTiles, key = threadIdx.x;
    const KeyTile& tile = key_tiles(buffers, problem, head)[min(number, problem.key_tiles - 1)];
    Summary& out = summaries(buffers, problem, head)[number / kSummaryTiles];
    Head& record = head_record(buffers, head);
    for (int member = threadIdx.x; number == 0 && member < problem.group; member += kPoolThreads) {
        in_scratch<int>(buffers, problem.totals_at)[head * problem.group + member] = 0;
    }

    float in_warp = 0.0f;
    if (key < BLOCK_N) {
        const float logit = number < problem.key_tiles ? mean_logit(buffers, problem, head, number) : -infinity();
        const float top = lanes_max<32>(fmaxf(logit, -kFloatMax)), weight = fast_exp2(logit - top);
        const float sum = lanes_sum<32>(weight);
        in_warp = weight * reciprocal(fmaxf(sum, 1.0f));
        if (key % 32 == 0) smem.log_mass[key / 32] = top + fast_log2(sum);
    }
    __syncthreads();
    if (key < BLOCK_N) {
        float top = -kFloatMax, sum = 0.0f, of_pool = 0.0f, k_scale = 0.0f;
        for (const float log_mass : smem.log_mass) top = fmaxf(top, log_mass);
        UNROLL for (int warp = 0; warp < BLOCK_N / 32; ++warp) {
            const float mass = fast_exp2(smem.log_mass[warp] - top);
            sum += mass;
            if (32 * warp / kPooledKeys == key / kPooledKeys) of_pool += mass;
        }
        UNROLL for (int quarter = 0; quarter < 4; ++quarter) k_scale = fmaxf(k_scale, tile.scales[quarter].k_scale);
        const float weight = in_warp * fast_exp2(smem.log_mass[key / 32] - top), per_sum = reciprocal(fmaxf(sum, 1.0f));
        const QuarterScales scales = tile.scales[key / kQuarter];
        const float log_share = scales.log_share - (FAST ? tile.share_steps[key] / kShareStepsPerOctave : 0.0f);
        const float v_scale = scales.v_scale * reciprocal(top_scale(record)) * fast_exp2(log_share);
        smem.key_factor[key] = weight * reciprocal(fmaxf(of_pool, kTiny)) * (scales.k_scale * reciprocal(k_scale));
        smem.value_factor[key] = weight * per_sum * v_scale;
        smem.square_factor[key] = weight * per_sum * v_scale * v_scale;
        if (key % kPooledKeys == 0) out.pool_share[place][key / kPooledKeys] = of_pool * per_sum;
        if (key == 0) out.tiles[place].k_scale = k_scale, out.tiles[place].log_mass = top + fast_log2(sum);
    }
    __syncthreads();
    pool_keys(tile, smem, out, place);
    sketch_values(tile, record, number == 0, smem, out, place);
}
