// What masks add to the logits of a tile.
#pragma once

#include "key_tiles.cuh"

constexpr int kScores = BLOCK_N / 2;  // per thread, of a slab of 16 rows

__device__ inline bool is_dead(const KeyTile& tile) { return MASK_TYPE != kAbsent && tile.kind == kDeadTile; }

// Dead keys need nothing here: their seeds are -inf.
__device__ inline bool needs_masking(const KeyTile& tile, int first_key, int first_query) {
    if (DENSE_MASK || (CAUSAL && first_key + BLOCK_N - 1 > first_query)) return true;
    return MASK_TYPE > kBool && tile.kind == kBiasedTile;
}

// Eight entries of a dense mask, whose rows the host has aligned.
__device__ inline void add_dense_entries(float (&logit)[kScores], int row, int first, const void* mask, i64 index) {
    if constexpr (MASK_TYPE == kBool) {
        const uint2 keep = __ldg(static_cast<const uint2*>(mask) + index / 8);
        UNROLL for (int i = 0; i < 8; ++i) {
            if (!((i < 4 ? keep.x : keep.y) & 0xffu << i % 4 * 8)) logit[score_index(row, first + i)] = -infinity();
        }
    } else {
        constexpr int kVectors = MASK_TYPE == kFloat32 ? 2 : 1;
        alignas(16) u32 words[4 * kVectors];
        UNROLL for (int i = 0; i < kVectors; ++i) {
            reinterpret_cast<uint4*>(words)[i] = __ldg(static_cast<const uint4*>(mask) + index / 8 * kVectors + i);
        }
        UNROLL for (int i = 0; i < 8; ++i) {
            const float entry = MASK_TYPE == kFloat32 ? __uint_as_float(words[i % (4 * kVectors)])
                                                        : unpack<MASK_TYPE == kBfloat16>(words[i / 2], i % 2);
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
    } else if constexpr (MASK_TYPE > kBool) {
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
