// Mean and mean deviation of each channel of Q, K and V, over a sample of live tokens.
// They only condition the data: any values give the right result, and good ones a precise result.
#pragma once

#include "numeric.cuh"

constexpr int kStatisticsWarps = kStatisticsThreads / 32;
constexpr int kSamplesPerThread = kSamples / kStatisticsWarps;

// Combines one value per warp, lane by lane, in a fixed order.
template <typename T, typename Combine>
__device__ inline T across_warps(T value, Combine combine) {
    __shared__ T smem[kStatisticsWarps][32];
    __syncthreads();
    smem[threadIdx.x / 32][threadIdx.x % 32] = value;
    __syncthreads();
    value = smem[0][threadIdx.x % 32];
    UNROLL for (int warp = 1; warp < kStatisticsWarps; ++warp) value = combine(value, smem[warp][threadIdx.x % 32]);
    return value;
}

struct LiveKeys {
    float top_entry;
    int first, last;
};

__device__ inline LiveKeys find_live_keys(const KeyMask& mask, int keys) {
    float top = -infinity();
#pragma unroll 8
    for (int key = threadIdx.x; key < keys; key += kStatisticsThreads) top = fmaxf(top, mask[key]);
    top = across_warps(lanes_max<32>(top), [](float a, float b) { return fmaxf(a, b); });
    const float from = live_from(top);

    int2 ends = {keys - 1, 0};
    auto widen = [](int2 a, int2 b) { return int2{min(a.x, b.x), max(a.y, b.y)}; };
#pragma unroll 8
    for (int key = threadIdx.x; key < keys; key += kStatisticsThreads) {
        if (mask[key] >= from) ends = widen(ends, {key, key});
    }
    UNROLL for (int step = 1; step < 32; step *= 2) {
        ends = widen(ends, {__shfl_xor_sync(kWholeWarp, ends.x, step), __shfl_xor_sync(kWholeWarp, ends.y, step)});
    }
    ends = across_warps(ends, widen);
    return {top, ends.x, max(ends.x, ends.y)};
}

__device__ inline float2 moments(const float (&sample)[kSamplesPerThread], const float (&weight)[kSamplesPerThread]) {
    float2 sums = {0.0f, 0.0f};
    UNROLL for (int i = 0; i < kSamplesPerThread; ++i) sums = {fmaf(sample[i], weight[i], sums.x), sums.y + weight[i]};
    sums = across_warps(sums, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
    const float total = fmaxf(sums.y, 1.0f), mean = sums.x / total;
    float deviation = 0.0f;
    UNROLL for (int i = 0; i < kSamplesPerThread; ++i) deviation = fmaf(fabsf(sample[i] - mean), weight[i], deviation);
    return {mean, across_warps(deviation, [](float a, float b) { return a + b; }) / total};
}

// One block per key head, tensor and 32 channels.
extern "C" __global__ void __launch_bounds__(kStatisticsThreads, __CUDA_ARCH__ < 1000 ? 3 : 2)
    int8_attention_statistics(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    follow_previous_kernel();
    constexpr int kBlocksPerTensor = QK_DIM / 32;
    const int head = blockIdx.x / (3 * kBlocksPerTensor), role = blockIdx.x / kBlocksPerTensor % 3;
    const int lane = threadIdx.x % 32, channel = blockIdx.x % kBlocksPerTensor * 32 + lane;
    const Strides& strides = problem.input[role];
    const int group = role == kQuery ? problem.group : 1;
    const int tokens = role == kQuery ? problem.queries : problem.keys;

    const KeyMask mask(buffers, problem, head);
    const bool masked = role != kQuery && mask.type != kAbsent;
    const LiveKeys live = masked ? find_live_keys(mask, tokens) : LiveKeys{0.0f, 0, tokens - 1};

    // Lane i finds the warp's i-th token: one from each of equal stretches, at a place that no image width repeats.
    const int stretch = threadIdx.x / 32 * kSamplesPerThread + lane % kSamplesPerThread;
    const i64 place = stretch * 256 + (stretch * 157 + 128) % 256;
    const int whole = live.last - live.first + 1, cut = max(32 - __clz(whole) - kSpanBits, 0);
    const int picked = live.first + int(place * (whole >> cut << cut) / (256 * kSamples));
    const i64 row =
        head_offset(problem, strides, head, group) + stretch % group * strides.head + picked * strides.token;
    const u32 usable = __ballot_sync(kWholeWarp, !masked || mask[picked] >= live_from(live.top_entry));

    const Element* column = input(buffers, role) + min(channel, HEAD_DIM - 1) * strides.channel;
    float sample[kSamplesPerThread], weight[kSamplesPerThread];
    UNROLL for (int i = 0; i < kSamplesPerThread; ++i) sample[i] = to_float(column[__shfl_sync(kWholeWarp, row, i)]);
    const float gain = role == kValue ? kVHeadroom : role == kKey ? kQkHeadroom : kQkHeadroom * problem.q_sign;
    UNROLL for (int i = 0; i < kSamplesPerThread; ++i) {
        const bool counts = (usable >> i & 1) && channel < HEAD_DIM && is_finite(sample[i]);
        sample[i] = counts ? sample[i] * gain : 0.0f;
        weight[i] = counts;
    }

    // A second round without outliers: one huge token would shift the mean of all others.
    const float2 rough = moments(sample, weight);
    const float per_width = reciprocal(fmaxf(4.0f * rough.y, kTiny));
    UNROLL for (int i = 0; i < kSamplesPerThread; ++i) {
        weight[i] *= __saturatef(2.0f - fabsf(sample[i] - rough.x) * per_width);
    }
    float2 fine = moments(sample, weight);
    // A large mean takes up part of Q's range too. A mean of V that may be sampling noise would give all zeros one
    // rounding error, which never averages out; and in sparse data the outliers are the data.
    if (role == kQuery) fine.y = fmaxf(fine.y, fabsf(fine.x) / 16);
    if (role == kValue) fine = {fabsf(fine.x) < rough.y / 2 ? 0.0f : fine.x, fmaxf(fine.y, rough.y / 2)};

    Head& record = head_record(buffers, head);
    if (threadIdx.x < 32) {
        record.mean[role][channel] = fine.x;
        record.spread[role][channel] = fine.y;
        if (role == kKey && channel == 0) {
            record.top_v_scale = __float_as_uint(kTiny), record.top_entry = live.top_entry;
        }
    }
}
