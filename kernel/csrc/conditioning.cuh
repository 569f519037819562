// From a head's statistics to a factor and a shift for each channel. One warp works them out, once per block.
#pragma once

#include "numeric.cuh"

constexpr int kChannelsPerLane = QK_DIM / 32;

struct alignas(16) Conditioning {
    float gain[QK_DIM];       // a value becomes value * gain + shift; both are 0 past the head dim
    float shift[QK_DIM];
    float direction[QK_DIM];  // for K, that of Q's mean; for Q, K's mean itself
    float size;               // for Q and K the norm of Q's mean; for V the widest spread
};

// log2 of each channel's spread over the geometric mean of all; one that the sample saw as constant counts as average.
// Returns the widest spread.
__device__ inline float relative_levels(const float* spread, float lowest, float (&level)[kChannelsPerLane]) {
    const int lane = threadIdx.x % 32;
    float widest = kTiny, sum = 0.0f;
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        level[i] = fmaxf(spread[32 * i + lane], kTiny);
        widest = fmaxf(widest, level[i]);
    }
    widest = lanes_max<32>(widest);
    auto is_known = [&](int i) { return level[i] > -14.0f && 32 * i + lane < HEAD_DIM; };
    int known = 0;
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        level[i] = fast_log2(level[i] * reciprocal(widest));
        if (is_known(i)) sum += level[i];
        known += __popc(__ballot_sync(kWholeWarp, is_known(i)));
    }
    const float average = lanes_sum<32>(sum) * reciprocal(known);
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) level[i] = is_known(i) ? fmaxf(level[i] - average, lowest) : 0.0f;
    return widest;
}

// Scaling a channel up in Q and down in K changes no score, and evens out the two rounding errors.
__device__ inline void condition_scores(const Head& head, int role, float input_sign, Conditioning& out) {
    const int lane = threadIdx.x % 32;
    float q_level[kChannelsPerLane], k_level[kChannelsPerLane], q_mean[kChannelsPerLane], own_mean[kChannelsPerLane];
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        q_mean[i] = head.mean[kQuery][32 * i + lane];
        own_mean[i] = head.mean[role][32 * i + lane];
    }
    relative_levels(head.spread[kQuery], -4.0f, q_level);
    relative_levels(head.spread[kKey], -4.0f, k_level);

    float largest = kTiny, squares = 0.0f;
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        const u32 channel = 32 * i + lane;
        const float sign = channel >= HEAD_DIM ? 0.0f : channel_sign(channel);
        const float balance = clamp(0.5f * (k_level[i] - q_level[i]), -4.0f, 4.0f);
        const float gain = sign * fast_exp2(role == kQuery ? balance : -balance);
        out.gain[channel] = gain * (input_sign * kQkHeadroom);
        out.shift[channel] = gain * -own_mean[i];
        q_mean[i] *= sign * fast_exp2(balance);
        largest = fmaxf(largest, fabsf(q_mean[i]));
    }
    largest = lanes_max<32>(largest);
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        q_mean[i] *= reciprocal(largest);
        squares = fmaf(q_mean[i], q_mean[i], squares);
    }
    squares = fmaxf(lanes_sum<32>(squares), 1.0f);
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        const int channel = 32 * i + lane;
        out.direction[channel] = role == kKey ? q_mean[i] * rsqrtf(squares) : head.mean[kKey][channel];
    }
    if (lane == 0) out.size = largest * (squares * rsqrtf(squares));
}

// With `publish`, also stores what the epilogue needs to undo it.
__device__ inline void condition_values(Head& head, bool publish, Conditioning& out) {
    const int lane = threadIdx.x % 32;
    float level[kChannelsPerLane], mean[kChannelsPerLane];
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) mean[i] = head.mean[kValue][32 * i + lane];
    const float widest = relative_levels(head.spread[kValue], -1.0f, level);
    UNROLL for (int i = 0; i < kChannelsPerLane; ++i) {
        const int channel = 32 * i + lane;
        const float gain = channel < HEAD_DIM ? fast_exp2(-level[i]) : 0.0f;
        out.gain[channel] = gain * kVHeadroom;
        out.shift[channel] = gain * -mean[i];
        if (publish) head.out_gain[channel] = fast_exp2(level[i]), head.out_mean[channel] = mean[i];
    }
    if (lane == 0) out.size = widest;
}
