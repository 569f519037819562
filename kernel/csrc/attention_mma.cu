// The main loop for cards without wgmma. Each warp keeps SLABS x 16 queries in registers and takes them through the key
// tiles, while the next tile is on its way.
#define LAB_BEFORE_EXP
#define LAB_EXP fast_exp2
#include "mma.cuh"
#include "softmax.cuh"

static_assert(STAGES == 2 && STAGES * sizeof(KeyTile) == SHARED_BYTES && BLOCK_M == THREADS / 32 * SLABS * 16);

struct Queries {
    u32 fragments[QK_DIM / 32][4];
    float seed[2];

    __device__ void load(const QueryTile& tile, int row) {
        UNROLL for (int i = 0; i < QK_DIM / 8; ++i) {
            fragments[i / 4][i % 4] = reinterpret_cast<const u32*>(&tile.q[i / 2][row + i % 2 * 8])[threadIdx.x % 4];
        }
        UNROLL for (int r = 0; r < 2; ++r) seed[r] = tile.seed[row + 8 * r];
    }
};

// The B fragments of 16 rows by 32 bytes.
template <int kColumns, int kRows>
__device__ inline void load_operand(u32 (&b)[4], const uint4 (&smem)[kColumns][kRows], int step, int block) {
    const int lane = threadIdx.x % 32;
    load_matrices(b, &smem[lane / 8 % 2][lane / 16 * 8 + lane % 8] + 2 * step * kRows + 16 * block);
}

__device__ inline void compute_scores(u32 (&scores)[SLABS][kScores], const Queries (&queries)[SLABS], const KeyTile& tile) {
    UNROLL for (int block = 0; block < BLOCK_N / 16; ++block) {
        alignas(16) float seed[4];
        *reinterpret_cast<float4*>(seed) = reinterpret_cast<const float4*>(tile.seed + threadIdx.x % 4 * kQuarter)[block];
        UNROLL for (int s = 0; s < SLABS; ++s) {
            UNROLL for (int i = 0; i < 8; ++i) {
                scores[s][8 * block + score_index(i % 2, i / 2)] =
                    __float_as_uint(fmaf(queries[s].seed[i % 2], seed[i / 2], kMagic));
            }
        }
    }
    UNROLL for (int step = 0; step < QK_DIM / 32; ++step) {
        UNROLL for (int block = 0; block < BLOCK_N / 16; ++block) {
            u32 b[4];
            load_operand(b, tile.k, step, block);
            UNROLL for (int s = 0; s < SLABS; ++s) {
                mma_signed(scores[s] + 8 * block, queries[s].fragments[step], b);
                mma_signed(scores[s] + 8 * block + 4, queries[s].fragments[step], b + 2);
            }
        }
    }
}

__device__ inline void add_values(Slab (&slabs)[SLABS], const u32 (&weights)[SLABS][kWeightWords], const KeyTile& tile,
                                  const QuarterScales& scales) {
    float factor[SLABS][2];
    if constexpr (FAST) {
        UNROLL for (int s = 0; s < SLABS; ++s) slabs[s].account(factor[s], weights[s], scales);
    }
    UNROLL for (int block = 0; block < V_DIM / 16; ++block) {
        u32 product[SLABS][8] = {};
        UNROLL for (int step = 0; step < kWeightWords / 4; ++step) {
            u32 b[4];
            load_operand(b, tile.v, step, block);
            UNROLL for (int i = 0; i < 2 * SLABS; ++i) {
                const int s = i / 2, half = i % 2;
                if constexpr (FAST) mma_unsigned(product[s] + 4 * half, weights[s] + 4 * step, b + 2 * half);
                else mma_halves(slabs[s].out + 8 * block + 4 * half, weights[s] + 4 * step, b + 2 * half);
            }
        }
        if constexpr (FAST) {
            UNROLL for (int s = 0; s < SLABS; ++s) slabs[s].gather(8 * block, product[s], factor[s]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    int8_attention_main(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    extern __shared__ KeyTile smem[];
    const WorkItem item(problem, blockIdx.x);
    const int first_query = item.first_query + threadIdx.x / 32 * SLABS * 16, query = first_query + threadIdx.x % 32 / 4;
    const int tiles = visible_tiles(problem, item.first_query + BLOCK_M);
    const KeyTile* gmem = key_tiles(buffers, problem, item.head);
    TileCopy copy;
    copy.start(smem[0], gmem[0]);

    const QueryTile& query_tile = query_tiles(buffers, problem, item.query_head)[query / kQueryTile];
    Queries queries[SLABS];
    Slab slabs[SLABS];
    UNROLL for (int s = 0; s < SLABS; ++s) {
        queries[s].load(query_tile, query % kQueryTile + 16 * s);
        slabs[s].start(query_tile, query % kQueryTile + 16 * s, head_record(buffers, item.head));
    }

#pragma unroll 1
    for (int index = 0; index < tiles; ++index) {
        KeyTile& tile = smem[index % 2];
        copy.finish(tile);
        __syncthreads();
        if (index + 1 < tiles) copy.start(smem[(index + 1) % 2], gmem[index + 1]);
        const int first_key = index * BLOCK_N;
        if (is_dead(tile) || (CAUSAL && first_key >= first_query + SLABS * 16)) continue;

        u32 scores[SLABS][kScores], weights[SLABS][kWeightWords];
        compute_scores(scores, queries, tile);
        const QuarterScales scales = tile.scales[threadIdx.x % 4];
        const bool masked = needs_masking(tile, first_key, first_query);
        UNROLL for (int s = 0; s < SLABS; ++s) {
            slabs[s].weigh(weights[s], scores[s], scales, masked, [&](float (&logits)[kScores]) {
                apply_masks(logits, buffers, problem, item, query + 16 * s, first_key);
            });
        }
        add_values(slabs, weights, tile, scales);
    }
    UNROLL for (int s = 0; s < SLABS; ++s) slabs[s].store(buffers, problem, item, query + 16 * s);
}
