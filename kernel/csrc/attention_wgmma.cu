// The main loop for Hopper. Blocks stay resident: one thread streams tiles into shared memory, and each consumer
// warpgroup takes 64 queries through them, so that one's softmax overlaps the others' matrix products.
#include "epilogue.cuh"
#include "wgmma.cuh"

constexpr int kConsumers = BLOCK_M / kQueryTile;
constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
static_assert(BLOCK_N == 128 && V_DIM <= 128 && THREADS == 128 * (kConsumers + 1));

// The barriers of a ring of buffers between the producer and all consumer warps.
template <int kStages>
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
    Ring<STAGES> key_ring;
    Ring<2> query_ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Blocks take jobs in rotation. Where the last wave would leave most blocks idle, each of its items becomes several
// jobs, which run fewer warpgroups each and finish sooner.
struct Schedule {
    u32 whole, ways, jobs;

    __device__ explicit Schedule(const Problem& problem) {
        const u32 items = problem.head_count * problem.group * (problem.query_tiles / kConsumers);
        const u32 rest = items % gridDim.x;
        whole = items - rest;
        ways = rest * kConsumers <= gridDim.x ? kConsumers : rest * 2 <= gridDim.x ? 2 : 1;
        jobs = whole + rest * ways;
    }

    __device__ u32 item(u32 job) const { return job < whole ? job : whole + (job - whole) / ways; }
    __device__ bool needs(u32 job, u32 consumer) const {
        return job < whole || (job - whole) % ways == consumer % ways;
    }
};

// Consumers compute their scores in turn. Left alone they fall into step, and then nothing overlaps.
__device__ inline void await_turn(int consumer) { asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory"); }

__device__ inline void pass_turn(int consumer) {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % kConsumers) : "memory");
}

__device__ inline void produce(const Buffers& buffers, const Problem& problem, Shared& smem) {
    const Schedule schedule(problem);
    Cursor<STAGES> keys;
    Cursor<2> queries;
    for (u32 job = blockIdx.x; job < schedule.jobs; job += gridDim.x, queries.advance()) {
        const WorkItem item(problem, schedule.item(job));
        const QueryTile* query_tile = query_tiles(buffers, problem, item.query_head) + item.first_query / kQueryTile;
        smem.query_ring.empty[queries.stage].wait(queries.parity ^ 1);
        smem.query_ring.full[queries.stage].load(smem.queries[queries.stage], query_tile, sizeof(smem.queries[0]));
        const KeyTile* key_tile = key_tiles(buffers, problem, item.head);
#pragma unroll 1
        for (int left = visible_tiles(problem, item.first_query + BLOCK_M); left > 0; --left, keys.advance()) {
            smem.key_ring.empty[keys.stage].wait(keys.parity ^ 1);
            smem.key_ring.full[keys.stage].load(&smem.keys[keys.stage], key_tile++, sizeof(KeyTile));
        }
    }
}

__device__ inline void start_scores(u32 (&scores)[kScores], const QueryTile& queries, const KeyTile& keys) {
    const u32 q = shared_address(&queries) / 16, k = shared_address(&keys) / 16;
    wgmma_fence();
    wgmma_seed(scores, descriptor<0>(q + sizeof(queries.q) / 16), descriptor<0>(k + sizeof(keys.k) / 16));
    wgmma_fence();  // products of different shapes are ordered only across one
    UNROLL for (int column = 0; column < QK_DIM / 16; column += 2) {
        wgmma_scores(scores, descriptor<kQueryTile>(q + column * kQueryTile),
                     descriptor<BLOCK_N>(k + column * BLOCK_N));
    }
    wgmma_commit();
}

// Adds the tile's weighted values to the output, and releases the tile.
__device__ inline void add_values(Slab& slab, u32 (&weights)[kWeightWords], const KeyTile& keys, Barrier& empty) {
    const u32 v = shared_address(&keys) / 16 + (sizeof(keys) - sizeof(keys.v)) / 16;
    u32 product[kOutputs];
    pin(weights);
    if constexpr (!FAST) pin(slab.out);
    wgmma_fence();
    UNROLL for (int step = 0; step < kWeightWords / 4; ++step) {
        const u64 values = descriptor<V_DIM>(v + 2 * step * V_DIM);
        if constexpr (FAST) wgmma_bytes(product, weights + 4 * step, values, step == 0);
        else wgmma_halves(slab.out, weights + 4 * step, values);
    }
    wgmma_commit();
    if constexpr (FAST) wgmma_wait(product);
    else wgmma_wait(slab.out);
    empty.arrive_as_warp();
    if constexpr (FAST) slab.gather(0, product);
}

__device__ inline void consume(const Buffers& buffers, const Problem& problem, Shared& smem, int consumer) {
    const Schedule schedule(problem);
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    Cursor<STAGES> keys;
    Cursor<2> queries;
    auto skip_tile = [&] {
        await_turn(consumer);
        pass_turn(consumer);
        smem.key_ring.empty[keys.stage].arrive_as_warp();
    };
    if (consumer == kConsumers - 1) pass_turn(consumer);

    for (u32 job = blockIdx.x; job < schedule.jobs; job += gridDim.x, queries.advance()) {
        const WorkItem item(problem, schedule.item(job));
        const int first_query = item.first_query + consumer * kQueryTile;
        const bool needed = schedule.needs(job, consumer) && first_query < problem.queries;
        const int own_end = needed ? visible_tiles(problem, first_query + kQueryTile) * BLOCK_N : 0;
        const QueryTile& query_tile = smem.queries[queries.stage][consumer];
        auto q_scale = [&] { return float2{query_tile.scale[row], query_tile.scale[row + 8]}; };
        const float inverse_top = reciprocal(top_scale(head_record(buffers, item.head)));
        smem.query_ring.full[queries.stage].wait(queries.parity);
        Slab slab;

#pragma unroll 1
        for (int first_key = 0; first_key < own_end; first_key += BLOCK_N, keys.advance()) {
            const KeyTile& key_tile = smem.keys[keys.stage];
            smem.key_ring.full[keys.stage].wait(keys.parity);
            if (is_dead(key_tile)) {
                skip_tile();
                continue;
            }
            u32 scores[kScores], weights[kWeightWords];
            await_turn(consumer);
            start_scores(scores, query_tile, key_tile);
            const QuarterScales scales = key_tile.scales[threadIdx.x % 4];
            const float2 row_scales = q_scale();
            const bool masked = needs_masking(key_tile, first_key, first_query);
            wgmma_wait(scores);
            pass_turn(consumer);
            auto apply = [&](float (&logits)[kScores]) {
                apply_masks(logits, buffers, problem, item, first_query + row, first_key);
            };
            if (masked) slab.weigh<true>(weights, scores, row_scales, scales, inverse_top, apply);
            else slab.weigh<false>(weights, scores, row_scales, scales, inverse_top, apply);
            add_values(slab, weights, key_tile, smem.key_ring.empty[keys.stage]);
        }

        // The tiles that only the other consumers need.
        const int block_end = visible_tiles(problem, item.first_query + BLOCK_M) * BLOCK_N;
#pragma unroll 1
        for (int first_key = own_end; first_key < block_end; first_key += BLOCK_N, keys.advance()) {
            smem.key_ring.full[keys.stage].wait(keys.parity);
            skip_tile();
        }
        if (needed) store_output(slab, buffers, problem, item, first_query + row, q_scale());
        smem.query_ring.empty[queries.stage].arrive_as_warp();
    }
    if (consumer == 0) await_turn(consumer);  // no barrier is left half complete
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    int8_attention_main(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    // Both values go through a shuffle, so that the compiler keeps what follows from them in uniform registers.
    extern __shared__ Shared shared[];
    Shared& smem = *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(shared), 0)));
    const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
    if (threadIdx.x == 0) {
        smem.key_ring.init();
        smem.query_ring.init();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    follow_previous_kernel();

    if (warpgroup == kConsumers) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
        if (threadIdx.x % 128 == 0) produce(buffers, problem, smem);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
        consume(buffers, problem, smem, warpgroup);
    }
}
