// What leaving out each key tile would cost the neediest row of a block of queries, from the tiles' summaries:
//
//   need = weight^2 * (the tile's energy + |out - V's mean|^2) / |out|^2
//
// A first pass estimates each row's total weight and its output, and a second the needs, unless the first has
// shown that every tile will be drawn. A warp takes 32 rows.
#pragma once

#include "mma.cuh"
#include "summary.cuh"

constexpr int kRows = 4;  // per thread: two slabs, and two rows of each

// Over the live tiles of a head.
struct HeadSummary {
    float top_mass = -kFloatMax, least_energy = kFloatMax, alive = 0.0f, typical_scale;

    __device__ HeadSummary(const Summary* all, int tiles) {
        float log_scales = 0.0f;
#pragma unroll 8
        for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) {
            const TileSummary summary = summary_of(all, tile);
            top_mass = fmaxf(top_mass, summary.log_mass);
            if (summary.log_mass > -infinity()) {
                log_scales += fast_log2(summary.k_scale), alive += 1.0f;
                least_energy = fminf(least_energy, summary.energy);
            }
        }
        top_mass = lanes_max<32>(top_mass), least_energy = -lanes_max<32>(-least_energy), alive = lanes_sum<32>(alive);
        typical_scale = fast_exp2(lanes_sum<32>(log_scales) * reciprocal(fmaxf(alive, 1.0f)));
    }
};

// A thread's rows, with the two tiles of each summary that its accumulators hold.
struct SurveyRows {
    u32 q[2][kSteps][4];
    float scale[kRows], temper[kRows], top_mass;

    __device__ SurveyRows(const QueryTile& tile, int first_row, const HeadSummary& head) : top_mass(head.top_mass) {
        const int quad = threadIdx.x % 4;
        UNROLL for (int r = 0; r < kRows; ++r) {
            const int row = first_row + 8 * r + threadIdx.x % 32 / 4;
            int squares = 0;
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const uint2 bytes = reinterpret_cast<const uint2*>(&tile.q[2 * step + quad / 2][row])[quad % 2];
                q[r / 2][step][r % 2] = bytes.x, q[r / 2][step][r % 2 + 2] = bytes.y;
                asm("dp4a.s32.s32 %0, %1, %1, %0; dp4a.s32.s32 %0, %2, %2, %0;"
                    : "+r"(squares)
                    : "r"(bytes.x), "r"(bytes.y));
            }
            const float norm = __fsqrt_rz(lanes_sum<4>(squares));
            const float spread = tile.scale[row] * head.typical_scale * (norm * kKeyRms);
            temper[r] = clamp(kTrustedSpread * reciprocal(spread), kTiny, 1.0f);
            scale[r] = tile.scale[row] * temper[r];
        }
    }

    __device__ void weigh(float (&weight)[kRows][2], TileSummary (&tiles)[2], const Summary& summary) const {
        const int lane = threadIdx.x % 32, first = lane % 4 * 2;
        float slope[kRows][2], offset[kRows][2];
        UNROLL for (int t = 0; t < 2; ++t) {
            tiles[t] = summary.tiles[first + t];
            UNROLL for (int r = 0; r < kRows; ++r) {
                slope[r][t] = scale[r] * tiles[t].k_scale;
                offset[r][t] = fmaf(slope[r][t], -kMagic, (tiles[t].log_mass - top_mass) * temper[r]);
                weight[r][t] = 0.0f;
            }
        }
        alignas(16) float share[2][kPools];
        UNROLL for (int i = 0; i < kPools / 2; ++i) {
            reinterpret_cast<float4*>(share)[i] = reinterpret_cast<const float4*>(summary.pool_share[first])[i];
        }
        UNROLL for (int pair = 0; pair < kPools / 2; ++pair) {
            u32 scores[2][2][4];  // [pool][slab]
            UNROLL for (int i = 0; i < 16; ++i) scores[i / 8][i / 4 % 2][i % 4] = __float_as_uint(kMagic);
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const uint4 keys = *reinterpret_cast<const uint4*>(summary.k[pair][step][lane]);
                const u32 b[4] = {keys.x, keys.y, keys.z, keys.w};
                UNROLL for (int i = 0; i < 4; ++i) mma_signed(scores[i / 2][i % 2], q[i % 2][step], b + i / 2 * 2);
            }
            UNROLL for (int i = 0; i < 16; ++i) {
                const int pool = i / 8, r = i / 2 % 4, t = i % 2;
                const float logit = fmaf(__uint_as_float(scores[pool][r / 2][i % 4]), slope[r][t], offset[r][t]);
                weight[r][t] = fmaf(fast_exp2(logit), share[t][2 * pair + pool], weight[r][t]);
            }
        }
        UNROLL for (int i = 0; i < 2 * kRows; ++i) weight[i / 2][i % 2] = fminf(weight[i / 2][i % 2], 0x1p100f);
    }
};

// A head's summaries, on their way through shared memory.
struct Summaries {
    const Summary* all;
    int count;
    Summary (&smem)[2][kSummariesPerLoad];

    // Calls `action(summary, number)` with each, while the next ones load.
    template <typename Action>
    __device__ void for_each(Action action) const {
#pragma unroll 1
        for (int first = -kSummariesPerLoad, side = 0; first < count; first += kSummariesPerLoad, side ^= 1) {
            Copy<sizeof(smem[0])> copy(smem[side ^ 1]);
            copy.start(all + min(first + kSummariesPerLoad, count - kSummariesPerLoad));
#pragma unroll 1
            for (int i = 0; i < kSummariesPerLoad && first >= 0; ++i) action(smem[side][i], first + i);
            copy.finish();
            __syncthreads();
        }
    }
};

// What the first pass finds of each row.
struct RowEstimates {
    float per_weight[kRows];  // 1 / (total weight * |out|)
    float away[kRows];        // |out - V's mean|^2
    float least_weight = kFloatMax;  // of the first row's live tiles

    __device__ RowEstimates(const SurveyRows& rows, const Summaries& summaries, const Head& record) {
        float sketch[2][kSketchDim / 2] = {}, total[kRows] = {}, noise[kRows] = {};
        auto of_row = [&](int r, int i) -> float& { return sketch[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2]; };
        // Weights are kept within fp16 by a unit that follows their maximum.
        float per_unit[kRows] = {0x1p100f, 0x1p100f, 0x1p100f, 0x1p100f};
        summaries.for_each([&](const Summary& summary, int) {
            float weight[kRows][2], largest = 0.0f;
            TileSummary tiles[2];
            rows.weigh(weight, tiles, summary);
            UNROLL for (int t = 0; t < 2; ++t) {
                if (tiles[t].log_mass > -infinity()) least_weight = fminf(least_weight, weight[0][t]);
            }
            UNROLL for (int r = 0; r < kRows; ++r) {
                largest = fmaxf(largest, fmaxf(weight[r][0], weight[r][1]) * per_unit[r]);
            }
            if (__any_sync(kWholeWarp, largest > 0x1p14f)) {
                UNROLL for (int r = 0; r < kRows; ++r) {
                    const float top = lanes_max<4>(fmaxf(weight[r][0], weight[r][1]));
                    const float wanted = fminf(per_unit[r], reciprocal(top));
                    const float shrink = wanted * reciprocal(per_unit[r]);
                    per_unit[r] = wanted, total[r] *= shrink, noise[r] *= shrink * shrink;
                    UNROLL for (int i = 0; i < kSketchDim / 4; ++i) of_row(r, i) *= shrink;
                }
            }
            u32 halves[kRows];
            UNROLL for (int r = 0; r < kRows; ++r) {
                const float a = weight[r][0] * per_unit[r], b = weight[r][1] * per_unit[r];
                halves[r] = pack_halves(a, b);
                total[r] += a + b;
                noise[r] = fmaf(a * a, tiles[0].noise, fmaf(b * b, tiles[1].noise, noise[r]));
            }
            const uint4 values = *reinterpret_cast<const uint4*>(summary.sketch[threadIdx.x % 32]);
            const u32 b[4] = {values.x, values.y, values.z, values.w};
            UNROLL for (int i = 0; i < 8; ++i) {
                mma_eight_halves(sketch[i % 2] + i / 2 * 4, halves + i % 2 * 2, b[i / 2]);
            }
        });
        UNROLL for (int r = 0; r < kRows; ++r) {
            const float per_total = reciprocal(lanes_sum<4>(total[r]));
            float size = noise[r] * per_total * per_total;
            away[r] = 0.0f;
            UNROLL for (int i = 0; i < kSketchDim / 4; ++i) {
                const float centred = of_row(r, i) * per_total;
                const float whole = centred + record.mean_sketch[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
                away[r] = fmaf(centred, centred, away[r]), size = fmaf(whole, whole, size);
            }
            away[r] = lanes_sum<4>(away[r]);
            per_weight[r] = per_unit[r] * per_total * rsqrtf(lanes_sum<4>(size));
        }
        least_weight = -lanes_max<4>(-least_weight);
    }

    // Whether the first row alone gives every tile a chance at which the block goes dense.
    __device__ bool needs_all(const HeadSummary& head, float tolerance) const {
        const float least_root = least_weight * per_weight[0] * __fsqrt_rz(head.least_energy * head.alive);
        return least_root > kDenseFrom * kEvenSpending * tolerance;
    }
};

// Leaves each tile's need in `needs`: negative for a dead tile. NaN, from a bad query or value, counts as no need.
__device__ inline void survey(const Buffers& buffers, const Problem& problem, const WorkItem& item, float* needs) {
    const Summary* all = summaries(buffers, problem, item.head);
    const int count = summary_count(problem), first_row = item.first_query + threadIdx.x / 32 * 32;
    for (int tile = threadIdx.x; tile < count * kSummaryTiles; tile += THREADS) {
        needs[tile] = summary_of(all, tile).log_mass > -infinity() ? 0.0f : -1.0f;
    }
    const QueryTile& queries = query_tiles(buffers, problem, item.query_head)[first_row / kQueryTile];
    const HeadSummary head(all, problem.key_tiles);
    const SurveyRows rows(queries, first_row % kQueryTile, head);
    __shared__ Summary smem[2][kSummariesPerLoad];
    const Summaries stream{all, count, smem};
    const RowEstimates estimates(rows, stream, head_record(buffers, item.head));
    // Needs that are all 0 are drawn as unknown ones, which is densely.
    if (__syncthreads_or(buffers.fixed_density == 0.0f && estimates.needs_all(head, buffers.tolerance))) return;
    stream.for_each([&](const Summary& summary, int number) {
        float weight[kRows][2], need[2] = {};
        TileSummary tiles[2];
        rows.weigh(weight, tiles, summary);
        UNROLL for (int i = 0; i < 2 * kRows; ++i) {
            const int r = i / 2, t = i % 2;
            const float relative = weight[r][t] * estimates.per_weight[r];
            need[t] = fmaxf(need[t], relative * relative * (tiles[t].energy + estimates.away[r]));
        }
        // Lanes 0 to 3 gather the first tiles of their pairs, and lanes 4 to 7 the second.
        const int lane = threadIdx.x % 32, second = lane / 4 % 2;
        float own = fmaxf(second ? need[1] : need[0], __shfl_xor_sync(kWholeWarp, second ? need[0] : need[1], 4));
        UNROLL for (int step = 8; step < 32; step *= 2) own = fmaxf(own, __shfl_xor_sync(kWholeWarp, own, step));
        if (lane < 8 && own > 0.0f) {
            int* slot = reinterpret_cast<int*>(needs) + number * kSummaryTiles + lane % 4 * 2 + second;
            atomicMax(slot, __float_as_int(fminf(own, 1e30f)));
        }
    });
}
