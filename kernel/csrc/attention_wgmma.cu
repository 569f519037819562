// The main loop for Hopper. Blocks stay resident: one thread streams tiles into shared memory, and each consumer
// warpgroup takes 64 queries through them, so that one's softmax overlaps the others' matrix products.
#include "epilogue.cuh"
#include "wgmma.cuh"

constexpr int kConsumers = BLOCK_M / kQueryTile;
constexpr int kConsumerRegisters = kConsumers == 4 ? 112 : kConsumers == 3 ? 160 : 232;
constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
// These loops have no register to spare, and read their job from shared memory when they need it.
constexpr bool kCrowded = kConsumers == 4 || OVERLAP;
static_assert(BLOCK_N == 128 && V_DIM <= 128 && THREADS == 128 * (kConsumers + 1));
// A run of dead tiles could fill the ring while the last live one is held.
static_assert(!OVERLAP || MASK_TYPE == kAbsent);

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
    u32 count = 0;

    __device__ u32 stage() const { return count % kStages; }
    __device__ u32 parity() const { return count / kStages % 2; }
    __device__ void advance() { count = kStages & (kStages - 1) && count + 1 == 2 * kStages ? 0 : count + 1; }
};

// What the producer tells the consumers with each block of queries. No tiles means no more jobs.
struct Job {
    WorkItem item;
    int tiles;
    int own_tiles[kConsumers];  // the first so many are this consumer's; none if it sits the job out
    float inverse_top;
};

struct alignas(128) Shared {
    KeyTile keys[STAGES];
    QueryTile queries[2][kConsumers];
    Ring<STAGES> key_ring;
    Ring<2> query_ring;
    Job jobs[2];
    Visit visits[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Dense blocks take jobs in rotation. Where the last wave would leave most blocks idle, each of its items becomes
// several jobs, which run fewer warpgroups each and finish sooner. Sparse jobs differ in length, and wait in a queue.
struct Schedule {
    u32 whole, ways, jobs;

    __device__ explicit Schedule(const Problem& problem) {
        const u32 items = work_items(problem), rest = items % gridDim.x;
        whole = SPARSE ? items : items - rest;
        ways = rest * kConsumers <= gridDim.x ? kConsumers : rest * 2 <= gridDim.x ? 2 : 1;
        jobs = whole + (items - whole) * ways;
    }

    __device__ u32 after(u32 job, Queue& queue) const {
        return gridDim.x + (SPARSE ? atomicAdd(&queue.taken, 1) : job);
    }

    __device__ u32 item(u32 job, const Queue& queue) const {
        return SPARSE ? __ldcg(&queue.items[job]) : job < whole ? job : whole + (job - whole) / ways;
    }

    __device__ bool needs(u32 job, u32 consumer) const {
        return SPARSE || job < whole || (job - whole) % ways == consumer % ways;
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
    for (u32 job = blockIdx.x; job < schedule.jobs; job = schedule.after(job, queue(buffers, problem))) {
        const u32 index = schedule.item(job, queue(buffers, problem));
        const WorkItem item(problem, index);
        const Visits visits(buffers, problem, index, item);
        const float inverse_top = reciprocal(top_scale(head_record(buffers, item.head)));
        const QueryTile* query_tile = query_tiles(buffers, problem, item.query_head) + item.first_query / kQueryTile;
        smem.query_ring.empty[queries.stage()].wait(queries.parity() ^ 1);
        Job& told = smem.jobs[queries.stage()];
        told.item = item, told.tiles = visits.count, told.inverse_top = inverse_top;
        UNROLL for (int consumer = 0; consumer < kConsumers; ++consumer) {
            const int first_query = item.first_query + consumer * kQueryTile;
            const bool needed = schedule.needs(job, consumer) && first_query < problem.queries;
            told.own_tiles[consumer] = needed ? min(visits.count, visible_tiles(problem, first_query + kQueryTile)) : 0;
        }
        smem.query_ring.full[queries.stage()].load(smem.queries[queries.stage()], query_tile, sizeof(smem.queries[0]));
        queries.advance();
        const KeyTile* tiles = key_tiles(buffers, problem, item.head);
#pragma unroll 1
        for (int i = 0; i < visits.count; ++i, keys.advance()) {
            const Visit visit = visits[i];
            smem.key_ring.empty[keys.stage()].wait(keys.parity() ^ 1);
            if constexpr (SPARSE) smem.visits[keys.stage()] = visit;
            smem.key_ring.full[keys.stage()].load(&smem.keys[keys.stage()], tiles + visit.tile(), sizeof(KeyTile));
        }
    }
    smem.query_ring.empty[queries.stage()].wait(queries.parity() ^ 1);
    smem.jobs[queries.stage()].tiles = 0;
    smem.query_ring.full[queries.stage()].arrive();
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

// One tile's PV: its product in `fast`, and straight onto the output in `accurate`.
struct Values {
    u32 product[kOutputs];

    __device__ void start(Slab& slab, u32 (&weights)[kWeightWords], const KeyTile& keys) {
        const u32 v = shared_address(&keys) / 16 + (sizeof(keys) - sizeof(keys.v)) / 16;
        pin(weights);
        if constexpr (!FAST) pin(slab.out);
        wgmma_fence();
        UNROLL for (int step = 0; step < kWeightWords / 4; ++step) {
            const u64 values = descriptor<V_DIM>(v + 2 * step * V_DIM);
            if constexpr (FAST) wgmma_bytes(product, weights + 4 * step, values, step == 0);
            else wgmma_halves(slab.out, weights + 4 * step, values);
        }
        wgmma_commit();
    }

    // Also releases the tile.
    template <int kLaterGroups>
    __device__ void finish(Slab& slab, Barrier& empty) {
        if constexpr (FAST) wgmma_wait<kLaterGroups>(product);
        else wgmma_wait<kLaterGroups>(slab.out);
        empty.arrive_as_warp();
        if constexpr (FAST) slab.gather(0, product);
    }
};

// Through a shuffle, so that the compiler keeps what follows from the value in uniform registers.
template <typename T>
__device__ inline T uniform(T value) { return __shfl_sync(kWholeWarp, value, 0); }

// One warpgroup at work on one job.
struct Consumer {
    const Buffers& buffers;
    const Problem& problem;
    Shared& smem;
    const int number;
    Cursor<STAGES>& keys;
    const Job& job;
    const QueryTile& queries;
    Slab slab;
    u32 scores[kScores], weights[kWeightWords];

    __device__ static int row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }
    __device__ int first_query() const { return job.item.first_query + number * kQueryTile; }
    __device__ float2 q_scale() const { return {queries.scale[row()], queries.scale[row() + 8]}; }
    __device__ const KeyTile& tile() const { return smem.keys[keys.stage()]; }
    __device__ void await_tile() const { smem.key_ring.full[keys.stage()].wait(keys.parity()); }
    __device__ Barrier& release() const { return smem.key_ring.empty[keys.stage()]; }

    __device__ void skip_tile() const {
        await_turn(number);
        pass_turn(number);
        release().arrive_as_warp();
    }

    // From the `i`th tile's scores, once they are there, to its weights.
    __device__ void weigh(int i) {
        const Visit visit = SPARSE ? smem.visits[keys.stage()] : Visit(i);
        const int first_key = visit.tile() * BLOCK_N;
        const QuarterScales scales = tile().scales[threadIdx.x % 4];
        const float2 row_scales = q_scale();
        const float inverse_top = job.inverse_top;
        const bool masked = needs_masking(tile(), first_key, first_query()) || is_uneven(scales);
        wgmma_wait(scores);
        pass_turn(number);
        Logits logits;
        if (masked) {
            logits.read_masked(scores, row_scales, scales, visit.log_weight(), [&](float (&x)[kScores]) {
                apply_masks(x, buffers, problem, job.item, first_query() + row(), first_key);
            });
            slab.follow(logits);
            slab.add_shares(logits, scales, tile());
        } else {
            logits.read_plain(scores, row_scales, scales, visit.log_weight());
            slab.follow(logits);
        }
        slab.weigh(weights, logits, scales, kCrowded ? job.inverse_top : inverse_top, Dither(visit.tile()));
    }

    __device__ void add_values() {
        Values values;
        values.start(slab, weights, tile());
        values.finish<0>(slab, release());
    }

    __device__ void attend(int tiles) {
#pragma unroll 1
        for (int i = 0; i < (kCrowded ? job.own_tiles[number] : tiles); ++i, keys.advance()) {
            await_tile();
            if (is_dead(tile())) {
                skip_tile();
                continue;
            }
            await_turn(number);
            start_scores(scores, queries, tile());
            weigh(i);
            add_values();
        }
    }

    // Small heads have the registers to start the next tile's scores right behind this one's values.
    __device__ void attend_overlapped() {
        await_tile();
        await_turn(number);
        start_scores(scores, queries, tile());
        wgmma_wait(scores);
#pragma unroll 1
        for (int i = 0;; ++i) {
            weigh(i);
            if (i + 1 == job.own_tiles[number]) break;
            const KeyTile& last = tile();
            Barrier& release_last = release();
            keys.advance();
            await_tile();
            pin(weights);
            await_turn(number);
            Values values;
            values.start(slab, weights, last);
            start_scores(scores, queries, tile());
            values.finish<1>(slab, release_last);
            pin(slab.out);
            wgmma_wait(scores);
        }
        add_values();
        keys.advance();
    }

    __device__ void finish() const { store_output(slab, buffers, problem, job.item, first_query() + row(), q_scale()); }
};

__device__ inline void consume(const Buffers& buffers, const Problem& problem, Shared& smem, int number) {
    Cursor<STAGES> keys;
    if (number == kConsumers - 1) pass_turn(number);
    for (Cursor<2> queries;; queries.advance()) {
        smem.query_ring.full[queries.stage()].wait(queries.parity());
        const Job& job = smem.jobs[queries.stage()];
        if (uniform(job.tiles) == 0) break;
        Consumer consumer{buffers, problem, smem, number, keys, job, smem.queries[queries.stage()][number]};
        if (const int own = uniform(job.own_tiles[number])) {
            if constexpr (OVERLAP) consumer.attend_overlapped();
            else consumer.attend(own);
        }
        // The tiles that only the other consumers need.
#pragma unroll 1
        for (int i = job.own_tiles[number]; i < job.tiles; ++i, keys.advance()) {
            consumer.await_tile();
            consumer.skip_tile();
        }
        if (job.own_tiles[number]) consumer.finish();
        smem.query_ring.empty[queries.stage()].arrive_as_warp();
    }
    if (number == 0) await_turn(number);  // no barrier is left half complete
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    int8_attention_main(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    extern __shared__ Shared shared[];
    Shared& smem = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
    const int warpgroup = uniform(threadIdx.x / 128);
    if (threadIdx.x == 0) {
        smem.key_ring.init();
        smem.query_ring.init();
        publish_shared_memory();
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
