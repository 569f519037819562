// From a slab's sums to the output: normalized, with V's conditioning undone, in token-major memory.
#pragma once

#include "softmax.cuh"

constexpr float kLiftedStep = FAST ? 0x1p-49f : 1.0f;  // kLift times the smallest subnormal float

// Four channels from `channel` on, as far as the row has them.
__device__ inline void store_channels(Element* row, int channel, const float (&y)[4]) {
    union {
        Storage<DTYPE>::Four vector;
        Element elements[4];
        uint2 pairs;
    } packed;
    if constexpr (DTYPE == kFloat32) {
        UNROLL for (int i = 0; i < 4; ++i) packed.elements[i] = limit(y[i]);
    } else {
        packed.pairs = {pack_output(y[0], y[1]), pack_output(y[2], y[3])};
    }
    if constexpr (HEAD_DIM % 4 == 0) {
        auto* four = reinterpret_cast<Storage<DTYPE>::Four*>(row + channel);
        if (HEAD_DIM == V_DIM || channel < HEAD_DIM) *four = packed.vector;
    } else {
        UNROLL for (int i = 0; i < 4; ++i) if (channel + i < HEAD_DIM) row[channel + i] = packed.elements[i];
    }
}

// `query` is the thread's first row.
__device__ inline void store_output(const Slab& slab, const Buffers& buffers, const Problem& problem,
                                    const WorkItem& item, int query, float2 q_scale) {
    const Head& head = head_record(buffers, item.head);
    const u32 heads = problem.kv_heads * problem.group, flat = flat_head(problem, item.query_head);
    const int quad = threadIdx.x % 4;
    Element* row[2];
    float zero[2], factor[2], keep[2];
    UNROLL for (int r = 0; r < 2; ++r) {
        const i64 token = i64(flat / heads) * problem.queries + output_row(problem, query + 8 * r);
        row[r] = static_cast<Element*>(buffers.out) + (token * heads + flat % heads) * HEAD_DIM;
        const float sum = lanes_sum<4>(slab.total[r]);
        factor[r] = sum == 0.0f ? 0.0f : 1.0f / kLiftedStep * reciprocal(sum);
        zero[r] = FAST ? lanes_sum<4>(slab.scaled[r]) * (kValueZero * kLiftedStep) * factor[r] : 0.0f;
        // A fully masked row gives zeros, and a query that is not finite gives NaN.
        keep[r] = fmaf(r ? q_scale.y : q_scale.x, 0.0f, sum == 0.0f ? 0.0f : 1.0f / kVHeadroom);
        if (buffers.lse && quad == 0 && query + 8 * r < problem.queries) {
            float* lse = buffers.lse + i64(flat) * problem.queries + output_row(problem, query + 8 * r);
            *lse = fmaf(slab.reference[r] + (fast_log2(sum) - kLogUnitWeight), 1 / kLog2E, __ldcg(lse));
        }
    }
    float top = top_scale(head);
    if (top == kTiny) top = 0.0f;  // V is constant
    UNROLL for (int block = 0; block < V_DIM / 16; ++block) {
        if (V_DIM > 192 && block % 4 == 0) __syncwarp();  // or the loads below run so far ahead that they spill
        const int channel = 16 * block + 4 * quad;
        alignas(16) float gain[4], mean[4];
        *reinterpret_cast<float4*>(gain) = __ldg(reinterpret_cast<const float4*>(head.out_gain + channel));
        *reinterpret_cast<float4*>(mean) = __ldg(reinterpret_cast<const float4*>(head.out_mean + channel));
        UNROLL for (int r = 0; r < 2; ++r) {
            float y[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                const float steps = fmaf(slab.out[8 * block + score_index(r, i)], factor[r], -zero[r]);
                y[i] = fmaf(steps, top * gain[i], mean[i]) * keep[r];
            }
            if constexpr (WGMMA) pin(y);  // or the compiler branches around each store's arithmetic
            if (query + 8 * r < problem.queries) store_channels(row[r], channel, y);
        }
    }
}
