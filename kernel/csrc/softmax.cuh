// Online softmax for one slab of 16 query rows. A thread holds two rows, eight apart.
//
//   out = sum(weight * value) / sum(weight),   weight = 2^(logit + log_weight - reference)
//
// score       an integer product of q and k on top of the seeds' product, held in the bits of a float
// seed        a factor of q or k; together they bring back Q's mean
// quarter     the keys of a tile whose scores one thread holds
// share       a quarter's or key's V scale over its tile's. It goes into the weight, so PV needs one scale a tile
// ratio       a tile's V scale over the head's largest
// reference   a recent maximum of the row's logits, which keeps its sums in range
// log_weight  log2 of the weight that a sparse call's draw gave the tile
#pragma once

#include "masking.cuh"
#include "weights.cuh"

constexpr int kOutputs = V_DIM / 2;
constexpr int kWeightsPerWord = FAST ? 4 : 2;
constexpr int kWeightWords = kScores / kWeightsPerWord;

// Whether PV sums one tile at a time, with weights against that tile's maximum: a long, flat tail then keeps its bits.
constexpr bool kByTile = FAST || HALF_SUMS;
// The reference of a row may lag its maximum by this many powers of two, so the output is rarely rescaled.
constexpr float kSlack = kByTile ? 20.0f : 4.0f;
// log2 of the packed weight of the tile's maximum, or else of the reference: 2^10 keeps small fp16 weights normal.
constexpr float kLogUnitWeight = FAST ? 7.977279923499917f : HALF_SUMS ? 0.0f : 10.0f;
static_assert(kFullByte == 252);
// Products of bytes are read as multiples of 2^-149; this lifts them back into range.
constexpr float kLift = FAST ? 0x1p100f : 1.0f;

// A thread's part of a tile: the logit of x[i] is top + (x[i] - peak) * slope, with those three of its row.
struct Logits {
    float x[kScores], peak[2], slope[2], top[2];
    float tile_top[2];  // the largest `top` of the quad

    // Scores stay as they are, and the quarter's share is in `top`.
    __device__ void read_plain(const u32 (&scores)[kScores], float2 q_scale, const QuarterScales& scales,
                               float log_weight) {
        UNROLL for (int i = 0; i < kScores; ++i) x[i] = __uint_as_float(scores[i]);
        UNROLL for (int r = 0; r < 2; ++r) {
            int largest = 0;
            UNROLL for (int key = 0; key < kQuarter; ++key) largest = max(largest, int(scores[score_index(r, key)]));
            const float step = logit_step(r ? q_scale.y : q_scale.x, scales.k_scale);
            peak[r] = __int_as_float(largest);
            top[r] = fmaf(integer(peak[r]), step, scales.log_share + log_weight);
            // A steeper slope would magnify the rounding of peak * slope; a score's last bit is noise anyway.
            slope[r] = fminf(step, 0.25f) * (1 / kScoreStep);
        }
        find_tile_top();
    }

    // Scores become logits that `apply_masks` can add to. The shares are left to Slab::add_shares.
    template <typename ApplyMasks>
    __device__ void read_masked(const u32 (&scores)[kScores], float2 q_scale, const QuarterScales& scales,
                                float log_weight, ApplyMasks apply_masks) {
        UNROLL for (int i = 0; i < kScores; ++i) {
            x[i] = integer(__uint_as_float(scores[i])) * logit_step(i / 2 % 2 ? q_scale.y : q_scale.x, scales.k_scale);
        }
        apply_masks(x);
        UNROLL for (int r = 0; r < 2; ++r) top[r] = subtract_largest(r) + log_weight, peak[r] = 0.0f, slope[r] = 1.0f;
        find_tile_top();
    }

    __device__ float subtract_largest(int row) {
        float largest = -kFloatMax;
        UNROLL for (int key = 0; key < kQuarter; ++key) largest = fmaxf(largest, x[score_index(row, key)]);
        UNROLL for (int key = 0; key < kQuarter; ++key) x[score_index(row, key)] -= largest;
        return largest;
    }

    __device__ void find_tile_top() {
        UNROLL for (int r = 0; r < 2; ++r) tile_top[r] = lanes_max<4>(top[r]);
    }

private:
    __device__ static float integer(float score) { return fmaf(score, 1 / kScoreStep, -kMagic); }

    // Never 0, which would revive a dead key's -inf, and never so large that a logit overflows.
    __device__ static float logit_step(float q_scale, float k_scale) {
        return fminf(fmaf(q_scale, k_scale, 0x1p-100f), 0x1p100f);
    }
};

__device__ inline bool is_uneven(const QuarterScales& scales) {
    return FAST && __any_sync(kWholeWarp, scales.inverse_share == 0.0f);
}

// For each tile: Logits::read_plain or read_masked, follow, add_shares after read_masked, weigh, PV, gather.
struct Slab {
    float out[kOutputs] = {};
    float reference[2] = {-kFloatMax, -kFloatMax};
    float total[2] = {};   // of this thread's weights
    float scaled[2] = {};  // the same with V's scales, to take V's zero point out again
    float factor[2];       // of the current tile's product

    // Moves the reference up where it has fallen behind, and leaves the logits relative to it.
    __device__ void follow(Logits& logits) {
        const float (&tile_top)[2] = logits.tile_top;
        if (__any_sync(kWholeWarp, tile_top[0] - reference[0] > kSlack || tile_top[1] - reference[1] > kSlack)) {
            UNROLL for (int r = 0; r < 2; ++r) {
                const float ahead = fmaxf(reference[r], tile_top[r]), shrink = fast_exp2(reference[r] - ahead);
                reference[r] = ahead, total[r] *= shrink, scaled[r] *= shrink;
                UNROLL for (int i = 0; i < kOutputs / 2; ++i) out[score_index(r, i)] *= shrink;
            }
        }
        UNROLL for (int r = 0; r < 2; ++r) logits.top[r] -= reference[r], logits.tile_top[r] -= reference[r];
    }

    // Only after `follow`: a huge mask entry would have absorbed the shares.
    __device__ void add_shares(Logits& logits, const QuarterScales& scales, const KeyTile& tile) {
        if (is_uneven(scales)) add_key_shares(logits, tile);
        UNROLL for (int r = 0; r < 2; ++r) logits.top[r] = fmaxf(logits.top[r] + scales.log_share, -kFloatMax);
        if constexpr (kByTile) logits.find_tile_top();
    }

    // Makes the A operand of PV, and adds it to the totals.
    __device__ void weigh(u32 (&weights)[kWeightWords], const Logits& logits, const QuarterScales& scales,
                          float inverse_top, Dither dither) {
        const float ratio = fmaxf(scales.v_scale * inverse_top, 0x1p-60f);
        UNROLL for (int r = 0; r < 2; ++r) {
            const float level = logits.top[r] + (kByTile ? -logits.tile_top[r] : fast_log2(ratio)) + kLogUnitWeight;
            const float sum =
                FAST ? make_bytes(weights, logits, r, level, dither) : make_halves(weights, logits, r, level);
            if constexpr (kByTile) {
                const float of_tile = fast_exp2(logits.tile_top[r]), weighted = of_tile * sum;
                factor[r] = of_tile * (ratio * kLift);
                total[r] = fmaf(weighted, scales.inverse_share, total[r]);
                if constexpr (FAST) scaled[r] = fmaf(weighted, ratio, scaled[r]);
            } else {
                total[r] = fmaf(sum, reciprocal(ratio), total[r]);
            }
        }
    }

    // Adds a tile's product to the output from `first` on: integers, or pairs of fp16.
    template <int kCount>
    __device__ void gather(int first, const u32 (&product)[kCount]) {
        UNROLL for (int i = 0; i < (FAST ? kCount : 2 * kCount); ++i) {
            const float sum = FAST ? __uint_as_float(product[i % kCount]) : unpack<false>(product[i / 2], i % 2);
            out[first + i] = fmaf(sum, factor[i / 2 % 2], out[first + i]);
        }
    }

private:
    // Beside a loud value the others' bytes say little of their weights, so these are totalled before rounding.
    __device__ void add_key_shares(Logits& logits, const KeyTile& tile) {
        const u8* steps = tile.share_steps + threadIdx.x % 4 * kQuarter;
        UNROLL for (int r = 0; r < 2; ++r) {
            const float of_top = fast_exp2(logits.top[r] + kLogUnitWeight);
            UNROLL for (int key = 0; key < kQuarter; ++key) {
                float& x = logits.x[score_index(r, key)];
                total[r] = fmaf(fast_exp2(x), of_top, total[r]);
                x = fmaf(float(*const_cast<const volatile u8*>(steps + key)), -1 / kShareStepsPerOctave, x);
            }
            logits.top[r] += logits.subtract_largest(r);
        }
    }

    // Rounded down, so that no weight passes the largest.
    __device__ static float offset(const Logits& logits, int row, float level) {
        return __fmaf_rd(-logits.peak[row], logits.slope[row], level);
    }

    // Each gives the sum of the row's weights. `level` is log2 of the weight of the thread's largest logit.
    __device__ static float make_bytes(u32 (&weights)[kWeightWords], const Logits& logits, int row, float level,
                                       Dither dither) {
        const float shift = offset(logits, row, level);
        const CrudeExponential crude(logits.peak[row], logits.slope[row], level, dither);
        u32 sum = 0;
        UNROLL for (int key = 0; key < kQuarter; key += 4) {
            auto x = [&](int i) { return logits.x[score_index(row, key + i)]; };
            u32& word = weights[key / 2 + row];
            if (CRUDE && Dither::takes(row, key)) {
                word = crude.bytes(x(0), x(1), x(2), x(3));
            } else {
                float weight[4];
                UNROLL for (int i = 0; i < 4; ++i) {
                    weight[i] = fast_exp2(fmaf(x(i), logits.slope[row], shift));
                    if (Dither::takes(row, key)) weight[i] += i % 2 ? -dither.nudge : dither.nudge;
                }
                word = round_to_bytes(weight);
            }
            sum = add_bytes(word, sum);
        }
        return float(sum);
    }

    __device__ static float make_halves(u32 (&weights)[kWeightWords], const Logits& logits, int row, float level) {
        const float shift = offset(logits, row, level);
        float sum = 0.0f;
        UNROLL for (int key = 0; key < kQuarter; key += 2) {
            auto weight = [&](int i) {
                return fast_exp2(fmaf(logits.x[score_index(row, key + i)], logits.slope[row], shift));
            };
            const float low = weight(0), high = weight(1);
            weights[(key + row) % kWeightWords] = pack_halves(low, high);
            sum += low + high;
        }
        return sum;
    }
};
