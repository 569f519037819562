// How quantized data lies in scratch memory. Sizes arrive as definitions from tiles.py; shared.cuh is structs.py.
#pragma once

#include "shared.cuh"

template <int kType> struct Storage { using One = u16; using Four = uint2; };
template <> struct Storage<kFloat32> { using One = float; using Four = float4; };
using Element = Storage<DTYPE>::One;

// Each thread of a quad holds the scores of one quarter of a key tile, and each quarter has its own scales.
constexpr int kQuarter = BLOCK_N / 4;

constexpr float kFloatMax = 0x1.fffffep127f;
constexpr float kLog2E = 1.4426950408889634f;
// An integer below 2^22 added to the bits of this float adds to its value: scores need no conversion.
constexpr float kMagic = 0x1.8p23f;
// What one unit of a score is worth as a float. The crude exponential needs it small, to reach subnormal results.
constexpr float kScoreStep = CRUDE ? 0x1p-63f : 1.0f;
// V's bytes are unsigned, so that PV is never negative and its bits can be read as a subnormal float.
constexpr int kValueZero = 128;

enum TileKind { kPlainTile, kBiasedTile, kDeadTile };
enum Role { kQuery, kKey, kValue };

struct alignas(128) Head {
    float mean[3][QK_DIM], spread[3][QK_DIM];
    float out_gain[QK_DIM], out_mean[QK_DIM];
    float mean_sketch[kSketchDim];
    u32 top_v_scale;  // the bits of the largest scale of V; NaN if a live key or value is not finite
    float top_entry;  // of the key mask
    float mean_step;  // a query's seed times its scale
};

// A score starts as kMagic + query seed * key seed. For wgmma a seed is a row of a bf16 matrix product.
#if WGMMA
using Seed = uint4;
#else
using Seed = float;
#endif

// Operands are stored as [16-byte column][row]. Eight rows of a column then fill all 32 banks, as wgmma and ldmatrix
// want them, and a tile reaches shared memory in one linear copy.
struct alignas(128) QueryTile {
    uint4 q[QK_DIM / 16][kQueryTile];
    Seed seed[kQueryTile];
    float scale[kQueryTile];
};

struct alignas(16) QuarterScales {
    float k_scale;
    float log_share;      // log2 of this quarter's V scale over the tile's; -inf if all its keys are dead
    float inverse_share;  // the tile's V scale over this quarter's; 0 in an uneven tile
    float v_scale;        // the tile's
};

struct alignas(128) KeyTile {
    uint4 k[QK_DIM / 16][BLOCK_N];
    Seed seed[BLOCK_N];
    QuarterScales scales[4];
    int kind;
    float value_range;
    alignas(16) u8 share_steps[BLOCK_N];  // how far each key's V scale lies below the tile's; 0 unless it is uneven
    alignas(128) uint4 v[BLOCK_N / (FAST ? 16 : 8)][V_DIM];  // transposed
};

static_assert(sizeof(Head) == HEAD_BYTES && sizeof(QueryTile) == QUERY_TILE_BYTES && sizeof(KeyTile) == KEY_TILE_BYTES);

// A thread's accumulators are columns 8j + 2t and 8j + 2t + 1. Rows of K and V are permuted to make these neighbours.
__device__ constexpr int row_of_key(int quarter, int key) { return key / 2 * 8 + quarter * 2 + key % 2; }
__device__ constexpr int row_of_channel(u32 c) { return c / 16 * 16 + c / 2 % 2 * 8 + c / 4 % 4 * 2 + c % 2; }
__device__ constexpr int place_of_seed(int quarter, int key) {
    return WGMMA ? row_of_key(quarter, key) : key / 4 * 16 + quarter * 4 + key % 4;
}

// Where accumulators hold the thread's `key`th key of its first or second row.
__device__ constexpr int score_index(int row, int key) { return key / 2 * 4 + row * 2 + key % 2; }

// Fixed and irregular: without them a rotation or a sketch would gather a constant vector into one channel.
__device__ constexpr float channel_sign(u32 channel) { return channel * channel * channel % 257 % 2 ? -1.0f : 1.0f; }

// On Hopper a kernel starts while the one before it ends: it lets the next one in, then waits for its own inputs.
__device__ inline void follow_previous_kernel() {
#if WGMMA
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

template <typename T>
__device__ inline T* in_scratch(const Buffers& buffers, i64 at) {
    return reinterpret_cast<T*>(buffers.scratch + at);
}

__device__ inline Head& head_record(const Buffers& buffers, int head) { return in_scratch<Head>(buffers, 0)[head]; }

// Past L1, which may still hold the line from before the quantization pass was done.
__device__ inline float top_scale(const Head& head) { return __uint_as_float(__ldcg(&head.top_v_scale)); }

__device__ inline QueryTile* query_tiles(const Buffers& buffers, const Problem& problem, int query_head) {
    return in_scratch<QueryTile>(buffers, problem.query_tiles_at) + i64(query_head) * problem.query_tiles;
}

__device__ inline KeyTile* key_tiles(const Buffers& buffers, const Problem& problem, int head) {
    return in_scratch<KeyTile>(buffers, problem.key_tiles_at) + i64(head) * problem.key_tiles;
}

__device__ inline const Element* input(const Buffers& buffers, int role) {
    return static_cast<const Element*>(buffers.input[role]);
}

// The offset of a launch's `head`th key head; with a `group`, of the first query head that shares it.
__device__ inline i64 head_offset(const Problem& problem, const Strides& strides, int head, int group = 1) {
    const u32 flat = problem.first_head + head, heads = problem.kv_heads;
    return strides.start + flat / heads * strides.batch + flat % heads * group * strides.head;
}

// Where a query's results go. Most calls count tokens from the last one.
__device__ inline int output_row(const Problem& problem, int query) {
    return problem.first_row + problem.row_step * query;
}

// A launch's query head, counted across the whole batch.
__device__ inline u32 flat_head(const Problem& problem, int query_head) {
    return problem.first_head * problem.group + query_head;
}
