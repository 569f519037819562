// The kernels that choose a sparse call's key tiles: pool, pick, sample, weigh, spread, draw and order.
#include "draw.cuh"
#include "needs.cuh"
#include "pool.cuh"
#include "sample.cuh"

static_assert(SPARSE && THREADS == kSurveyThreads);

// One warp finds each work item's place in the queue. Long ones go first, so that the card runs dry evenly. Those near
// their head's mean length count as equal and stay in order, since neighbours share key tiles in L2.
extern "C" __global__ void __launch_bounds__(THREADS)
    int8_attention_order(const __grid_constant__ Buffers buffers, const __grid_constant__ Problem problem) {
    const u32 index = warp_job(), blocks = query_blocks(problem);
    if (index >= work_items(problem)) return;
    const int* counts = in_scratch<int>(buffers, problem.counts_at);
    const int* totals = in_scratch<int>(buffers, problem.totals_at);
    auto length = [&](u32 head, u32 item) { return max(2 * i64(totals[head]), i64(counts[item]) * blocks); };
    const u32 own_head = index / blocks;
    const i64 own = length(own_head, index);
    int ahead = 0;
    for (u32 head = 0; head < problem.head_count * problem.group; ++head) {
        for (u32 item = head * blocks + threadIdx.x % 32; item < (head + 1) * blocks; item += 32) {
            ahead += length(head, item) + (item < index) > own;
        }
    }
    UNROLL for (int step = 1; step < 32; step *= 2) ahead += __shfl_xor_sync(kWholeWarp, ahead, step);
    if (threadIdx.x % 32) return;
    queue(buffers, problem).items[ahead] = index;
    if (index == 0) queue(buffers, problem).taken = 0;
    if (buffers.density && index % blocks == 0) {
        buffers.density[flat_head(problem, own_head)] = __fdividef(totals[own_head], float(blocks) * problem.key_tiles);
    }
}
