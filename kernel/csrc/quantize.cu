// One pass that turns Q, K and V, in any strides, into packed tiles. quantization.py is its specification.
#include "conditioning.cuh"
#include "statistics.cuh"

static_assert(QUANTIZE_THREADS == 4 * BLOCK_N, "a quad of threads takes one row of Q or K");

constexpr int kChunks = QK_DIM / 32;  // of eight channels, per thread
constexpr bool kWholeHadamard = (QK_DIM & (QK_DIM - 1)) == 0;
constexpr float kScoreLimit = 2.07e6f;
constexpr float kMeanSteps = 256.0f;
constexpr float kSeedGain = (kWholeHadamard ? QK_DIM : 32) * kMeanSteps;

using RowPart = float[kChunks][8];

struct Block {
    Conditioning conditioning;
    u32 largest[4];  // the bits of a non-negative float per quarter of the tile
    u32 alive[4];
};

// kWords pairs of channels, from `channel` on; zeros past the head dim.
template <int kWords>
__device__ inline void load_channels(u32 (&words)[kWords], const u16* row, int channel, i64 stride, bool aligned) {
    if (aligned) {
        if (channel >= HEAD_DIM) return;
        if constexpr (kWords == 4) *reinterpret_cast<uint4*>(words) = __ldg(reinterpret_cast<const uint4*>(row + channel));
        else words[0] = __ldg(reinterpret_cast<const u32*>(row + channel));
        return;
    }
    UNROLL for (int i = 0; i < 2 * kWords; ++i) {
        if (channel + i < HEAD_DIM) words[i / 2] |= u32(row[(channel + i) * stride]) << i % 2 * 16;
    }
}

// Thread t of a quad holds channels 32c + 8t to 32c + 8t + 7 of its row.
__device__ inline int first_channel(int chunk) { return 32 * chunk + threadIdx.x % 4 * 8; }

// Reads and conditions one row per quad; zeros where it is not `present`.
__device__ inline void read_row(RowPart& x, const Buffers& buffers, const Problem& problem, int role, i64 offset,
                                bool present, const Head& head, Conditioning& conditioning) {
    alignas(16) u32 words[kChunks][4] = {};
    if (present) {
        UNROLL for (int c = 0; c < kChunks; ++c) {
            load_channels(words[c], buffers.input[role] + offset, first_channel(c), problem.input[role].channel,
                          buffers.aligned);
        }
    }
    if (threadIdx.x < 32) condition_scores(head, role, conditioning);
    __syncthreads();
    const float headroom = role == kQuery ? kQkHeadroom * problem.q_sign : kQkHeadroom;
    UNROLL for (int c = 0; c < kChunks; ++c) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float centered = fmaf(unpack(words[c][i / 2], i % 2), headroom, -conditioning.mean[first_channel(c) + i]);
            x[c][i] = present ? centered * conditioning.gain[first_channel(c) + i] : 0.0f;
        }
    }
}

// Spreads every channel over all, so one value that is not finite shows in each.
__device__ inline void rotate(RowPart& x) {
    auto butterfly = [](float& a, float& b) {
        const float sum = a + b;
        b = a - b, a = sum;
    };
    UNROLL for (int c = 0; c < kChunks; ++c) {
        UNROLL for (int step = 1; step < 8; step *= 2) {
            UNROLL for (int i = 0; i < 8; ++i) if (!(i & step)) butterfly(x[c][i], x[c][i | step]);
        }
        UNROLL for (int step = 1; step < 4; step *= 2) {
            const float sign = threadIdx.x & step ? -1.0f : 1.0f;
            UNROLL for (int i = 0; i < 8; ++i) x[c][i] = fmaf(x[c][i], sign, __shfl_xor_sync(kWholeWarp, x[c][i], step));
        }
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
    const uint3 part = split(alive ? seed : 0.0f);
    return {part.x | part.y << 16, part.z | part.x << 16, part.y | part.x << 16, split(alive ? kMagic : -infinity()).x};
}
#else
__device__ inline Seed query_seed(float seed) { return fmaxf(seed, kTiny); }  // 0 * -inf would revive a dead key
__device__ inline Seed key_seed(float seed, bool alive) { return alive ? seed : -infinity(); }
#endif

__device__ inline void quantize_queries(const Buffers& buffers, const Problem& problem, int head, int member, int tile,
                                        Block& smem) {
    const int query = tile * BLOCK_N + threadIdx.x / 4;
    const Strides& strides = problem.input[kQuery];
    const i64 offset = head_offset(problem, strides, head, problem.group) + member * strides.head + query * strides.token;
    RowPart x;
    read_row(x, buffers, problem, kQuery, offset, query < problem.queries, head_record(buffers, head), smem.conditioning);
    rotate(x);

    const float finest = fmaxf(smem.conditioning.size * (1.0f / kMeanSteps), kTiny);
    float scale = fmaxf(row_max(x) * (1.0f / 127), finest);
    if constexpr (127.0f * 127 * QK_DIM > kScoreLimit) {
        float needed = 0.0f;
        UNROLL for (int i = 0; i < 8 * kChunks; ++i) needed = fmaf(fabsf(x[i / 8][i % 8]), 127 / kScoreLimit, needed);
        scale = fmaxf(scale, lanes_sum<4>(needed));
    }
    if (query >= problem.query_tiles * kQueryTile) return;
    QueryTile& out = query_tiles(buffers, problem, head * problem.group + member)[query / kQueryTile];
    const int row = query % kQueryTile;
    store_row(out.q, row, x, reciprocal(scale));
    if (threadIdx.x % 4 == 0) {
        out.seed[row] = query_seed(finest * reciprocal(scale));
        out.scale[row] = is_finite(x[0][0]) ? fminf(scale * problem.logit_unit, kFloatMax) : not_a_number();
    }
}

__device__ inline void quantize_keys(const Buffers& buffers, const Problem& problem, int head, int tile, Block& smem) {
    const int row = threadIdx.x / 4, key = tile * BLOCK_N + key_in_row(row), quarter = key_in_row(row) / kQuarter;
    Head& record = head_record(buffers, head);
    const KeyMask mask(buffers, problem, head);
    const float entry = key < problem.keys ? mask[key] : -infinity();
    const bool alive = key < problem.keys && (mask.type == kNoMask || entry >= record.live_from);
    float k_range = buffers.k_range_on_device ? *buffers.k_range_on_device : buffers.k_range;
    if (!(k_range > 0.0f && is_finite(k_range))) k_range = 1.0f;

    const Strides& strides = problem.input[kKey];
    RowPart x;
    read_row(x, buffers, problem, kKey, head_offset(problem, strides, head) + key * strides.token, alive, record,
             smem.conditioning);
    // Q's mean was taken out of Q; it comes back as one bias per key.
    float bias = 0.0f;
    UNROLL for (int i = 0; i < 8 * kChunks; ++i) {
        bias = fmaf(x[i / 8][i % 8], smem.conditioning.direction[first_channel(i / 8) + i % 8], bias);
    }
    bias = lanes_sum<4>(bias);
    rotate(x);
    if (!is_finite(x[0][0])) atomicMax(&record.top_v_scale, __float_as_uint(not_a_number()));

    const float needed = fmaxf(row_max(x) * (1.0f / 127) * k_range, fabsf(bias) * (kSeedGain / kScoreLimit));
    if (threadIdx.x % 4 == 0) atomicMax(&smem.largest[quarter], __float_as_uint(needed));
    int kind = __syncthreads_or(alive) ? kPlainTile : kDeadTile;
    if (mask.type > kBoolMask && __syncthreads_or(alive && entry != 0.0f)) kind = kBiasedTile;

    const float scale = clamp(__uint_as_float(smem.largest[quarter]), kTiny, 1.0f / kTiny);
    if (k_range < 1.0f) {
        UNROLL for (int i = 0; i < 8 * kChunks; ++i) x[i / 8][i % 8] = clamp(x[i / 8][i % 8], -127 * scale, 127 * scale);
    }
    KeyTile& out = key_tiles(buffers, problem, head)[tile];
    store_row(out.k, row, x, reciprocal(scale));
    if (threadIdx.x % 4 == 0) {
        out.seed[WGMMA ? row : key_in_row(row)] = key_seed(bias * reciprocal(scale) * kSeedGain, alive);
        if (key % kQuarter == 0) out.scales[quarter].k_scale = scale;
        if (row == 0) out.kind = kind;
    }
}

// A unit is two channels of 16 keys, four from each quarter: the keys that 16 neighbouring weights belong to.
constexpr int kUnits = BLOCK_N / 16 * (V_DIM / 2);
constexpr int kUnitsPerThread = (kUnits + QUANTIZE_THREADS - 1) / QUANTIZE_THREADS;

__device__ inline void quantize_values(const Buffers& buffers, const Problem& problem, int head, int tile, Block& smem) {
    Head& record = head_record(buffers, head);
    const KeyMask mask(buffers, problem, head);
    const Strides& strides = problem.input[kValue];
    const u16* rows = buffers.input[kValue] + head_offset(problem, strides, head) + tile * BLOCK_N * strides.token;

    if (threadIdx.x < BLOCK_N) {
        const int key = tile * BLOCK_N + threadIdx.x;
        const bool alive = key < problem.keys && (mask.type == kNoMask || mask[key] >= record.live_from);
        const u32 bits = __ballot_sync(kWholeWarp, alive) >> threadIdx.x % 32;
        if (threadIdx.x % kQuarter == 0) smem.alive[threadIdx.x / kQuarter] = bits & kWholeWarp >> (32 - kQuarter);
    }
    // Past the end of V the last key stands in; dead keys are cleared below.
    const int last_key = problem.keys - 1 - tile * BLOCK_N;
    u32 words[kUnitsPerThread][16][1] = {};
    UNROLL for (int u = 0; u < kUnitsPerThread; ++u) {
        const int unit = min(u * QUANTIZE_THREADS + threadIdx.x, kUnits - 1);
        auto load = [&](bool aligned) {
            UNROLL for (int i = 0; i < 16; ++i) {
                const int key = min(i / 4 * kQuarter + unit / (V_DIM / 2) * 4 + i % 4, last_key);
                load_channels(words[u][i], rows + key * strides.token, unit % (V_DIM / 2) * 2, strides.channel, aligned);
            }
        };
        if (buffers.aligned) load(true);
        else load(false);
    }
    if (threadIdx.x < 32) condition_values(record, tile == 0, smem.conditioning);
    __syncthreads();

    float x[kUnitsPerThread][2][16], largest[4] = {}, poison = 0.0f;
    UNROLL for (int u = 0; u < kUnitsPerThread; ++u) {
        const int unit = min(u * QUANTIZE_THREADS + threadIdx.x, kUnits - 1), channel = unit % (V_DIM / 2) * 2;
        UNROLL for (int i = 0; i < 16; ++i) {
            const bool alive = smem.alive[i / 4] >> unit / (V_DIM / 2) * 4 & 1 << i % 4;
            UNROLL for (int c = 0; c < 2; ++c) {
                const float centered = fmaf(unpack(words[u][i][0], c), kVHeadroom, -smem.conditioning.mean[channel + c]);
                x[u][c][i] = alive ? centered * smem.conditioning.gain[channel + c] : 0.0f;
                largest[i / 4] = fmaxf(largest[i / 4], fabsf(x[u][c][i]));
                poison = fmaf(x[u][c][i], 0.0f, poison);
            }
        }
    }
    if (poison != 0.0f) atomicMax(&record.top_v_scale, __float_as_uint(not_a_number()));
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        const float of_warp = lanes_max<32>(largest[quarter]);
        if (threadIdx.x % 32 == 0) atomicMax(&smem.largest[quarter], __float_as_uint(of_warp));
    }
    __syncthreads();

    const float of_tile = __uint_as_float(max(max(smem.largest[0], smem.largest[1]), max(smem.largest[2], smem.largest[3])));
    const float tile_scale =
        fmaxf(FAST ? of_tile * (1.0f / 127) : fmaxf(of_tile * 0x1p-15f, smem.conditioning.size * 0x1p-6f), kTiny);
    auto scale_of = [&](int quarter) {
        const float range = fmaxf(__uint_as_float(smem.largest[quarter]), of_tile / 8);
        return FAST ? fmaxf(range * (1.0f / 127), kTiny) : tile_scale;
    };
    KeyTile& out = key_tiles(buffers, problem, head)[tile];
    if (threadIdx.x < 4) {
        const float share = scale_of(threadIdx.x) / tile_scale;
        QuarterScales& scales = out.scales[threadIdx.x];
        scales.log_share = smem.alive[threadIdx.x] ? fast_log2(share) : -infinity();
        scales.inverse_share = reciprocal(share);
        scales.v_scale = tile_scale;
        if (threadIdx.x == 0) atomicMax(&record.top_v_scale, __float_as_uint(tile_scale));
    }

    UNROLL for (int u = 0; u < kUnitsPerThread; ++u) {
        const int unit = u * QUANTIZE_THREADS + threadIdx.x;
        if (unit >= kUnits) break;
        UNROLL for (int c = 0; c < 2; ++c) {
            alignas(16) u32 packed[2][4];
            UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
                float r[4];
                UNROLL for (int i = 0; i < 4; ++i) {
                    r[i] = fmaf(x[u][c][4 * quarter + i], reciprocal(scale_of(quarter)), FAST ? kMagic + kValueZero : 0.0f);
                }
                packed[0][quarter] = FAST ? pack_low_bytes(r[0], r[1], r[2], r[3]) : pack_halves(r[0], r[1]);
                packed[1][quarter] = pack_halves(r[2], r[3]);
            }
            constexpr int kColumns = FAST ? 1 : 2;
            UNROLL for (int i = 0; i < kColumns; ++i) {
                out.v[unit / (V_DIM / 2) * kColumns + i][row_of_channel(unit % (V_DIM / 2) * 2 + c)] =
                    *reinterpret_cast<uint4*>(packed[i]);
            }
        }
    }
}

// One block per BLOCK_N tokens of one head of one tensor. Neighbouring blocks take neighbouring heads, which lie side
// by side in memory.
extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS, QK_DIM <= 128 ? 1024 / QUANTIZE_THREADS : 1)
    int8_attention_quantize(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    __shared__ Block smem;
    if (threadIdx.x < 4) smem.largest[threadIdx.x] = 0;
    const int head = blockIdx.x % problem.head_count, job = blockIdx.x / problem.head_count;
    const int query_job = job - 2 * problem.key_tiles;
    if (query_job >= 0) quantize_queries(buffers, problem, head, query_job % problem.group, query_job / problem.group, smem);
    else if (job % 2) quantize_values(buffers, problem, head, job / 2, smem);
    else quantize_keys(buffers, problem, head, job / 2, smem);
}
