// V: conditioned, transposed, and rounded to bytes or to fp16.
#pragma once

#include "quantize_block.cuh"

// A thread takes 16 keys, four from each quarter: those that 16 neighbouring weights belong to. Sixteen threads share
// these keys, each with kWidth channels in every round.
constexpr int kWidth = V_DIM <= 32 ? 2 : V_DIM <= 64 ? 4 : 8;
constexpr int kRounds = (V_DIM + 16 * kWidth - 1) / (16 * kWidth);

__device__ inline void quantize_values(const Buffers& buffers, const Problem& problem, int head, int tile,
                                       Block& smem) {
    const Strides& strides = problem.input[kValue];
    const u16* rows = buffers.input[kValue] + head_offset(problem, strides, head);
    const int column = threadIdx.x / 16;
    auto channel_at = [](int round) { return int(16 * round + threadIdx.x % 16) * kWidth; };

    alignas(16) u32 words[kRounds][16][kWidth / 2] = {};
    UNROLL for (int i = 0; i < 16; ++i) {
        const int key = min(tile * BLOCK_N + i / 4 * kQuarter + 4 * column + i % 4, problem.keys - 1);
        UNROLL for (int round = 0; round < kRounds; ++round) {
            load_channels(words[round][i], rows + key * strides.token, channel_at(round), strides.channel);
        }
    }
    Head& record = head_record(buffers, head);
    if (threadIdx.x < 32) condition_values(record, tile == 0, smem.conditioning);
    find_alive(buffers, problem, head, tile, smem);
    __syncthreads();

    auto is_alive = [&](int i) { return smem.alive[i / 4] >> 4 * column & 1 << i % 4; };
    auto value = [&](u32 word, int channel, int half) {
        const Conditioning& by = smem.conditioning;
        return fmaf(unpack(word, half), by.gain[channel + half], by.shift[channel + half]);
    };
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        u32 largest = 0;
        UNROLL for (int round = 0; round < kRounds; ++round) {
            UNROLL for (int i = 4 * quarter; i < 4 * quarter + 4; ++i) {
                u32 of_key = 0;
                const int channel = min(channel_at(round), QK_DIM - kWidth);
                UNROLL for (int c = 0; c < kWidth; ++c) {
                    of_key = max_magnitude(of_key, value(words[round][i][c / 2], channel + c / 2 * 2, c % 2));
                }
                if (is_alive(i) && channel_at(round) < V_DIM) largest = max(largest, of_key);
            }
        }
        UNROLL for (int step = 1; step < 32; step *= 2) {
            largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, step));
        }
        if (threadIdx.x % 32 == 0) atomicMax(&smem.largest[quarter], largest);
    }
    __syncthreads();

    const float of_tile =
        __uint_as_float(max(max(smem.largest[0], smem.largest[1]), max(smem.largest[2], smem.largest[3])));
    const float tile_scale =
        fmaxf(FAST ? of_tile * (1.0f / 127) : fmaxf(of_tile * 0x1p-15f, smem.conditioning.size * 0x1p-6f), kTiny);
    auto scale_of = [&](int quarter) {
        const float range = fmaxf(__uint_as_float(smem.largest[quarter]), of_tile / 8);
        return FAST ? fmaxf(range * (1.0f / 127), kTiny) : tile_scale;
    };
    KeyTile& out = key_tiles(buffers, problem, head)[tile];
    if (threadIdx.x < 4) {
        const float share = FAST ? scale_of(threadIdx.x) * reciprocal(tile_scale) : 1.0f;
        QuarterScales& scales = out.scales[threadIdx.x];
        scales.log_share = smem.alive[threadIdx.x] ? fast_log2(share) : -infinity();
        scales.inverse_share = reciprocal(share);
        scales.v_scale = tile_scale;
        const float top = is_finite(of_tile) ? tile_scale : not_a_number();
        if (threadIdx.x == 0) atomicMax(&record.top_v_scale, __float_as_uint(top));
    }

    float inverse[4];
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) inverse[quarter] = reciprocal(scale_of(quarter));
    UNROLL for (int round = 0; round < kRounds; ++round) {
        if (channel_at(round) >= V_DIM) break;
        // Unrolled, this loop would keep all values unpacked from above, in twice the registers.
#pragma unroll 1
        for (int channel = channel_at(round); channel < channel_at(round) + kWidth; channel += 2) {
            UNROLL for (int half = 0; half < 2; ++half) {
                alignas(16) u32 packed[2][4];
                UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
                    float r[4];
                    UNROLL for (int i = 0; i < 4; ++i) {
                        const float x = value(words[round][4 * quarter + i][0], channel, half);
                        // A dead key's weight is zero, which cancels any byte but not a NaN.
                        if constexpr (FAST) r[i] = fmaf(x, inverse[quarter], kMagic + kValueZero);
                        else r[i] = is_alive(4 * quarter + i) ? x * inverse[quarter] : 0.0f;
                    }
                    packed[0][quarter] = FAST ? pack_low_bytes(r[0], r[1], r[2], r[3]) : pack_halves(r[0], r[1]);
                    packed[1][quarter] = pack_halves(r[2], r[3]);
                }
                constexpr int kColumns = FAST ? 1 : 2;
                UNROLL for (int i = 0; i < kColumns; ++i) {
                    out.v[column * kColumns + i][row_of_channel(channel) + half] = *reinterpret_cast<uint4*>(packed[i]);
                }
            }
            UNROLL for (int i = 0; i < 16; ++i) {
                UNROLL for (int word = 1; word < kWidth / 2; ++word) words[round][i][word - 1] = words[round][i][word];
            }
        }
    }
}
