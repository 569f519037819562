// Q and K: conditioned, rotated and rounded to bytes, with the seeds that bring back Q's mean.
// A quad of threads takes one row of each quarter of a tile.
#pragma once

#include "quantize_block.cuh"

constexpr int kChunks = QK_DIM / 32;  // of eight channels, per thread
constexpr bool kWholeHadamard = (QK_DIM & (QK_DIM - 1)) == 0;
constexpr float kSeedGain = (kWholeHadamard ? QK_DIM : 32) * kMeanSteps;

using RowPart = float[kChunks][8];

// Thread t of a quad holds channels 32c + 8t to 32c + 8t + 7 of its row.
__device__ inline int first_channel(int chunk) { return 32 * chunk + threadIdx.x % 4 * 8; }

// A thread's part of a row as it lies in memory, so that the next row can load while this one is worked on.
struct RawRow {
    RawChannels<8> chunks[kChunks];

    __device__ void load(const Buffers& buffers, const Problem& problem, int role, i64 offset) {
        UNROLL for (int c = 0; c < kChunks; ++c) {
            chunks[c].load(input(buffers, role) + offset, first_channel(c), problem.input[role].channel);
        }
    }

    __device__ void condition(RowPart& x, const Conditioning& conditioning) const {
        UNROLL for (int c = 0; c < kChunks; ++c) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const int channel = first_channel(c) + i;
                x[c][i] = fmaf(chunks[c][i], conditioning.gain[channel], conditioning.shift[channel]);
            }
        }
    }

    __device__ float dot(const float* vector) const {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < 8 * kChunks; ++i) {
            sum = fmaf(chunks[i / 8][i % 8], vector[first_channel(i / 8) + i % 8], sum);
        }
        return lanes_sum<4>(sum);
    }
};

// Spreads every channel over all, so one value that is not finite shows in each.
__device__ inline void rotate(RowPart& x) {
    auto butterfly = [](float& a, float& b) {
        const float sum = a + b;
        b = a - b, a = sum;
    };
    auto hadamard = [&](float (&chunk)[8], int size) {
        UNROLL for (int step = 1; step < size; step *= 2) {
            UNROLL for (int i = 0; i < 8; ++i) if (!(i & step)) butterfly(chunk[i], chunk[i | step]);
        }
    };
    UNROLL for (int c = 0; c < kChunks; ++c) {
        hadamard(x[c], 8);
        UNROLL for (int i = 0; i < 8; ++i) if (i % 4) x[c][i] = __shfl_xor_sync(kWholeWarp, x[c][i], i % 4);
        hadamard(x[c], 4);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        if constexpr (kWholeHadamard) {
            UNROLL for (int step = 1; step < kChunks; step *= 2) {
                UNROLL for (int c = 0; c < kChunks; ++c) if (!(c & step)) butterfly(x[c][i], x[c | step][i]);
            }
        } else {
            float sum = 0.0f;
            UNROLL for (int c = 0; c < kChunks; ++c) sum += x[c][i];
            UNROLL for (int c = 0; c < kChunks; ++c) x[c][i] = fmaf(sum, -2.0f / kChunks, x[c][i]);
        }
    }
}

__device__ inline float row_max(const RowPart& x) {
    float largest = 0.0f;
    UNROLL for (int i = 0; i < 8 * kChunks; ++i) largest = fmaxf(largest, fabsf(x[i / 8][i % 8]));
    return lanes_max<4>(largest);
}

template <int kRows>
__device__ inline void store_row(uint4 (&tile)[QK_DIM / 16][kRows], int row, const RowPart& x, float inverse_scale) {
    UNROLL for (int c = 0; c < kChunks; ++c) {
        float r[8];
        UNROLL for (int i = 0; i < 8; ++i) r[i] = fmaf(x[c][i], inverse_scale, kMagic);
        reinterpret_cast<uint2*>(&tile[first_channel(c) / 16][row])[threadIdx.x % 2] = {
            pack_low_bytes(r[0], r[1], r[2], r[3]), pack_low_bytes(r[4], r[5], r[6], r[7])};
    }
}

#if WGMMA
// Three bf16 values that add up to x.
__device__ inline uint3 split(float x) {
    const float high = __uint_as_float(__float_as_uint(x) & 0xffff0000u);
    const float middle = __uint_as_float(__float_as_uint(x - high) & 0xffff0000u);
    return {__float_as_uint(high) >> 16, __float_as_uint(middle) >> 16, __float_as_uint(x - high - middle) >> 16};
}

// The instruction wants 16 columns and reads these eight twice, so the query's side is halved.
__device__ inline Seed query_seed(float seed) {
    const uint3 part = split(0.5f * seed);
    return {part.x | part.x << 16, part.x | part.y << 16, part.y | part.z << 16, split(0.5f).x};
}

__device__ inline Seed key_seed(float seed, bool alive) {
    const uint3 part = split(alive ? seed * kScoreStep : 0.0f);
    const u32 start = split(alive ? kMagic * kScoreStep : -infinity()).x;
    return {part.x | part.y << 16, part.z | part.x << 16, part.y | part.x << 16, start};
}
#else
__device__ inline Seed query_seed(float seed) { return fmaxf(seed, kTiny); }  // 0 * -inf would revive a dead key
__device__ inline Seed key_seed(float seed, bool alive) { return alive ? seed : -infinity(); }
#endif

// Rows past the end repeat the last one.
__device__ inline void quantize_queries(const Buffers& buffers, const Problem& problem, int head, int member, int tile,
                                        Block& smem) {
    const Strides& strides = problem.input[kQuery];
    const i64 offset = head_offset(problem, strides, head, problem.group) + member * strides.head;
    const int end = min((tile + 1) * BLOCK_N, problem.query_tiles * kQueryTile);
    int query = tile * BLOCK_N + threadIdx.x / 4;
    RawRow raw;
    auto load = [&](int row) {
        raw.load(buffers, problem, kQuery, offset + min(row, problem.queries - 1) * strides.token);
    };
    load(query);
    if (threadIdx.x < 32) condition_scores(head_record(buffers, head), kQuery, problem.q_sign, smem.conditioning);

#pragma unroll 1
    for (; query < end; query += kQuarter) {
        RowPart x;
        __syncthreads();  // in every round, or the conditioning would move into 64 registers
        const float finest = fmaxf(smem.conditioning.size * (1.0f / kMeanSteps), kTiny);
        const int query_head = head * problem.group + member;
        if (buffers.lse) {
            // What removing K's mean takes from every logit of the row. The epilogue adds the rest.
            const float removed = raw.dot(smem.conditioning.direction) * (problem.scale / kQkHeadroom);
            float* lse = buffers.lse + i64(flat_head(problem, query_head)) * problem.queries;
            if (threadIdx.x % 4 == 0 && query < problem.queries) lse[output_row(problem, query)] = removed;
        }
        raw.condition(x, smem.conditioning);
        if (query + kQuarter < end) load(query + kQuarter);
        rotate(x);
        float scale = fmaxf(row_max(x) * (1.0f / 127), finest);
        if constexpr (127.0f * 127 * QK_DIM > kScoreLimit) {
            float needed = 0.0f;
            UNROLL for (int i = 0; i < 8 * kChunks; ++i) {
                needed = fmaf(fabsf(x[i / 8][i % 8]), 127 / kScoreLimit, needed);
            }
            scale = fmaxf(scale, lanes_sum<4>(needed));
        }
        QueryTile& out = query_tiles(buffers, problem, query_head)[u32(query) / kQueryTile];
        const int row = u32(query) % kQueryTile;
        store_row(out.q, row, x, reciprocal(scale));
        if (threadIdx.x % 4 == 0) {
            out.seed[row] = query_seed(finest * reciprocal(scale));
            out.scale[row] = is_finite(x[0][0]) ? fminf(scale * problem.logit_unit, kFloatMax) : not_a_number();
            if (query == 0 && member == 0) head_record(buffers, head).mean_step = finest * problem.logit_unit;
        }
    }
}

__device__ inline void quantize_keys(const Buffers& buffers, const Problem& problem, int head, int tile, Block& smem) {
    const Strides& strides = problem.input[kKey];
    const i64 offset = head_offset(problem, strides, head);
    const int key = threadIdx.x / 4;
    RawRow raw;
    auto load = [&](int quarter) {
        const int row = min(tile * BLOCK_N + quarter * kQuarter + key, problem.keys - 1);
        raw.load(buffers, problem, kKey, offset + row * strides.token);
    };
    load(0);
    Head& record = head_record(buffers, head);
    KeyTile& out = key_tiles(buffers, problem, head)[tile];
    float k_range = buffers.k_range_on_device ? *buffers.k_range_on_device : buffers.k_range;
    if (!(k_range > 0.0f && is_finite(k_range))) k_range = 1.0f;
    if (threadIdx.x < 32) condition_scores(record, kKey, 1.0f, smem.conditioning);
    const bool biased = __syncthreads_or(find_alive(buffers, problem, head, tile, smem) != 0.0f);
    if (threadIdx.x == 0) {
        const bool any_alive = smem.alive[0] | smem.alive[1] | smem.alive[2] | smem.alive[3];
        out.kind = biased ? kBiasedTile : any_alive ? kPlainTile : kDeadTile;
    }

#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
        RowPart x;
        raw.condition(x, smem.conditioning);
        if (quarter < 3) load(quarter + 1);
        // Q's mean was taken out of Q; it comes back as one bias per key.
        float bias = 0.0f;
        UNROLL for (int i = 0; i < 8 * kChunks; ++i) {
            bias = fmaf(x[i / 8][i % 8], smem.conditioning.direction[first_channel(i / 8) + i % 8], bias);
        }
        bias = lanes_sum<4>(bias);
        rotate(x);

        const bool alive = smem.alive[quarter] >> key & 1;
        const float needed = fmaxf(row_max(x) * (1.0f / 127) * k_range, fabsf(bias) * (kSeedGain / kScoreLimit));
        if (alive && !is_finite(x[0][0])) atomicMax(&record.top_v_scale, __float_as_uint(not_a_number()));
        if (alive && threadIdx.x % 4 == 0) atomicMax(&smem.largest[quarter], __float_as_uint(needed));
        __syncthreads();

        const float scale = clamp(__uint_as_float(smem.largest[quarter]), kTiny, 1.0f / kTiny);
        if (k_range < 1.0f || !alive) {
            const float limit = alive ? 127 * scale : 0.0f;
            UNROLL for (int i = 0; i < 8 * kChunks; ++i) x[i / 8][i % 8] = clamp(x[i / 8][i % 8], -limit, limit);
        }
        store_row(out.k, row_of_key(quarter, key), x, reciprocal(scale));
        if (threadIdx.x % 4 == 0) {
            out.seed[place_of_seed(quarter, key)] = key_seed(bias * reciprocal(scale) * kSeedGain, alive);
        }
        if (threadIdx.x == 0) out.scales[quarter].k_scale = scale;
    }
}
