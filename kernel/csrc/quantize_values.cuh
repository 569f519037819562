// V: conditioned, transposed, and rounded to bytes or to fp16.
#pragma once

#include "quantize_block.cuh"

// A thread takes 16 keys, four from each quarter: those that 16 neighbouring weights belong to. Sixteen threads share
// these keys, each with kWidth channels in every round.
constexpr int kWidth = V_DIM <= 32 ? 2 : V_DIM <= 64 ? 4 : 8;
constexpr int kRounds = (V_DIM + 16 * kWidth - 1) / (16 * kWidth);
// Two rounds of float32 do not fit the registers, and are read twice.
constexpr bool kHeld = kRounds == 1 || DTYPE != kFloat32;
constexpr int kHeldRounds = kHeld ? kRounds : 1;

__device__ inline int own_key(int i) { return i / 4 * kQuarter + threadIdx.x / 16 * 4 + i % 4; }
__device__ inline int own_channel(int round) { return (16 * round + threadIdx.x % 16) * kWidth; }
__device__ inline bool is_alive(const Block& smem, int key) { return smem.alive[key / kQuarter] >> key % kQuarter & 1; }

// The largest `values[i]` of 16 neighbouring lanes goes to the ith of them.
template <int kHalf = 8>
__device__ inline u32 scatter_largest(const u32 (&values)[2 * kHalf]) {
    const bool upper = threadIdx.x & kHalf;
    u32 kept[kHalf];
    UNROLL for (int i = 0; i < kHalf; ++i) {
        const u32 low = values[i], high = values[i + kHalf];
        kept[i] = max(upper ? high : low, __shfl_xor_sync(kWholeWarp, upper ? low : high, kHalf));
    }
    if constexpr (kHalf > 1) return scatter_largest<kHalf / 2>(kept);
    else return kept[0];
}

// The scales of a tile, which each warp works out for itself from the keys' ranges.
struct ValueScales {
    float of_tile;
    float quarter_range, tile_range;  // eight lanes hold each quarter's
    bool uneven;

    __device__ explicit ValueScales(const Block& smem) {
        constexpr int kKeys = BLOCK_N / 32;
        const int first = threadIdx.x % 32 * kKeys;
        u32 largest = 0;
        float sum = 0.0f, least = kFloatMax;
        UNROLL for (int key = first; key < first + kKeys; ++key) {
            const float range = __uint_as_float(smem.value_range[key]);
            largest = max(largest, smem.value_range[key]), sum += range * (1.0f / BLOCK_N);
            if (is_alive(smem, key)) least = fminf(least, range);
        }
        UNROLL for (int step = 1; step < 32; step *= 2) {
            if (step == 8) quarter_range = __uint_as_float(largest);
            largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, step));
        }
        tile_range = __uint_as_float(largest);
        int alive = 0;
        UNROLL for (int quarter = 0; quarter < 4; ++quarter) alive += __popc(smem.alive[quarter]);
        const float mean = lanes_sum<32>(sum) * (BLOCK_N * reciprocal(alive));
        uneven = FAST && __any_sync(kWholeWarp, tile_range > kLoudValue * mean || least < kQuietValue * mean);
        // Sums in float32 run over all tiles, so there they share a scale, but those that would overflow.
        of_tile = fmaxf(FAST        ? tile_range * (1.0f / 127)
                        : HALF_SUMS ? tile_range * (1 / kHalfSumRange)
                                    : fmaxf(tile_range * 0x1p-15f, smem.conditioning.size * 0x1p-6f),
                        kTiny);
    }

    // Shares multiply the weights before these are rounded, so those of quarters must stay close.
    __device__ float of_own_quarter() const {
        return FAST && !uneven ? fmaxf(fmaxf(quarter_range, tile_range / 8) * (1.0f / 127), kTiny) : of_tile;
    }

    __device__ float share_steps(const Block& smem, int key) const {
        const float octaves = fast_log2(tile_range) - fast_log2(__uint_as_float(smem.value_range[key]));
        return clamp(floorf(octaves * kShareStepsPerOctave), 0.0f, kMostShareSteps);
    }
};

__device__ inline void store_scales(KeyTile& out, Head& record, const ValueScales& scales, const Block& smem) {
    if constexpr (FAST) out.share_steps[threadIdx.x] = scales.uneven ? scales.share_steps(smem, threadIdx.x) : 0.0f;
    if (threadIdx.x >= 32 || threadIdx.x % 8) return;
    const int quarter = threadIdx.x / 8;
    const float share = FAST && !scales.uneven ? scales.of_own_quarter() * reciprocal(scales.of_tile) : 1.0f;
    out.scales[quarter].log_share = smem.alive[quarter] ? fast_log2(share) : -infinity();
    out.scales[quarter].inverse_share = scales.uneven ? 0.0f : reciprocal(share);
    out.scales[quarter].v_scale = scales.of_tile;
    const float top = is_finite(scales.tile_range) ? scales.of_tile : not_a_number();
    if (quarter) return;
    out.value_range = scales.tile_range;
    atomicMax(&record.top_v_scale, __float_as_uint(top));
}

// One channel of the thread's keys. A dead key's weight is zero, which cancels any byte but not a NaN.
__device__ inline void store_channel(KeyTile& out, int channel, const float (&x)[16], const float (&inverse)[16]) {
    alignas(16) u32 packed[2][4];
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        float r[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            const int key = 4 * quarter + i;
            if constexpr (FAST) r[i] = fmaf(x[key], inverse[key], kMagic + kValueZero);
            else r[i] = inverse[key] == 0.0f ? 0.0f : x[key] * inverse[key];
        }
        packed[0][quarter] = FAST ? pack_low_bytes(r[0], r[1], r[2], r[3]) : pack_halves(r[0], r[1]);
        packed[1][quarter] = pack_halves(r[2], r[3]);
    }
    constexpr int kColumns = FAST ? 1 : 2;
    UNROLL for (int i = 0; i < kColumns; ++i) {
        out.v[threadIdx.x / 16 * kColumns + i][row_of_channel(channel)] = *reinterpret_cast<uint4*>(packed[i]);
    }
}

__device__ inline void quantize_values(const Buffers& buffers, const Problem& problem, int head, int tile,
                                       Block& smem) {
    const Strides& strides = problem.input[kValue];
    const Element* rows = input(buffers, kValue) + head_offset(problem, strides, head);
    RawChannels<kWidth> raw[kHeldRounds][16];
    auto load = [&](int round) {
        UNROLL for (int i = 0; i < 16; ++i) {
            const int key = min(tile * BLOCK_N + own_key(i), problem.keys - 1);
            raw[round % kHeldRounds][i] = {};
            raw[round % kHeldRounds][i].load(rows + key * strides.token, own_channel(round), strides.channel);
        }
    };
    auto conditioned = [&](float value, int channel) {
        return fmaf(value, smem.conditioning.gain[channel], smem.conditioning.shift[channel]);
    };
    UNROLL for (int round = 0; round < kRounds && kHeld; ++round) load(round);
    Head& record = head_record(buffers, head);
    if (threadIdx.x < 32) condition_values(record, tile == 0, smem.conditioning);
    find_alive(buffers, problem, head, tile, smem);
    __syncthreads();

    u32 ranges[16] = {};
#pragma unroll(kHeldRounds)
    for (int round = 0; round < kRounds; ++round) {
        if (own_channel(round) >= V_DIM) break;
        if (!kHeld) load(round);
        UNROLL for (int i = 0; i < 16; ++i) {
            UNROLL for (int c = 0; c < kWidth; ++c) {
                const float value = conditioned(raw[round % kHeldRounds][i][c], own_channel(round) + c);
                ranges[i] = max_magnitude(ranges[i], value);
            }
        }
    }
    const u32 range = scatter_largest(ranges);
    const int ranged_key = own_key(threadIdx.x % 16);
    smem.value_range[ranged_key] = is_alive(smem, ranged_key) ? range : 0;
    __syncthreads();

    const ValueScales scales(smem);
    KeyTile& out = key_tiles(buffers, problem, head)[tile];
    store_scales(out, record, scales, smem);
    // Each lane works out one key's factor, for the 16 that share it.
    float own = __shfl_sync(kWholeWarp, reciprocal(scales.of_own_quarter()), ranged_key / kQuarter * 8);
    if (scales.uneven) own *= fast_exp2(scales.share_steps(smem, ranged_key) * (1 / kShareStepsPerOctave));
    own = is_alive(smem, ranged_key) ? fminf(own, kFloatMax) : 0.0f;
    float inverse[16];
    UNROLL for (int i = 0; i < 16; ++i) inverse[i] = __shfl_sync(kWholeWarp, own, i, 16);

#pragma unroll(kHeldRounds)
    for (int round = 0; round < kRounds; ++round) {
        if (own_channel(round) >= V_DIM) break;
        if (!kHeld) load(round);
        // Unrolled, this loop would keep all values unpacked from above, in twice the registers.
#pragma unroll 1
        for (int channel = own_channel(round); channel < own_channel(round) + kWidth; channel += 2) {
            UNROLL for (int c = 0; c < 2; ++c) {
                float x[16];
                UNROLL for (int i = 0; i < 16; ++i) x[i] = conditioned(raw[round % kHeldRounds][i][c], channel + c);
                store_channel(out, channel + c, x, inverse);
            }
            UNROLL for (int i = 0; i < 16; ++i) raw[round % kHeldRounds][i].drop_two();
        }
    }
}
