// What the host passes, and how quantized data lies in scratch memory. Sizes arrive as definitions from config.py.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kQueryTile = 64;
// Each thread of a quad holds the scores of one quarter of a key tile, and each quarter has its own scales.
constexpr int kQuarter = BLOCK_N / 4;

constexpr float kFloatMax = 0x1.fffffep127f;
constexpr float kTiny = 0x1p-126f;
constexpr float kQkHeadroom = 0x1p-16f;
constexpr float kVHeadroom = 0x1p-10f;
// An integer below 2^22 added to the bits of this float adds to its value: scores need no conversion.
constexpr float kMagic = 0x1.8p23f;
// V's bytes are unsigned, so that PV is never negative and its bits can be read as a subnormal float.
constexpr int kValueZero = 128;

enum MaskType { kNoMask, kBoolMask, kHalfMask, kBfloatMask, kFloatMask };
enum TileKind { kPlainTile, kBiasedTile, kDeadTile };
enum Role { kQuery, kKey, kValue };

struct Strides {
    i64 batch, head, token, channel;
};

// Changes with every call.
struct Buffers {
    const u16* input[3];
    u16* out;
    const void* mask;
    const void* key_mask;  // one row per key head: which keys are alive
    const float* k_range_on_device;
    u8* scratch;
    float k_range;
};

// The same for every call of a shape. One launch covers `head_count` key heads, counted across the batch.
struct Problem {
    Strides input[3], mask, key_mask;
    i64 query_tiles_at, key_tiles_at;
    int kv_heads, group, queries, keys;
    int query_tiles, key_tiles, first_head, head_count;
    int key_mask_type;
    float logit_unit, q_sign;
};

struct alignas(128) Head {
    float mean[3][QK_DIM], spread[3][QK_DIM];
    float out_gain[QK_DIM], out_mean[QK_DIM];
    u32 top_v_scale;  // the bits of the largest scale of V; NaN if a live key or value is not finite
    float live_from;  // key mask entries below this are dead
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
    float inverse_share;  // the tile's V scale over this quarter's
    float v_scale;        // the tile's
};

struct alignas(128) KeyTile {
    uint4 k[QK_DIM / 16][BLOCK_N];
    Seed seed[BLOCK_N];
    QuarterScales scales[4];
    int kind;
    alignas(128) uint4 v[BLOCK_N / (FAST ? 16 : 8)][V_DIM];  // transposed
};

static_assert(sizeof(Head) == HEAD_BYTES && sizeof(QueryTile) == QUERY_TILE_BYTES && sizeof(KeyTile) == KEY_TILE_BYTES);

// A thread's accumulators are columns 8j + 2t and 8j + 2t + 1. Rows of K and V are permuted to make these neighbours.
__device__ constexpr int row_of_key(int quarter, int key) { return key / 2 * 8 + quarter * 2 + key % 2; }
__device__ constexpr int row_of_channel(u32 c) { return c / 16 * 16 + c / 2 % 2 * 8 + c / 4 % 4 * 2 + c % 2; }

// On Hopper a kernel starts while the one before it ends: it lets the next one in, then waits for its own inputs.
__device__ inline void follow_previous_kernel() {
#if WGMMA
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline Head& head_record(const Buffers& buffers, int head) {
    return reinterpret_cast<Head*>(buffers.scratch)[head];
}

__device__ inline QueryTile* query_tiles(const Buffers& buffers, const Problem& problem, int query_head) {
    return reinterpret_cast<QueryTile*>(buffers.scratch + problem.query_tiles_at) +
           i64(query_head) * problem.query_tiles;
}

__device__ inline KeyTile* key_tiles(const Buffers& buffers, const Problem& problem, int head) {
    return reinterpret_cast<KeyTile*>(buffers.scratch + problem.key_tiles_at) + i64(head) * problem.key_tiles;
}

// The offset of a launch's `head`th key head; with a `group`, of the first query head that shares it.
__device__ inline i64 head_offset(const Problem& problem, const Strides& strides, int head, int group = 1) {
    const u32 flat = problem.first_head + head, heads = problem.kv_heads;
    return flat / heads * strides.batch + flat % heads * group * strides.head;
}
