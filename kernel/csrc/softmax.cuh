// Online softmax for one slab of 16 query rows. A thread holds two rows, eight apart.
#pragma once

#include "masking.cuh"

constexpr int kOutputs = V_DIM / 2;
constexpr int kWeightWords = BLOCK_N / (FAST ? 8 : 4);

// The reference of a row may lag its maximum by this many powers of two, so the output is rarely rescaled.
constexpr float kSlack = FAST ? 20.0f : 4.0f;
constexpr float kLogFullByte = 7.994353436858858f;  // log2(255)
// Added to every eighth weight before rounding, to stand in for the many small ones that round to zero.
constexpr float kNudge = 7.0f / 16;
constexpr float kLogHalfWeight = 10.0f;  // keeps small fp16 weights normal
// Products of bytes are read as multiples of 2^-149; this lifts them back into range.
constexpr float kLift = 0x1p100f;

struct Slab {
    float out[kOutputs] = {};
    float reference[2] = {-kFloatMax, -kFloatMax};
    float total[2] = {};   // of this thread's weights
    float scaled[2] = {};  // the same with V's scales, to take V's zero point out again
    float factor[2];       // of the current tile's product of bytes

    // From scores, which are the bits of kMagic plus an integer, to the A operand of PV.
    template <bool kMasked, typename ApplyMasks>
    __device__ void weigh(u32 (&weights)[kWeightWords], const u32 (&scores)[kScores], float2 q_scale,
                          const QuarterScales& scales, float inverse_top, ApplyMasks apply) {
        // A logit lies (peak - x) * slope below the thread's largest. `top` is that largest and `tile_max` the quad's,
        // both with V's share and against the reference.
        float x[kScores], peak[2], slope[2], top[2], tile_max[2];
        UNROLL for (int i = 0; i < kScores; ++i) x[i] = __uint_as_float(scores[i]);
        UNROLL for (int r = 0; r < 2; ++r) {
            // Never 0, which would revive a dead key's -inf, and never so large that a logit overflows.
            slope[r] = fminf(fmaf(r ? q_scale.y : q_scale.x, scales.k_scale, 0x1p-100f), 0x1p100f);
        }
        if constexpr (kMasked) {
            UNROLL for (int i = 0; i < kScores; ++i) x[i] = (x[i] - kMagic) * slope[i / 2 % 2];
            apply(x);
            UNROLL for (int r = 0; r < 2; ++r) {
                top[r] = -kFloatMax, peak[r] = 0.0f, slope[r] = 1.0f;
                UNROLL for (int key = 0; key < kQuarter; ++key) top[r] = fmaxf(top[r], x[score_index(r, key)]);
                UNROLL for (int key = 0; key < kQuarter; ++key) x[score_index(r, key)] -= top[r];
            }
        } else {
            UNROLL for (int r = 0; r < 2; ++r) {
                int largest = 0;
                UNROLL for (int i = 0; i < kQuarter; ++i) largest = max(largest, int(scores[score_index(r, i)]));
                peak[r] = __int_as_float(largest);
                top[r] = fmaf(peak[r] - kMagic, slope[r], scales.log_share);
                // A steeper slope would magnify the rounding of peak * slope; a score's last bit is noise anyway.
                slope[r] = fminf(slope[r], 0.25f);
            }
        }
        UNROLL for (int r = 0; r < 2; ++r) tile_max[r] = lanes_max<4>(top[r]);
        follow(tile_max);
        UNROLL for (int r = 0; r < 2; ++r) top[r] -= reference[r], tile_max[r] -= reference[r];
        if constexpr (kMasked) {
            // Only now: a huge mask entry would have absorbed the share.
            UNROLL for (int r = 0; r < 2; ++r) {
                top[r] = fmaxf(top[r] + scales.log_share, -kFloatMax);
                if constexpr (FAST) tile_max[r] = lanes_max<4>(top[r]);
            }
        }

        const float ratio = fmaxf(scales.v_scale * inverse_top, 0x1p-60f);
        UNROLL for (int r = 0; r < 2; ++r) {
            const float level =
                FAST ? top[r] - tile_max[r] + kLogFullByte : top[r] + (kLogHalfWeight + fast_log2(ratio));
            top[r] = __fmaf_rd(-peak[r], slope[r], level);  // down, so that no weight passes 255
        }
        float sum[2] = {};
        UNROLL for (int word = 0; word < kWeightWords; ++word) {
            constexpr int kPerWord = FAST ? 4 : 2;
            const int r = word % 2;
            float p[kPerWord];
            UNROLL for (int i = 0; i < kPerWord; ++i) {
                p[i] = fast_exp2(fmaf(x[score_index(r, word / 2 * kPerWord + i)], slope[r], top[r]));
            }
            if (FAST && word / 2 % 2 == 0) p[0] += kNudge;
            if constexpr (FAST) weights[word] = pack_weights(p[0], p[1], p[kPerWord - 2], p[kPerWord - 1]);
            else weights[word] = pack_halves(p[0], p[1]), sum[r] += p[0] + p[1];
        }
        UNROLL for (int r = 0; r < 2; ++r) {
            if constexpr (FAST) {
                // Bytes count against their tile's maximum.
                u32 bytes = 0;
                UNROLL for (int word = r; word < kWeightWords; word += 2) bytes = add_bytes(weights[word], bytes);
                const float weight = fast_exp2(tile_max[r]), weighted = weight * float(bytes);
                factor[r] = weight * (ratio * kLift);
                total[r] = fmaf(weighted, scales.inverse_share, total[r]);
                scaled[r] = fmaf(weighted, ratio, scaled[r]);
            } else {
                total[r] = fmaf(sum[r], reciprocal(ratio), total[r]);
            }
        }
    }

    template <int kCount>
    __device__ void gather(int first, const u32 (&product)[kCount]) {
        UNROLL for (int i = 0; i < kCount; ++i) {
            out[first + i] = fmaf(__uint_as_float(product[i]), factor[i / 2 % 2], out[first + i]);
        }
    }

private:
    __device__ void follow(const float (&tile_max)[2]) {
        const bool behind = tile_max[0] - reference[0] > kSlack || tile_max[1] - reference[1] > kSlack;
        if (!__any_sync(kWholeWarp, behind)) return;
        UNROLL for (int r = 0; r < 2; ++r) {
            const float ahead = fmaxf(reference[r], tile_max[r]), shrink = fast_exp2(reference[r] - ahead);
            reference[r] = ahead, total[r] *= shrink, scaled[r] *= shrink;
            UNROLL for (int i = 0; i < kOutputs / 2; ++i) out[score_index(r, i)] *= shrink;
        }
    }
};
