// The main loop for cards without wgmma. Each warp takes SLABS x 16 queries through the key tiles. A tile's values load
// while its scores are computed, and the next tile's keys while the values are in use.
#include "epilogue.cuh"
#include "mma.cuh"

struct Shared {
    KeyTile keys;
    QueryTile queries[BLOCK_M / kQueryTile];
    // Here to spare the loop's registers.
    WorkItem item;
    Visits visits;
    float inverse_top;
};
static_assert(sizeof(Shared) == SHARED_BYTES && BLOCK_M == THREADS / 32 * SLABS * 16);

// Loads are not moved up past this. Without it the compiler fetches so far ahead that it spills.
__device__ inline void limit_lookahead() { __syncwarp(); }

// Where that is not enough: a branch that is never taken, but needs `last`, keeps what follows from overlapping it.
__device__ inline void limit_overlap(u32 last, const Problem& problem) {
    if (last == problem.keys && problem.keys < 0) __trap();
}

// `row` is the warp's first row in its tile of queries.
__device__ inline void compute_scores(u32 (&scores)[SLABS][kScores], const QueryTile& queries, u32 row,
                                      const KeyTile& keys) {
    const u32 lane = threadIdx.x % 32;
    float q_seed[SLABS][2];
    UNROLL for (int i = 0; i < 2 * SLABS; ++i) q_seed[i / 2][i % 2] = queries.seed[row + 8 * i + lane / 4];
    UNROLL for (int block = 0; block < BLOCK_N / 16; ++block) {
        alignas(16) float k_seed[4];
        *reinterpret_cast<float4*>(k_seed) = reinterpret_cast<const float4*>(keys.seed)[4 * block + lane % 4];
        UNROLL for (int i = 0; i < 8 * SLABS; ++i) {
            const int s = i / 8, r = i % 2, key = i % 8 / 2;
            scores[s][8 * block + score_index(r, key)] = __float_as_uint(fmaf(q_seed[s][r], k_seed[key], kMagic));
        }
    }
    UNROLL for (int step = 0; step < QK_DIM / 32; ++step) {
        u32 a[SLABS][4], b[4];
        UNROLL for (int s = 0; s < SLABS; ++s) {
            load_matrices(a[s], &queries.q[lane / 16][row + lane % 16] + 2 * step * kQueryTile + 16 * s);
        }
        UNROLL for (int block = 0; block < BLOCK_N / 16; ++block) {
            load_operand(b, keys.k, step, block);
            UNROLL for (int s = 0; s < SLABS; ++s) {
                mma_signed(scores[s] + 8 * block, a[s], b);
                mma_signed(scores[s] + 8 * block + 4, a[s], b + 2);
            }
        }
    }
}

__device__ inline void add_values(Slab (&slabs)[SLABS], const u32 (&weights)[SLABS][kWeightWords], const KeyTile& tile,
                                  const Problem& problem) {
    constexpr bool kCrowded = !FAST || V_DIM > 192 || (__CUDA_ARCH__ >= 1000 && SLABS * (V_DIM + BLOCK_N) > 320);
    const u32 (&last)[kWeightWords] = weights[SLABS - 1];
    if (kCrowded) limit_overlap(last[kWeightWords - 1] + last[kWeightWords - 2], problem);
    UNROLL for (int block = 0; block < V_DIM / 16; ++block) {
        if (block && block % 2 == 0) limit_lookahead();
        if (block && block % 4 == 0 && kCrowded) {
            limit_overlap(__float_as_uint(slabs[SLABS - 1].out[8 * block - 1]), problem);
        }
        u32 product[SLABS][FAST ? 8 : 4] = {};
        UNROLL for (int step = 0; step < kWeightWords / 4; ++step) {
            u32 b[4];
            load_operand(b, tile.v, step, block);
            UNROLL for (int i = 0; i < 2 * SLABS; ++i) {
                const int s = i / 2, half = i % 2;
                if constexpr (FAST) mma_unsigned(product[s] + 4 * half, weights[s] + 4 * step, b + 2 * half);
                else if constexpr (HALF_SUMS) mma_halves(product[s] + 2 * half, weights[s] + 4 * step, b + 2 * half);
                else mma_halves(slabs[s].out + 8 * block + 4 * half, weights[s] + 4 * step, b + 2 * half);
            }
        }
        if constexpr (kByTile) {
            UNROLL for (int s = 0; s < SLABS; ++s) slabs[s].gather(8 * block, product[s]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    int8_attention_main(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    extern __shared__ Shared shared[];
    Shared& smem = shared[0];
    const u32 index = SPARSE ? queue(buffers, problem).items[blockIdx.x] : blockIdx.x;
    const WorkItem item(problem, index);
    const Visits visits(buffers, problem, index, item);
    const u32 warp_row = threadIdx.x / 32 * SLABS * 16, row = warp_row % kQueryTile + threadIdx.x % 32 / 4;
    auto query = [&](int s) { return int(smem.item.first_query + warp_row + 16 * s + threadIdx.x % 32 / 4); };
    const QueryTile& queries = smem.queries[warp_row / kQueryTile];
    __builtin_assume(visits.count > 0);
    Visit visit = visits[0];
    const KeyTile* gmem = key_tiles(buffers, problem, item.head) + visit.tile();

    Copy<sizeof(smem.queries)> query_copy(smem.queries);
    Copy<sizeof(KeyTile) - sizeof(KeyTile::v)> key_copy(&smem.keys);
    Copy<sizeof(KeyTile::v)> value_copy(smem.keys.v);
    query_copy.start(query_tiles(buffers, problem, item.query_head) + item.first_query / kQueryTile);
    key_copy.start(gmem);
    if (threadIdx.x == 0) {
        smem.item = item, smem.visits = visits;
        smem.inverse_top = reciprocal(top_scale(head_record(buffers, item.head)));
    }
    query_copy.finish();

    Slab slabs[SLABS];
    auto q_scale = [&](int s) { return float2{queries.scale[row + 16 * s], queries.scale[row + 16 * s + 8]}; };
#pragma unroll 1
    for (int i = 0; i < visits.count; ++i) {
        key_copy.finish();
        __syncthreads();
        // The last round loads its own keys again, which is cheaper than a branch.
        const Visit next = smem.visits[min(i + 1, visits.count - 1)];
        auto start_next = [&] {
            gmem += next.tile() - visit.tile(), visit = next;
            key_copy.start(gmem);
        };
        if (is_dead(smem.keys)) {
            __syncthreads();
            start_next();
            continue;
        }
        value_copy.start(gmem->v);

        u32 scores[SLABS][kScores], weights[SLABS][kWeightWords];
        const int first_key = visit.tile() * BLOCK_N;
        compute_scores(scores, queries, warp_row % kQueryTile, smem.keys);
        const QuarterScales scales = smem.keys.scales[threadIdx.x % 4];
        const bool masked = needs_masking(smem.keys, first_key, smem.item.first_query + warp_row) || is_uneven(scales);
        Logits logits[SLABS];
        if (masked) {
            UNROLL for (int s = 0; s < SLABS; ++s) {
                logits[s].read_masked(scores[s], q_scale(s), scales, visit.log_weight(), [&](float (&x)[kScores]) {
                    apply_masks(x, buffers, problem, smem.item, query(s), first_key);
                });
                slabs[s].follow(logits[s]);
                slabs[s].add_shares(logits[s], scales, smem.keys);
            }
        } else {
            UNROLL for (int s = 0; s < SLABS; ++s) {
                logits[s].read_plain(scores[s], q_scale(s), scales, visit.log_weight());
            }
            UNROLL for (int s = 0; s < SLABS; ++s) slabs[s].follow(logits[s]);
        }
        const Dither dither(visit.tile());
        UNROLL for (int s = 0; s < SLABS; ++s) slabs[s].weigh(weights[s], logits[s], scales, smem.inverse_top, dither);
        value_copy.finish();
        __syncthreads();
        start_next();
        add_values(slabs, weights, smem.keys, problem);
    }
    key_copy.finish();
    UNROLL for (int s = 0; s < SLABS; ++s) store_output(slabs[s], buffers, problem, smem.item, query(s), q_scale(s));
}
