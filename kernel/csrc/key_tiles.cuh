// Which key tiles a block of queries visits: all of them, those up to the diagonal, or those that were drawn.
#pragma once

#include "numeric.cuh"

__device__ inline u32 query_blocks(const Problem& problem) { return problem.query_tiles / (BLOCK_M / kQueryTile); }
__device__ inline u32 work_items(const Problem& problem) {
    return problem.head_count * problem.group * query_blocks(problem);
}

// BLOCK_M queries of one head.
struct WorkItem {
    int query_head;  // counted within the launch
    int head, first_query;

    WorkItem() = default;

    __device__ WorkItem(const Problem& problem, u32 index) {
        const u32 blocks = query_blocks(problem), heads = problem.head_count * problem.group;
        // Head by head, which keeps K and V in L2; causal blocks differ in length, so the longest of all go first.
        query_head = CAUSAL ? index % heads : index / blocks;
        first_query = (CAUSAL ? blocks - 1 - index / heads : index % blocks) * BLOCK_M;
        head = u32(query_head) / problem.group;
    }
};

// A key tile, and its weight: 2^(level / kLevelsPerOctave).
struct Visit {
    u32 bits;

    Visit() = default;
    __device__ explicit Visit(u32 tile, int level = 0) : bits(tile | u32(level) << 16) {}

    __device__ int tile() const { return SPARSE ? bits & 0xffff : bits; }
    // Adding -0 changes no float, so the compiler drops it.
    __device__ float log_weight() const { return SPARSE ? float(int(bits) >> 16) * (1 / kLevelsPerOctave) : -0.0f; }
};
static_assert(kMostSparseTiles <= 1 << 16);

// Sparse work items in the order in which they should start, and how many of them resident blocks have taken.
struct Queue {
    u32 taken, items[1];
};

__device__ inline Queue& queue(const Buffers& buffers, const Problem& problem) {
    return *in_scratch<Queue>(buffers, problem.queue_at);
}

__device__ inline Visit* draws(const Buffers& buffers, const Problem& problem, u32 item) {
    return in_scratch<Visit>(buffers, problem.draws_at) + i64(item) * problem.key_tiles;
}

// The key tiles that queries before `query_end` can see.
__device__ inline int visible_tiles(const Problem& problem, int query_end) {
    return CAUSAL ? min(problem.key_tiles, (query_end + BLOCK_N - 1) / BLOCK_N) : problem.key_tiles;
}

// A work item's visits, of which there is at least one.
struct Visits {
    const Visit* drawn;
    int count;

    Visits() = default;

    __device__ Visits(const Buffers& buffers, const Problem& problem, u32 index, const WorkItem& item)
        : drawn(draws(buffers, problem, index)),
          count(SPARSE ? __ldcg(in_scratch<int>(buffers, problem.counts_at) + index)
                       : visible_tiles(problem, item.first_query + BLOCK_M)) {}

    __device__ Visit operator[](int i) const { return Visit(SPARSE ? __ldcg(&drawn[i].bits) : i); }
};
