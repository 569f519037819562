// Which key tiles a block of queries visits, and what masks add to its logits.
#pragma once

#include "numeric.cuh"

constexpr int kScores = BLOCK_N / 2;  // per thread, of a slab of 16 rows

// Where accumulators hold the thread's `key`th key of its first or second row.
__device__ constexpr int score_index(int row, int key) { return key / 2 * 4 + row * 2 + key % 2; }

// BLOCK_M queries of one head.
struct WorkItem {
    int query_head;  // counted within the launch
    int head, first_query;

    WorkItem() = default;

    __device__ WorkItem(const Problem& problem, u32 index) {
        const u32 blocks = problem.query_tiles / (BLOCK_M / kQueryTile), heads = problem.head_count * problem.group;
        // Head by head, which keeps K and V in L2; causal blocks differ in length, so the longest of all go first.
        query_head = CAUSAL ? index % heads : index / blocks;
        first_query = (CAUSAL ? blocks - 1 - index / heads : index % blocks) * BLOCK_M;
        head = u32(query_head) / problem.group;
    }
};

// The key tiles that queries before `query_end` can see.
__device__ inline int visible_tiles(const Problem& problem, int query_end) {
    return CAUSAL ? min(problem.key_tiles, (query_end + BLOCK_N - 1) / BLOCK_N) : problem.key_tiles;
}

__device__ inline bool is_dead(const KeyTile& tile) { return MASK_TYPE != kNoMask && tile.kind == kDeadTile; }

// Dead keys need nothing here: their seeds are -inf.
__device__ inline bool needs_masking(const KeyTile& tile, int first_key, int first_query) {
    if (DENSE_MASK || (CAUSAL && first_key + BLOCK_N - 1 > first_query)) return true;
    return MASK_TYPE > kBoolMask && tile.kind == kBiasedTile;
}

// Finite entries must stay finite: a row of nothing but the most negative one attends to all keys alike.
__device__ inline float in_base_2(float entry) {
    constexpr float kLog2E = 1.4426950408889634f;
    return entry == -infinity() ? entry : clamp(entry * kLog2E, -3e38f, 3e38f);
}

// Eight entries of a dense mask, whose rows the host has aligned.
__device__ inline void add_dense_entries(float (&logit)[kScores], int row, int first, const void* mask, i64 index) {
    if constexpr (MASK_TYPE == kBoolMask) {
        const uint2 keep = __ldg(static_cast<const uint2*>(mask) + index / 8);
        UNROLL for (int i = 0; i < 8; ++i) {
            if (!((i < 4 ? keep.x : keep.y) & 0xffu << i % 4 * 8)) logit[score_index(row, first + i)] = -infinity();
        }
    } else {
        constexpr int kVectors = MASK_TYPE == kFloatMask ? 2 : 1;
        alignas(16) u32 words[4 * kVectors];
        UNROLL for (int i = 0; i < kVectors; ++i) {
            reinterpret_cast<uint4*>(words)[i] = __ldg(static_cast<const uint4*>(mask) + index / 8 * kVectors + i);
        }
        UNROLL for (int i = 0; i < 8; ++i) {
            const float entry = MASK_TYPE == kFloatMask ? __uint_as_float(words[i % (4 * kVectors)])
                                                        : unpack<MASK_TYPE == kBfloatMask>(words[i / 2], i % 2);
            logit[score_index(row, first + i)] += in_base_2(entry);
        }
    }
}

// `query` is the thread's first row, `first_key` the tile's first key. Rows and keys past the end read the last one's.
__device__ inline void apply_masks(float (&logit)[kScores], const Buffers& buffers, const Problem& problem,
                                   const WorkItem& item, int query, int first_key) {
    first_key += threadIdx.x % 4 * kQuarter;
    const Strides& strides = problem.mask;
    if constexpr (DENSE_MASK) {
        const i64 of_head = head_offset(problem, strides, item.head, problem.group) +
                            (item.query_head - item.head * problem.group) * strides.head;
        const int last = strides.channel ? (problem.keys - 1) / 8 * 8 : 0;
        UNROLL for (int row = 0; row < 2; ++row) {
            const i64 of_row = of_head + min(query + 8 * row, problem.queries - 1) * strides.token;
            UNROLL for (int key = 0; key < kQuarter; key += 8) {
                add_dense_entries(logit, row, key, buffers.mask, of_row + min(first_key + key, last));
            }
        }
    } else if constexpr (MASK_TYPE > kBoolMask) {
        // The eight threads that hold the same keys read one entry each, and pass them round.
        const i64 of_head = head_offset(problem, strides, item.head);
        UNROLL for (int key = 0; key < kQuarter; key += 8) {
            const int own = min(first_key + key + int(threadIdx.x % 32 / 4), problem.keys - 1);
            const float entries = in_base_2(mask_entry(buffers.mask, MASK_TYPE, of_head + own * strides.channel));
            UNROLL for (int i = 0; i < 8; ++i) {
                const float entry = __shfl_sync(kWholeWarp, entries, 4 * i + threadIdx.x % 4);
                logit[score_index(0, key + i)] += entry;
                logit[score_index(1, key + i)] += entry;
            }
        }
    }
    if constexpr (CAUSAL) {
        UNROLL for (int i = 0; i < kScores; ++i) {
            const int row = i % 2, key = i / 2;
            if (key - 8 * row > query - first_key) logit[score_index(row, key)] = -infinity();
        }
    }
}
