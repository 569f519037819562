// One query of every stretch meets all keys: mass[row][tile] is the sum of 2^logit over the tile's keys, where the
// largest of every kPooledKeys neighbours stands for them all.
#pragma once

#include "mma.cuh"
#include "random_numbers.cuh"
#include "survey.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

constexpr int kSteps = QK_DIM / 32;
static_assert(kStretch == 16 && SAMPLED_ROWS % THREADS == 0 && kSampledKeys % BLOCK_N == 0 && 4 % kPooledKeys == 0);

// The A fragments of two rows for this quad, and their scales.
struct RowPair {
    u32 fragments[kSteps][4];
    float scale[2];

    __device__ void load(int which, const QueryTile* tiles, u32 query) {
        const QueryTile& tile = tiles[query / kQueryTile];
        UNROLL for (int column = 0; column < 2 * kSteps; ++column) {
            const u32* words = reinterpret_cast<const u32*>(&tile.q[column][query % kQueryTile]);
            fragments[column / 2][column % 2 * 2 + which] = words[threadIdx.x % 4];
        }
        scale[which] = tile.scale[query % kQueryTile];
    }
};

// The squared distances of a quad's two rows from the mean of the warp's 16, out of their products with each other.
__device__ inline float2 distances_from_mean(const RowPair& rows) {
    u32 products[8] = {};
    for (const auto& a : rows.fragments) {
        const u32 upper[2] = {a[0], a[2]}, lower[2] = {a[1], a[3]};
        mma_signed(products, a, upper);
        mma_signed(products + 4, a, lower);
    }
    const int lane = threadIdx.x % 32;
    const float unit = reciprocal(clamp(lanes_max<32>(fmaxf(rows.scale[0], rows.scale[1])), kTiny, 1 / kTiny));
    const float scale[2] = {rows.scale[0] * unit, rows.scale[1] * unit};
    float distance[2] = {}, all = 0.0f;
    UNROLL for (int i = 0; i < 8; ++i) {
        const int own = i / 2 % 2, other = i / 4, others_quad = lane % 4 * 2 + i % 2;
        const float product = int(products[i]) * scale[own] * __shfl_sync(kWholeWarp, scale[other], 4 * others_quad);
        distance[own] += product * ((own == other && others_quad == lane / 4) - 2.0f / kStretch);
        all += product;
    }
    const float mean_square = lanes_sum<32>(all) / (kStretch * kStretch);
    return {lanes_sum<4>(distance[0]) + mean_square, lanes_sum<4>(distance[1]) + mean_square};
}

// One warp per stretch picks the row that stands out, or else one at random.
extern "C" __global__ void __launch_bounds__(THREADS)
    int8_attention_pick(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    const u32 stretches = query_blocks(problem) * kBlockSamples;
    const u32 query_head = warp_job() / stretches, stretch = warp_job() % stretches, quad = threadIdx.x % 32 / 4;
    RowPair rows;
    UNROLL for (int i = 0; i < 2; ++i) {
        rows.load(i, query_tiles(buffers, problem, query_head), stretch * kStretch + 8 * i + quad);
    }
    const float2 distance = distances_from_mean(rows);
    const float farthest = lanes_max<32>(fmaxf(distance.x, distance.y));
    const float mean = lanes_sum<32>(distance.x + distance.y) / (4 * kStretch);
    const int outlier = lanes_max<32>(distance.y == farthest ? 8 + quad : distance.x == farthest ? quad : 0);
    const int chosen = RandomNumbers(buffers, problem, query_head).row_of_stretch(stretch);
    if (threadIdx.x % 32) return;
    in_scratch<u8>(buffers, problem.picks_at)[warp_job()] = farthest > kOutlier * mean ? outlier : chosen;
}

struct SampledKeys {
    uint4 k[QK_DIM / 16][BLOCK_N];
    TileLogits logits;
};

struct SampledKeysCopy {
    Copy<sizeof(SampledKeys::k)> k;
    Copy<sizeof(TileLogits)> logits;

    __device__ SampledKeysCopy(SampledKeys& smem, const KeyTile& tile, const TileLogits& tile_logits)
        : k(smem.k), logits(&smem.logits) {
        k.start(tile.k), logits.start(&tile_logits);
    }

    __device__ void finish() {
        k.finish(), logits.finish();
#if WGMMA
        publish_shared_memory();
#endif
        __syncthreads();
    }
};

// The integer products of a quad's four rows with one part of a tile's keys.
struct Products {
    static constexpr int kKeys = WGMMA ? 64 : 16;
    u32 of[2][kKeys / 2];

#if WGMMA
    __device__ Products(const RowPair (&rows)[2], const SampledKeys& keys, int part) {
        const u32 k = shared_address(keys.k) / 16 + part * kKeys;
        wgmma_fence();
        UNROLL for (int i = 0; i < 2 * kSteps; ++i) {
            wgmma_sampled(of[i % 2], rows[i % 2].fragments[i / 2], descriptor<BLOCK_N>(k + i / 2 * 2 * BLOCK_N), i < 2);
        }
        wgmma_commit();
        wgmma_wait(of[0]), pin(of[1]);
    }

    __device__ float operator()(int row, int key) const { return int(of[row / 2][score_index(row % 2, key)]); }
#else
    __device__ Products(const RowPair (&rows)[2], const SampledKeys& keys, int part) {
        UNROLL for (int i = 0; i < 16; ++i) of[i / 8][i % 8] = __float_as_uint(kMagic);
        UNROLL for (int s = 0; s < kSteps; ++s) {
            u32 b[4];
            load_operand(b, keys.k, s, part);
            UNROLL for (int i = 0; i < 4; ++i) {
                mma_signed(of[i / 2] + i % 2 * 4, rows[i / 2].fragments[s], b + i % 2 * 2);
            }
        }
    }

    __device__ float operator()(int row, int key) const {
        return __uint_as_float(of[row / 2][score_index(row % 2, key)]) - kMagic;
    }
#endif
};

// The mass of the quad's four rows, one in each of its threads.
__device__ inline float mass_in_tile(const RowPair (&rows)[2], const SampledKeys& keys) {
    const int quarter = threadIdx.x % 4;
    float mass[4] = {}, step[4];
    UNROLL for (int r = 0; r < 4; ++r) step[r] = rows[r / 2].scale[r % 2] * keys.logits.k_scale[quarter];
#pragma unroll(WGMMA ? 1 : 2)
    for (int part = 0; part < BLOCK_N / Products::kKeys; ++part) {
        const Products products(rows, keys, part);
        UNROLL for (int first = 0; first < Products::kKeys / 4; first += 4) {
            const float4 four =
                reinterpret_cast<const float4*>(keys.logits.of_mean_query + part * Products::kKeys)[first + quarter];
            const float of_mean_query[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 0; i < 16; i += kPooledKeys) {
                const int r = i / 4;
                auto logit = [&](int key) { return fmaf(products(r, first + key), step[r], of_mean_query[key]); };
                float largest = logit(i % 4);
                UNROLL for (int key = 1; key < kPooledKeys; ++key) largest = fmaxf(largest, logit(i % 4 + key));
                mass[r] += fast_exp2(largest);
            }
        }
    }
    auto trade = [&](float low, float high, int bit) {
        return (quarter & bit ? high : low) + __shfl_xor_sync(kWholeWarp, quarter & bit ? low : high, bit);
    };
    return trade(trade(mass[0], mass[1], 1), trade(mass[2], mass[3], 1), 2);
}

// One block per SAMPLED_ROWS picked rows and kSampledKeys keys.
extern "C" __global__ void __launch_bounds__(THREADS, WGMMA ? 3 : 4)
    int8_attention_sample(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    __shared__ SampledKeys smem[2];
    constexpr int kTiles = kSampledKeys / BLOCK_N, kSets = SAMPLED_ROWS / THREADS;
    const u32 stretches = query_blocks(problem) * kBlockSamples;
    const u32 row_parts = (stretches + SAMPLED_ROWS - 1) / SAMPLED_ROWS;
    const u32 key_parts = (problem.key_tiles + kTiles - 1) / kTiles;
    const u32 query_head = blockIdx.x / row_parts / key_parts, head = query_head / problem.group;
    const int first = blockIdx.x / row_parts % key_parts * kTiles, end = min(first + kTiles, problem.key_tiles);
    const u32 first_stretch = blockIdx.x % row_parts * SAMPLED_ROWS;
    auto stretch_of = [&](int set, int r) {
        return first_stretch + set * THREADS + threadIdx.x / 32 * 32 + 8 * r + threadIdx.x % 32 / 4;
    };

    const KeyTile* tiles = key_tiles(buffers, problem, head);
    const TileLogits* logits = by_tile<TileLogits>(buffers, problem, problem.logits_at, head);
    SampledKeysCopy first_copy(smem[first % 2], tiles[first], logits[first]);
    RowPair rows[kSets][2];
    UNROLL for (int i = 0; i < 4 * kSets; ++i) {
        const u32 stretch = min(stretch_of(i / 4, i % 4), stretches - 1);
        const u32 row = in_scratch<u8>(buffers, problem.picks_at)[query_head * stretches + stretch];
        rows[i / 4][i / 2 % 2].load(i % 2, query_tiles(buffers, problem, query_head), stretch * kStretch + row);
    }
    first_copy.finish();

    Masses* masses = by_tile<Masses>(buffers, problem, problem.masses_at, query_head * query_blocks(problem));
#pragma unroll 1
    for (int tile = first; tile < end; ++tile) {
        const int next = min(tile + 1, end - 1);
        SampledKeysCopy copy(smem[(tile + 1) % 2], tiles[next], logits[next]);
        UNROLL for (int set = 0; set < kSets; ++set) {
            if (set && first_stretch + set * THREADS >= stretches) break;
            const float mass = mass_in_tile(rows[set], smem[tile % 2]);
            const u32 own = stretch_of(set, threadIdx.x % 4);
            Masses& of_block = masses[i64(own / kBlockSamples) * problem.key_tiles + tile];
            if (own < stretches) of_block.of[own % kBlockSamples] = __float_as_uint(mass) >> 16;
        }
        copy.finish();
    }
}
