// The main loop for Hopper. Blocks stay resident: one thread streams tiles into shared memory, and each of three
// warpgroups takes 64 queries through them, so that one's softmax overlaps the others' matrix products.
#if LAB_TURNS == 1
#define LAB_BEFORE_EXP asm volatile("bar.sync %2, 256;" : "+f"(top[0]), "+f"(top[1]) : "r"(1 + threadIdx.x / 128) : "memory");
#else
#define LAB_BEFORE_EXP
#endif
#ifndef LAB_EXP
#define LAB_EXP fast_exp2
#endif
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int kConsumers = BLOCK_M / kQueryTile;
static_assert(BLOCK_N == 128 && V_DIM <= 128 && THREADS == 128 * (kConsumers + 1));

// A ring of buffers between the producer and all consumer warps.
template <typename Buffer, int kStages>
struct Ring {
    Barrier full[kStages], empty[kStages];

    __device__ void init() {
        for (int stage = 0; stage < kStages; ++stage) full[stage].init(1), empty[stage].init(4 * kConsumers);
    }
};

template <int kStages>
struct Cursor {
    u32 stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == kStages) stage = 0, parity ^= 1;
    }
};

struct Shared {
    KeyTile keys[STAGES];
    QueryTile queries[2][kConsumers];
    Ring<KeyTile, STAGES> key_ring;
    Ring<QueryTile, 2> query_ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline u32 item_count(const Problem& problem) {
    return problem.head_count * problem.group * (problem.query_tiles / kConsumers);
}

__device__ inline void produce(const Buffers& buffers, const Problem& problem, Shared& smem) {
    Cursor<STAGES> keys;
    Cursor<2> queries;
    for (u32 index = blockIdx.x; index < item_count(problem); index += gridDim.x, queries.advance()) {
        const WorkItem item(problem, index);
        smem.query_ring.empty[queries.stage].wait(queries.parity ^ 1);
        smem.query_ring.full[queries.stage].load(
            smem.queries[queries.stage], query_tiles(buffers, problem, item.query_head) + item.first_query / kQueryTile,
            sizeof(smem.queries[0]));
        const KeyTile* tile = key_tiles(buffers, problem, item.head);
#pragma unroll 1
        for (int left = visible_tiles(problem, item.first_query + BLOCK_M); left > 0; --left, keys.advance()) {
            smem.key_ring.empty[keys.stage].wait(keys.parity ^ 1);
            smem.key_ring.full[keys.stage].load(&smem.keys[keys.stage], tile++, sizeof(KeyTile));
        }
    }
}

__device__ inline void release(Barrier& empty) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty.arrive();
}

__device__ inline void start_scores(u32 (&scores)[kScores], const QueryTile& queries, const KeyTile& keys) {
    const u32 q = shared_address(&queries) / 16, k = shared_address(&keys) / 16;
    constexpr u32 kQuerySeeds = sizeof(queries.q) / 16, kKeySeeds = (sizeof(keys.k) + sizeof(keys.v)) / 16;
    wgmma_begin();
    wgmma_seed(scores, descriptor<0>(q + kQuerySeeds), descriptor<0>(k + kKeySeeds));
    UNROLL for (int step = 0; step < QK_DIM / 32; ++step) {
        wgmma_scores(scores, descriptor<kQueryTile>(q + 2 * step * kQueryTile), descriptor<BLOCK_N>(k + 2 * step * BLOCK_N));
    }
    wgmma_commit();
}

// Adds the tile's weighted values to the output, and releases the tile.
__device__ inline void add_values(Slab& slab, u32 (&weights)[kWeightWords], const KeyTile& keys,
                                  const QuarterScales& scales, Barrier& empty) {
    const u32 v = shared_address(&keys) / 16 + sizeof(keys.k) / 16;
    pin(weights);
    if constexpr (FAST) {
        u32 product[kOutputs];
        float factor[2];
        wgmma_begin();
        UNROLL for (int step = 0; step < kWeightWords / 4; ++step) {
            wgmma_bytes(product, weights + 4 * step, descriptor<V_DIM>(v + 2 * step * V_DIM), step == 0);
        }
        wgmma_commit();
        slab.account(factor, weights, scales);
        pin(factor);
        wgmma_wait(product);
        release(empty);
        slab.gather(0, product, factor);
    } else {
        pin(slab.out);
        wgmma_begin();
        UNROLL for (int step = 0; step < kWeightWords / 4; ++step) {
            wgmma_halves(slab.out, weights + 4 * step, descriptor<V_DIM>(v + 2 * step * V_DIM));
        }
        wgmma_commit();
        wgmma_wait(slab.out);
        release(empty);
    }
}

__device__ inline void consume(const Buffers& buffers, const Problem& problem, Shared& smem, int consumer) {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    Cursor<STAGES> keys;
    Cursor<2> queries;
#if LAB_TURNS
    if (consumer == 2) asm volatile("bar.arrive 1, 256;" ::: "memory");
#endif
    for (u32 index = blockIdx.x; index < item_count(problem); index += gridDim.x, queries.advance()) {
        const WorkItem item(problem, index);
        const int first_query = item.first_query + consumer * kQueryTile;
        const int tiles = visible_tiles(problem, item.first_query + BLOCK_M);
        const QueryTile& query_tile = smem.queries[queries.stage][consumer];
        smem.query_ring.full[queries.stage].wait(queries.parity);
        Slab slab;
        slab.start(query_tile, row, head_record(buffers, item.head));

#pragma unroll 1
        for (int first_key = 0; first_key < tiles * BLOCK_N; first_key += BLOCK_N, keys.advance()) {
            const KeyTile& key_tile = smem.keys[keys.stage];
            Barrier& empty = smem.key_ring.empty[keys.stage];
            smem.key_ring.full[keys.stage].wait(keys.parity);
            if (is_dead(key_tile) || (CAUSAL && first_key >= first_query + kQueryTile)) {
                release(empty);
                continue;
            }
            u32 scores[kScores], weights[kWeightWords];
#if LAB_TURNS == 2
            asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory");
#endif
            start_scores(scores, query_tile, key_tile);
            const QuarterScales scales = key_tile.scales[threadIdx.x % 4];
            const bool masked = needs_masking(key_tile, first_key, first_query);
            wgmma_wait(scores);
#if LAB_TURNS == 2
            asm volatile("bar.arrive %0, 256;" :: "r"(1 + (consumer + 1) % 3) : "memory");
#endif
            slab.weigh(weights, scores, scales, masked, [&](float (&logits)[kScores]) {
                apply_masks(logits, buffers, problem, item, first_query + row, first_key);
            });
#if LAB_TURNS == 1
            asm volatile("bar.arrive %1, 256;" : "+r"(weights[LAB_EARLY]) : "r"(1 + (consumer + 1) % 3) : "memory");
#endif
            add_values(slab, weights, key_tile, scales, empty);
        }
        release(smem.query_ring.empty[queries.stage]);
        slab.store(buffers, problem, item, first_query + row);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    int8_attention_main(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    extern __shared__ Shared shared[];
    Shared& smem = shared[0];
    if (threadIdx.x == 0) {
        smem.key_ring.init();
        smem.query_ring.init();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();

    // Through a shuffle, so that the compiler keeps what follows from it in uniform registers.
    const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
    if (warpgroup == kConsumers) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (threadIdx.x % 128 == 0) produce(buffers, problem, smem);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        consume(buffers, problem, smem, warpgroup);
    }
}
